import codecs
import json
from contextlib import suppress
from pathlib import Path

import pytest
import torch
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

import modelops
from modelops import InputError
from modelops.families.diffsinger import config_edits
from modelops.families.diffsinger.configs import read_configs
from modelops.families.diffsinger.selection import dropped_rows, parse_speakers
from modelops.families.diffsinger.sidecars import read_names
from tests.families.diffsinger.singers import edit, refusal, release
from tests.support.command_line import ok

NAMES = {"alto": 0, "bass": 1, "mezzo": 2}


def edited(config, dropped, names=NAMES):
    (found,) = read_configs({"config.yaml": yaml.safe_dump(config).encode()}, names)
    return config_edits.without_speakers(found, dropped).settings


@pytest.mark.parametrize("names", [NAMES, {}])
def test_entries_without_an_id_keep_their_rows(names):
    config = {"datasets": [{"speaker": "alto"}, {"speaker": "bass", "spk_id": None}, {"speaker": "mezzo"}]}
    assert edited(config, {0}, names) == {
        "datasets": [{"speaker": "bass", "spk_id": 1}, {"speaker": "mezzo", "spk_id": 2}]
    }


def test_every_data_set_of_a_speaker_leaves():
    config = {"datasets": [{"speaker": name, "spk_id": NAMES[name]} for name in ("bass", "alto", "bass")]}
    assert edited(config, {1}) == {"datasets": [{"speaker": "alto", "spk_id": 0}]}


@pytest.mark.parametrize("spelling", ["Bass", "bass ", "\uff42ass"])
def test_a_data_set_leaves_however_its_speaker_is_typed(spelling):
    config = {"datasets": [{"speaker": "ALTO"}, {"speaker": spelling}]}
    assert edited(config, {1}) == {"datasets": [{"speaker": "ALTO", "spk_id": 0}]}


def test_old_parallel_lists_stay_in_step():
    config = {
        "speakers": list(NAMES),
        "raw_data_dir": ["a", "b", "c"],
        "spk_ids": [],
        "test_prefixes": ["0:x", "1:y", "2:z", "any"],
    }
    assert edited(config, {1}) == {
        "speakers": ["alto", "mezzo"],
        "raw_data_dir": ["a", "c"],
        "spk_ids": [0, 2],
        "test_prefixes": ["0:x", "1:z", "any"],
    }


def test_files_that_name_no_dropped_speaker_are_left_alone():
    Path("singer").mkdir()
    torch.save(release(), "singer/in.ckpt")
    Path("singer/spk_map.json").write_text('{"alto":  0}')
    Path("singer/config.yaml").write_text("# mine\ndatasets: [{speaker: alto}]")
    ok("transform", "--model", "singer", "--apply", "spk-embed", "--drop", 3, "--output", "out.ckpt")
    assert not Path("out.ckpt.sidecars").exists()


def test_a_config_that_contradicts_the_map_is_refused():
    with pytest.raises(InputError, match=r"'bass' in row 2, but spk_map\.json in row 1"):
        edited({"datasets": [{"speaker": "bass", "spk_id": 2}]}, {1})


@pytest.mark.parametrize("raw", [codecs.BOM_UTF8 + '{\r\n\t"小雨": "1"}\r\n'.encode(), '{"小雨": 1.0}'.encode()])
def test_a_map_is_read_as_editors_save_it(raw):
    assert read_names({"SPK_MAP.JSON": raw}, 2) == {"小雨": 1}


@pytest.mark.parametrize(
    ("raw", "message"),
    [
        (b'{"a": 5}', "the table has 5 rows"),
        (b'{"a": -1}', "other than a row number"),
        (b'{"a": true}', "other than a row number"),
        (b'{"a": 0, "a": 1}', "both row 0 and row 1"),
        (b'{\n"a": 0,\n}', "not valid JSON"),
        (b'["a"]', "not a map"),
        (b'{"\\ud800": 0}', "not valid Unicode"),
    ],
)
def test_a_faulty_map_is_refused_with_its_cause(raw, message):
    with pytest.raises(InputError, match=message):
        read_names({"spk_map.json": raw}, 5)


def test_a_name_matches_exactly_or_else_in_any_case_if_that_is_clear():
    names = {"Ann": 0, "ann": 1, "Zoë": 2, "007": 3, "2024": 4}
    assert dropped_rows("--drop", parse_speakers("ann,ZOE\N{COMBINING DIAERESIS},007,2024"), 5, names) == [1, 2, 3, 4]
    with pytest.raises(InputError, match="any of the speakers Ann, ann"):
        dropped_rows("--drop", ["ANN"], 5, names)


def test_a_number_that_is_also_a_name_must_be_accepted_as_a_row_and_an_emptied_map_is_pointed_out():
    Path("spk_map.json").write_text('{"1": 0}')
    assert "named '1' give row 0" in refusal(3, release(), "--drop", "1", "--with", "spk_map.json")
    _, reply = edit(release(), "--drop", "0,1", "--with", "spk_map.json", "--accept", "speakers")
    assert "is now empty" in reply["warnings"][0]


def test_odd_names_become_metric_keys_that_mlflow_takes(store):
    torch.save(release(), "in.ckpt")
    Path("spk_map.json").write_text(json.dumps({"../a b": 0, "<小雨>": 1, "x y": 2, "X/Y": 3}))
    result = modelops.transform(
        "in.ckpt", apply="spk-embed", params={"drop": "../a b,<小雨>"}, sidecars=["spk_map.json"], name="singer"
    )
    logged = store.client.get_run(result.run_id).data.metrics
    assert (logged["speakers.dropped._小雨_"], logged["speakers.kept.row_3"]) == (1, 3)


_KEYS = st.sampled_from(
    ["datasets", "speaker", "speakers", "spk_id", "spk_ids", "raw_data_dir", "test_prefixes", "alto"]
)
_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 6) | st.floats() | st.sampled_from(["alto", "1:x", ""]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(_KEYS, inner, max_size=3),
    max_leaves=8,
)


@settings(derandomize=True, database=None, max_examples=150, deadline=None)
@given(_VALUES.map(lambda value: json.dumps(value).encode()) | st.binary(max_size=20))
def test_damaged_sidecars_end_in_our_own_errors(raw):
    with suppress(InputError):
        assert all(0 <= row < 5 for row in read_names({"spk_map.json": raw}, 5).values())
    with suppress(InputError):
        (config,) = read_configs({"config.yaml": raw}, NAMES)
        assert len(config_edits.without_speakers(config, {0}).rows()) <= len(config.rows())
