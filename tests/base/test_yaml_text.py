import codecs
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from modelops import InputError
from modelops.base.yaml_text import dump_yaml, load_yaml

TEXT = "# settings\nname: 小雨\nsteps:\n  - first\n\n  - {size: 2}\n"
VALUE = {"name": "小雨", "steps": ["first", {"size": 2}]}


@pytest.mark.parametrize(
    "raw",
    [
        TEXT.encode(),
        codecs.BOM_UTF8 + TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
    ],
)
def test_text_as_editors_save_it_gives_the_same_values_and_lines(raw):
    body = load_yaml(raw, "a.yaml")
    assert body == VALUE
    assert [body.where("name"), body.where("steps", 0), body.where("steps", 1)] == [
        f"a.yaml, line {line}" for line in (2, 4, 6)
    ]


def test_tabs_within_quotes_and_blocks_are_kept():
    raw = b'a: "x\ty" # note\nb: |\n  \tmake\tall\n  done\nd: {e:}\nf: "\\ud83d"'
    expected = {"a": "x\ty", "b": "\tmake\tall\ndone\n", "d": {"e": None}, "f": "\ud83d"}
    assert load_yaml(raw, "a.yaml") == expected


def test_a_file_with_too_many_values_is_refused_before_any_is_built(monkeypatch):
    monkeypatch.setattr("yaml.composer.Composer.compose_node", lambda *args: pytest.fail("a value was built"))
    with pytest.raises(InputError, match="more than 1,000,000 values"):
        load_yaml(b"- 1\n" * 1_000_001, "a.yaml")


def test_a_dump_reads_back():
    assert load_yaml(dump_yaml(load_yaml(TEXT.encode(), "a.yaml")), "b.yaml") == VALUE


def test_known_keys_match_in_any_case_and_others_get_the_nearest_name():
    problems = []
    body = load_yaml(b"Dry-Run: 1\nnmae: 2\nSTEPS:\n- a\n", "a.yaml").with_known_keys(
        ["dry_run", "name", "steps"], problems
    )
    assert body == {"dry_run": 1, "steps": ["a"]} and body.where("steps", 0) == "a.yaml, line 4"
    assert [(error.message, error.hint) for error in problems] == [
        ("a.yaml, line 2: there is no key 'nmae'.", "did you mean 'name'?")
    ]


def test_a_merged_key_may_be_overridden():
    assert load_yaml(b"a: &base {x: 1, y: 2}\nb: {<<: *base, y: 3}", "a.yaml")["b"] == {"x": 1, "y": 3}


def test_another_programs_file_is_read_as_that_program_reads_it():
    assert load_yaml(b"a: 1\na: 010", "a.yaml", repeated_keys=True) == {"a": 8}


_DOUBLING = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: 1\na: 2", "line 2: 'a' is given twice"),
        ("a:\n\tb: 1", "line 2: it has a tab"),
        ("a: 1\nb:\t2", "line 2: it has a tab"),
        ("a: 1\nb: 2\t\n", "line 2: it has a tab"),
        ("a: [1,\nb: }", "line 2: this is not valid YAML"),
        ("a: 1\nb: [007, 010]", "line 2: YAML reads 010 as the octal number 8"),
        ("a: !!python/name:os.getcwd", "not valid YAML"),
        ("a: 1\n---\nb: 2", "not valid YAML"),
        ("a: 2024-13-45", "not valid YAML"),
        ("&a [*a]", "too deeply"),
        ("[" * 2000, "too deeply"),
        (_DOUBLING, "more than 1,000,000 values"),
    ],
    ids=range(12),
)
def test_faulty_text_is_refused_with_its_cause(text, message):
    with pytest.raises(InputError, match=message):
        load_yaml(text.encode(), "a.yaml")


_PIECES = [*"[]{}:,-?|>'\"#\t\n a1.", ": ", "&x ", "*x", "<<: ", "0x", "0b_"] + [
    f"!!{tag} " for tag in ("int", "float", "bool", "map", "set", "omap", "binary", "timestamp")
]


@settings(derandomize=True, database=None, max_examples=400, deadline=None)
@given(st.lists(st.sampled_from(_PIECES), max_size=10).map(lambda pieces: "".join(pieces).encode()) | st.binary())
def test_damaged_text_ends_in_our_own_error(raw):
    with suppress(InputError):
        load_yaml(raw, "a.yaml")
