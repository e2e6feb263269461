"""The pitch-shifted rows that a speaker leaves behind when the data is binarized again."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml

from tests.families.diffsinger.singers import TABLE, drop_in_folder, experiment, in_folder, release, saved_config
from tests.support.cases import case
from tests.support.command_line import fails

ROWS, OWNERS = "modelops_shifted_rows", "modelops_row_owners"


def singer(*names, targets=2):
    config = {
        "datasets": [{"speaker": name, "spk_id": row} for row, name in enumerate(names)],
        "augmentation_args": {"fixed_pitch_shifting": {"enabled": True, "targets": [5.0] * targets}},
    }
    table = torch.randn(len(names) * (targets + 1), 16, generator=torch.Generator().manual_seed(2))
    experiment(release(table, global_step=8), {name: row for row, name in enumerate(names)}, {"config.yaml": config})


def save_config(config):
    Path("singer/config.yaml").write_text(yaml.safe_dump(config))


def resume(*, without=(ROWS,), steps=10):
    """Move the rows that the trainer would use after binarizing again, and take keys out of the config."""
    tree, config = torch.load("singer/model.ckpt"), saved_config()
    ids = json.loads(Path("singer/spk_map.json").read_text()).values()
    turns = range(len(config["augmentation_args"]["fixed_pitch_shifting"]["targets"]) + 1)
    table = tree["state_dict"][TABLE]
    for row in (speaker + turn * (max(ids) + 1) for speaker in ids for turn in turns):
        table[row] += torch.randn(table.shape[1], generator=torch.Generator().manual_seed(row)) * steps / 10
    torch.save(tree | {"global_step": tree["global_step"] + steps}, "singer/model.ckpt")
    save_config({key: value for key, value in config.items() if key not in without})
    return table


def changed(before, *flags):
    table, _ = drop_in_folder(*flags)
    return [row for row in range(len(table)) if not torch.equal(table[row], before[row])]


def test_a_real_model_loses_the_old_shifted_row_and_its_moments():
    shutil.copytree(case("reports", "files/singer_fixed_shift"), "singer", copy_function=shutil.copyfile)
    Path("singer/model_ckpt_steps_8.ckpt").rename("singer/model.ckpt")
    drop_in_folder("--drop", "2")
    resume()
    table, reply = drop_in_folder("--drop", "bass")
    assert [row for row in range(9) if not table[row].any()] == [1, 3, 5, 7, 8]
    assert reply["metrics"]["speakers.dropped.bass_former_row_7"] == 7
    states = torch.load("singer/model.ckpt")["optimizer_states"][0]["optimizers"][1]["state"].values()
    (moment,) = [state["exp_avg"] for state in states if state["exp_avg"].shape == table.shape]
    assert moment[6].any() and not moment[7].any()


@pytest.mark.parametrize("flags", [("--drop", "bass"), ("--retain", "alto")])
@pytest.mark.parametrize("fill", ["zeros", "random", "cyclic", "mean-kept", "mean"])
def test_old_rows_go_with_their_owner_and_so_does_a_fill_made_from_them(flags, fill):
    singer("alto", "bass", "tenor")
    drop_in_folder("--drop", "tenor", "--fill", fill)
    resume()
    table, _ = drop_in_folder(*flags)
    zeros = {row for row in range(9) if not table[row].any()}
    assert zeros - {8} == {1, 3, 5, 7} and (8 in zeros or fill == "random")


def test_owners_are_remembered_through_several_rounds():
    singer("alto", "bass", "tenor", "treble")
    drop_in_folder("--drop", "treble")
    assert changed(resume(), "--drop", "tenor") == [2, 5, 8, 10]
    assert changed(resume(), "--drop", "bass") == [1, 3, 5, 7, 9]


def test_a_row_implied_for_an_id_without_a_speaker_stays_with_its_former_owner():
    singer("alto", "bass", "tenor", "treble", targets=1)
    drop_in_folder("--drop", "bass,treble")
    assert changed(resume(), "--drop", "alto") == [0, 3, 4]


def test_a_gap_at_the_first_id_is_no_reason_for_doubt():
    singer("alto", "bass", "tenor", "treble")
    drop_in_folder("--drop", "alto,treble")
    assert changed(resume(), "--drop", "tenor") == [2, 5, 6, 8, 10]


def test_old_rows_go_after_pitch_shifting_was_turned_off():
    singer("alto", "bass", "tenor")
    before, _ = drop_in_folder("--drop", "alto")
    save_config(saved_config() | {"augmentation_args": {"fixed_pitch_shifting": {"enabled": False}}})
    assert changed(before, "--drop", "bass") == [1, 4, 7]


def test_rows_of_unknown_owners_are_refused_until_they_are_listed():
    singer("alto", "bass", "tenor")
    drop_in_folder("--drop", "tenor")
    before = resume(without=(ROWS, OWNERS))
    assert "add 6,7 to --drop" in fails(2, *in_folder("--drop", "bass"))
    assert changed(before, "--drop", "bass,6,7") == [1, 3, 5, 6, 7]


def test_a_config_of_revision_2_keeps_its_record_under_the_new_name():
    singer("alto", "bass", "tenor")
    drop_in_folder("--drop", "tenor")
    before = resume(without=(OWNERS,))
    assert f"rename that key to {OWNERS}" in fails(2, *in_folder("--drop", "bass"))
    save_config({OWNERS if key == ROWS else key: value for key, value in saved_config().items()})
    assert changed(before, "--drop", "bass") == [1, 3, 5, 7]


def test_removing_the_present_rows_without_training_is_refused():
    singer("alto", "bass", "tenor")
    drop_in_folder("--drop", "tenor", "--fill", "random")
    resume(steps=0)
    assert "has not been trained after the last drop" in fails(2, *in_folder("--drop", "bass"))


@pytest.mark.parametrize("record", [None, {"rows": [1]}, {"rows": {0: [9]}}, {"rows": {}, "filled": [-1]}])
def test_a_damaged_record_is_refused(record):
    singer("alto", "bass", "tenor")
    save_config(saved_config() | {OWNERS: record})
    assert OWNERS in fails(2, *in_folder("--drop", "bass"))
