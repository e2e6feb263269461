import codecs
from contextlib import suppress
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from modelops.base.errors import InputError
from registry_hooks.events import Event
from registry_hooks.rules_file import read_rules
from tests.registry_hooks.support import MIGRATE, write_rules
from tests.support.command_line import fails

pytestmark = pytest.mark.slow

RULE = "rules:\n  - name: one\n    model: jasper\n"
EVERYTHING = """\
format: 1
allow_sources: [s3://team/speech, incoming]
rules:
  - name: release
    model: "jasper*"
    layout: jasper:v1
    tags: {team: speech, reviewed: yes, round: 2}
    event: {alias: champion}
    to: v2
    steps:
      - step: cast
        with: {dtype: float16}
    destination: "{model}-release"
    alias: candidate
    drift: true
    require: [drift.max_abs<=0.1]
  - name: poses
    model: signs
    export: poses
    file: outputs.pt
    with: {chunk_frames: 32}
"""


@pytest.mark.parametrize(
    ("lines", "line", "words"),
    [
        ("on: version\nto: v2", 4, "no key 'on'"),
        ("to: v2\nalais: candidate", 5, "did you mean 'alias'"),
        ("to: v2\nalias: v2", 5, "reserves the alias"),
        ("to: v2\nto: v2", 5, "given twice"),
        ("to: v9", 4, "no layout named 'v9'"),
        ("to: v2\nlayout: jasper:v0", 5, "no layout 'jasper:v0'"),
        ("layout: jasper:v2\nto: v1", 5, "cannot be converted"),
        ("steps: [casst]", 4, "did you mean 'cast'"),
        ("steps:\n  - step: cast\n    with: {dtype: float7}", 5, "float7"),
        ("recipe: absent.yaml", 4, "absent.yaml does not exist"),
        ("to: v2\nevent: deleted", 5, "not an event"),
        ("to: v2\nevent:\n  tag:", 5, "not an event"),
        ("to: v2\nevent: {tag: modelops.layout}", 5, "own tags are ignored"),
        ("to: v2\ntags:\n  python: [3.10]", 6, "in quotes"),
        ("to: v2\nalias:", 5, "`alias` is empty"),
        ("to: v2\ndestination: '{name}-v2'", 5, "unknown placeholder"),
        ("to: v2\ndestination: a/b", 5, "cannot be a model's name"),
        ("to: v2\nrequire: wer", 5, "not a requirement"),
        ("to: v2\neval: absent.json", 5, "does not exist"),
        ("to: v2\ndrift: often", 5, "true or false"),
        ("export: pose", 4, "did you mean 'poses'"),
        ("export: poses\nto: v2", 5, "makes no version"),
        ("export: poses\nwith:\n  output: /tmp", 6, "no key 'output'"),
        ("export: poses\nwith:\n  chunk_frames: many", 6, "chunk_frames"),
        ("export: features\nfile: conf.yaml", 4, "batchsize"),
        ("alias: candidate", 2, "does nothing"),
    ],
)
def test_a_faulty_rule_is_refused_with_its_line(lines, line, words):
    write_rules(RULE + "".join(f"    {text}\n" for text in lines.split("\n")))

    message = fails(2, "hooks", "reconcile", "--dry-run")

    assert f"rules.yaml, line {line}:" in message
    assert words in message


def test_all_problems_are_reported_at_once():
    write_rules(
        RULE + "    to: v2\n  - {name: ONE, to: v2}\n  - {name: a b, model: [7], to: v2}\nallow_sources: ['/x/*']"
    )

    message = fails(2, "hooks", "worker")

    for words in (
        "no `model`",
        "two rules are named",
        "cannot be a rule's name",
        "`model` must be text",
        "not a place",
    ):
        assert words in message


@pytest.mark.parametrize("text", ["", "rules:", "rules: []", "- name: one", "rules: [one]", "format: 2"])
def test_a_file_without_rules_is_refused(text):
    assert "rules.yaml, line 1" in fails(2, "hooks", "worker", "--rules", write_rules(text))


@pytest.mark.parametrize("value", [None, "", " "])
def test_serve_refuses_to_start_without_a_secret(value, monkeypatch):
    write_rules(MIGRATE)
    monkeypatch.setenv("MODELOPS_WEBHOOK_SECRET_PREVIOUS", "not enough")
    if value is not None:
        monkeypatch.setenv("MODELOPS_WEBHOOK_SECRET", value)

    assert "MODELOPS_WEBHOOK_SECRET is not set" in fails(2, "hooks", "serve", "--port", 0)


def test_paths_are_relative_to_the_rules_file(tmp_path):
    Path("conf").mkdir()
    Path("conf/half.yaml").write_text("steps: [{step: cast, with: {dtype: float16}}]\nrequire: wer<=0.1")
    Path("conf/dev.json").write_text("[]")
    text = RULE + "    recipe: half.yaml\n    eval: dev.json\n    require: cer<=0.2\nallow_sources: incoming"

    rules = read_rules(write_rules(text, "conf/rules.yaml"))

    validation = rules.by_name["one"].validation
    assert [call.step for call in rules.by_name["one"].whole_recipe.calls] == ["cast"]
    assert [str(gate) for gate in validation.requirements] == ["wer<=0.1", "cer<=0.2"]
    assert (validation.evaluate, rules.allow_sources) == (tmp_path / "conf/dev.json", (f"{tmp_path}/conf/incoming",))


def test_a_file_as_windows_saves_it_reads_the_same():
    clean = read_rules(write_rules(EVERYTHING))
    Path("rules.yaml").write_bytes(
        codecs.BOM_UTF8 + EVERYTHING.replace("model:", "Model: ").replace("\n", "\r\n").encode()
    )

    assert read_rules("rules.yaml") == clean
    assert clean.by_name["release"].tags == {"team": "speech", "reviewed": True, "round": "2"}


def test_a_rules_keys_are_frozen_because_versions_store_them():
    rule = read_rules(write_rules(MIGRATE)).by_name["migrate"]

    assert (rule.work_key, rule.key) == ("5d119066388a", "5c4f797c3a5f")


@pytest.mark.parametrize(
    ("setting", "woken"),
    [
        ("event: model_version.created", ["version"]),
        ("tags: {reviewed: yes}", ["version", "tag"]),
        ("tags: {team: speech}", ["version"]),
        ("event: Alias", ["alias"]),
        ("event: {tag: reviewed}", ["version", "tag"]),
    ],
)
def test_a_rule_is_woken_only_by_events_that_can_make_it_apply(setting, woken):
    rule = read_rules(write_rules(f"{RULE}    to: v2\n    {setting}")).by_name["one"]

    assert [
        kind for kind in ("version", "alias", "tag") if rule.is_woken_by(Event(kind, "jasper", 1, "reviewed"))
    ] == woken


_VALUES = [
    "",
    "~",
    "7",
    "1.5",
    "on",
    "[]",
    "{}",
    "[[a]]",
    "{a: {b: c}}",
    "{1: 2}",
    '"\\0"',
    "2026-01-01",
    "!!set {a}",
    "*x",
]


@settings(derandomize=True, database=None, deadline=None, max_examples=200, suppress_health_check=list(HealthCheck))
@given(st.integers(0, EVERYTHING.count("\n") - 1), st.sampled_from(_VALUES), st.booleans())
def test_a_damaged_file_is_rules_or_our_error(index, value, in_key):
    lines = EVERYTHING.splitlines()
    key, _, rest = lines[index].partition(":")
    lines[index] = f"{key.rstrip('abcdefghijklmnopqrstuvwxyz_')}{value}:{rest}" if in_key else f"{key}: {value}"
    with suppress(InputError):
        assert all(len(rule.key) == 12 for rule in read_rules(write_rules("\n".join(lines))).by_name.values())


def test_text_is_what_was_typed_and_numbers_and_booleans_still_work():
    write_rules("""\
format: 1
rules:
  - name: 1.10
    model: 007
    tags: {python: 3.10, on: 1_000, day: 2024-01-05, reviewed: yes}
    event: {alias: no}
    steps: [{step: rename-keys, with: {rule: {fc: on}}, optional: yes}]
    destination: 2.50
    alias: on
    drop_unknown: on
    max_shard_size: 1_000
  - {name: off, model: a, export: poses, with: {reference: 1.10, pck_threshold: 0.10, preview: no}}
""")
    rules = read_rules("rules.yaml").by_name
    rule = rules["1.10"]
    assert (rule.model, rule.subject, rule.destination, rule.alias) == ("007", "no", "2.50", "on")
    assert rule.tags == {"python": "3.10", "on": "1_000", "day": "2024-01-05", "reviewed": True}
    assert [(call.params, call.optional) for call in rule.whole_recipe.calls] == [({"rule": {"fc": "on"}}, True)]
    assert (rule.drop_unknown, rule.max_shard_size) == (True, 1000)
    assert rules["off"].export.params == {"reference": "1.10", "pck_threshold": 0.1, "preview": False}
