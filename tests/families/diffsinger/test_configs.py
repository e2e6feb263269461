"""Finding the configs, and what is said of them."""

import json
from pathlib import Path

import pytest
import yaml

from tests.families.diffsinger.singers import drop_in_folder, experiment, in_folder, release, saved_config
from tests.support.command_line import fails

NAMES = {"alto": 0, "bass": 1, "mezzo": 2, "tenor": 3, "treble": 4}
ALTO, BASS = {"speaker": "alto", "spk_id": 0}, {"speaker": "bass", "spk_id": 1}
CONFIG = {"datasets": [ALTO, BASS]}


def dropping_bass(configs):
    experiment(release(), NAMES, configs)
    return drop_in_folder("--drop", "bass", given=configs)[1]["warnings"]


def test_every_config_of_this_model_is_edited_whatever_its_name():
    others = {"config.yaml": {"datasets": [{"name": "bass"}]}, "b.yaml": CONFIG | {"base_config": "c/variance.yaml"}}
    (warning,) = dropping_bass({"a.yml": CONFIG, "settings.txt": CONFIG, **others})
    assert saved_config("a.yml") == saved_config("settings.txt") == {"datasets": [ALTO]}
    assert {name: saved_config(name) for name in others} == others and "b.yaml is for the variance model" in warning


def test_a_config_is_found_as_editors_save_it():
    experiment(release(), NAMES, {})
    text = yaml.safe_dump(CONFIG).replace("datasets", "Datasets").replace("speaker: ", "SPEAKER:  ")
    Path("singer/mine.yaml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    drop_in_folder("--drop", "bass", given=["mine.yaml"])
    assert saved_config("mine.yaml") == {"datasets": [ALTO]}


@pytest.mark.parametrize(
    ("raw", "cause"),
    [
        (b"num_spk: [", "not valid YAML"),
        (b"speakers: [\xd0\xa1\xd3]", "UTF-8"),
        ("num_spk: 5".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_config_that_cannot_be_read_is_not_passed_over(raw, cause):
    experiment(release(), NAMES, {})
    Path("mine.yaml").write_bytes(raw)
    assert cause in fails(2, *in_folder("--drop", "bass", "--with", "mine.yaml"))


def test_a_json_config_stays_json_and_a_log_is_no_config():
    experiment(release(), NAMES, {})
    Path("singer/hparams.json").write_text(json.dumps(CONFIG))
    Path("singer/train.log").write_text("| Hparams: num_spk: 5, use_spk_id: True")
    drop_in_folder("--drop", "bass", given=["hparams.json", "train.log"])
    assert json.loads(Path("singer/hparams.json").read_text()) == {"datasets": [ALTO]}


def test_the_1x_form_keeps_its_names_of_data_sets():
    config = {"datasets": ["choir"], "speakers": ["alto", "bass"], "raw_data_dir": ["a", "b"]}
    assert not dropping_bass({"config.yaml": config})
    assert saved_config().items() >= {"datasets": ["choir"], "speakers": ["alto"], "raw_data_dir": ["a"]}.items()


@pytest.mark.parametrize(
    ("config", "text"),
    [
        ({"datasets": [ALTO, BASS | {"test_prefixes": ["x"]}]}, "test_prefixes in config.yaml is now empty"),
        ({"speakers": ["alto", "bass"], "test_prefixes": ["1:x"]}, "test_prefixes in config.yaml is now empty"),
        ({"datasets": [ALTO | {"test_prefixes": ["x"]}, BASS], "base_config": "configs/acoustic.yaml"}, None),
    ],
)
def test_what_would_go_wrong_in_training_is_warned_of(config, text):
    assert [text in warning for warning in dropping_bass({"config.yaml": config})] == ([True] if text else [])


HEIR, SPEAKERS = {"base_config": "voices.yaml"}, {"speakers": ["alto", "bass"]}


@pytest.mark.parametrize(
    ("configs", "cause"),
    [
        ({"config.yaml": HEIR}, "inherits its speakers from voices.yaml"),
        ({"config.yaml": HEIR | SPEAKERS | {"test_prefixes": ["x"]}}, "inherits raw_data_dir"),
        (
            {"config.yaml": HEIR | {"raw_data_dir": ["a", "b"]}, "voices.yaml": SPEAKERS | {"num_spk": 5}},
            "in step with another file's",
        ),
    ],
)
def test_lists_that_no_edit_reaches_are_refused(configs, cause):
    experiment(release(), NAMES, configs)
    given = [word for name in configs for word in ("--with", f"singer/{name}")]
    message = fails(3, *in_folder("--drop", "bass", *given))
    assert cause in message and "--accept speakers" in message


def test_inherited_lists_are_edited_in_the_file_that_has_them():
    assert not dropping_bass({"config.yaml": HEIR, "voices.yaml": CONFIG})
    assert saved_config("voices.yaml") == {"datasets": [ALTO]}
