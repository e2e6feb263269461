"""The rows that fixed pitch shifting adds, and the rows that an earlier drop left."""

import shutil
from pathlib import Path

import pytest
import torch

from tests.families.diffsinger.singers import drop_in_folder, experiment, in_folder, release, saved_config
from tests.support.cases import case
from tests.support.command_line import fails, ok

NAMES = {"alto": 0, "bass": 1, "tenor": 2}
DATASETS = {"datasets": [{"speaker": name, "spk_id": row} for name, row in NAMES.items()], "num_spk": 9}
TABLE = torch.randn(9, 16, generator=torch.Generator().manual_seed(2))


def shifting(**changes):
    section = {"enabled": True, "targets": [-5.0, 5.0]} | changes
    return {"augmentation_args": {"fixed_pitch_shifting": {k: v for k, v in section.items() if v is not None}}}


def singer(config, table=TABLE, names=NAMES):
    experiment(release(table, global_step=8), names, {"config.yaml": config})


def zero_rows(table):
    rows = [row for row in range(len(table)) if not table[row].any()]
    assert all(torch.equal(table[row], TABLE[row]) for row in range(len(table)) if row not in rows)
    return rows


def test_a_real_model_loses_the_shifted_rows_and_their_moments():
    shutil.copytree(case("reports", "files/singer_fixed_shift"), "singer", copy_function=shutil.copyfile)
    table, reply = drop_in_folder("--drop", "bass")
    assert [row for row in range(9) if not table[row].any()] == [1, 4, 7] and reply["metrics"]["speakers.kept"] == 6
    states = torch.load("singer/model.ckpt")["optimizer_states"][0]["optimizers"][1]["state"].values()
    moments = [state["exp_avg"] for state in states if state["exp_avg"].shape == table.shape]
    assert [1, 4, 7] in [[row for row in range(9) if not moment[row].any()] for moment in moments]


@pytest.mark.parametrize(
    ("flags", "rows", "warning"),
    [
        (("--drop", "bass"), [1, 4, 7], None),
        (("--drop", "1,4,7"), [1, 4, 7], None),
        (("--retain", "alto,tenor"), [1, 4, 7], None),
        (("--retain", "bass"), [0, 2, 3, 5, 6, 8], "[4, 7] to [3, 5] for row 1"),
        (("--drop", "4"), [4], "a kept speaker's shifted audio"),
        (("--retain", "alto,tenor,4"), [1, 7], "still give that voice"),
    ],
)
def test_shifted_rows_go_or_stay_with_their_speaker(flags, rows, warning):
    singer(DATASETS | shifting())
    table, reply = drop_in_folder(*flags)
    assert zero_rows(table) == rows
    assert [warning in text for text in reply["warnings"]] == ([True] if warning else [])
    assert any("binarize the data again" in note for note in reply["notes"])


LISTS = {"raw_data_dir": ["a", "b", "c"], "speakers": ["bass", "tenor", "alto"], "spk_ids": [1, 2, 0]}


@pytest.mark.parametrize(
    ("config", "rows", "warning"),
    [
        (DATASETS | shifting(enabled=False), [1], ""),
        (DATASETS | shifting(targets=[3]), [1, 4], ""),
        ({"datasets": ["choir"], "speakers": list(NAMES)} | shifting(enabled=None), [1, 4, 7], "will move"),
    ],
)
def test_each_form_of_config_gives_its_own_rows(config, rows, warning):
    singer(config)
    table, reply = drop_in_folder("--drop", "bass")
    assert zero_rows(table) == rows
    assert warning in " ".join(reply["warnings"]) and bool(warning) == bool(reply["warnings"])


@pytest.mark.parametrize(
    ("config", "rows", "cause"),
    [
        (DATASETS | shifting(enabled=None), [1], "if fixed pitch shifting was on"),
        (DATASETS | {"base_config": "configs/acoustic.yaml"}, [1], "if fixed pitch shifting was on"),
        (LISTS | shifting(), [1, 3, 6], "in rows 4, 7"),
        ({"base_config": "mine.yaml"} | shifting(), [1, 4, 7], "inherits its speakers from mine.yaml"),
    ],
)
def test_a_drop_that_may_leave_the_voice_must_be_accepted(config, rows, cause):
    singer(config)
    assert cause in fails(3, *in_folder("--drop", "bass"))
    assert zero_rows(drop_in_folder("--drop", "bass", "--accept", "speakers")[0]) == rows


def test_a_table_with_room_for_more_speakers_needs_its_map():
    singer(DATASETS | shifting(targets=[3]))
    Path("singer/spk_map.json").unlink()
    assert "room for more speakers" in fails(3, *in_folder("--drop", "1"))


@pytest.mark.parametrize(("third", "cause"), [(TABLE[1], "identical to dropped ones"), (0 * TABLE[1], "names tenor")])
def test_a_twin_of_a_dropped_row_or_a_name_without_a_voice_must_go_too(third, cause):
    experiment(release(torch.stack([*TABLE[:2], third])), NAMES, {})
    assert cause in fails(3, *in_folder("--drop", "bass"))
    assert not drop_in_folder("--drop", "bass,tenor")[0][1:].any()


def test_a_variance_model_has_no_shifted_rows():
    tree = {"state_dict": {"model.spk_embed.weight": TABLE}, "category": "variance"}
    experiment(tree, NAMES, {"config.yaml": DATASETS | shifting()})
    assert ok(*in_folder("--drop", "bass"))["metrics"]["speakers.dropped"] == 1


def test_a_later_drop_finds_the_rows_although_the_highest_speaker_has_gone():
    singer(DATASETS | shifting())
    assert "will move" in drop_in_folder("--drop", "tenor")[1]["warnings"][0]
    table, reply = drop_in_folder("--drop", "bass")
    assert zero_rows(table) == [1, 2, 4, 5, 7, 8]
    assert (reply["metrics"]["speakers.kept"], reply["metrics"]["speakers.kept.alto_shifted_2"]) == (3, 6)


def test_recorded_rows_are_not_trusted_after_more_training():
    singer(DATASETS | shifting())
    table, _ = drop_in_folder("--drop", "tenor")
    torch.save(release(table, global_step=99), "singer/model.ckpt")
    assert "at step 8, but this checkpoint is of step 99" in fails(2, *in_folder("--drop", "bass"))
    config = saved_config()
    config["modelops_shifted_rows"]["global_step"] = 99
    experiment(release(table, global_step=99), {"alto": 0, "bass": 1}, {"config.yaml": config})
    assert zero_rows(drop_in_folder("--drop", "bass")[0]) == [1, 2, 4, 5, 7, 8]


TWO = {"datasets": DATASETS["datasets"][:2]}


@pytest.mark.parametrize(
    ("config", "table", "names", "cause"),
    [
        (DATASETS | shifting(targets=None), TABLE, NAMES, "no list of `targets`"),
        (DATASETS | shifting(enabled="false"), TABLE, NAMES, "on or off"),
        (DATASETS | shifting(), TABLE[:8], NAMES, "needs 9 rows"),
        (TWO | shifting(), TABLE, NAMES, "row 2 by config.yaml, but at row 3 by spk_map.json"),
        (TWO | shifting(), TABLE.index_fill(0, torch.tensor(2), 0), {"alto": 0, "bass": 1}, "dropped earlier"),
    ],
)
def test_shifted_rows_that_are_in_doubt_are_refused(config, table, names, cause):
    singer(config, table, names)
    assert cause in fails(2, *in_folder("--drop", "bass"))


FOUR = NAMES | {"treble": 3}


@pytest.mark.parametrize("fill", ["zeros", "mean-kept", "cyclic", "random"])
def test_rows_dropped_earlier_are_not_kept(fill):
    experiment(release(TABLE[:4]), FOUR, {})
    first, _ = drop_in_folder("--drop", "bass", "--fill", fill)
    table, reply = drop_in_folder("--drop", "alto", "--fill", "mean-kept")
    assert "Kept rows: 2 (tenor), 3 (treble)." in reply["notes"] and "Rows dropped earlier: 1." in reply["notes"]
    assert (reply["metrics"]["speakers.kept"], reply["metrics"]["speakers.dropped"]) == (2, 1)
    torch.testing.assert_close(table[0], TABLE[2:4].mean(0))
    # A copy of alto, or a mean that alto can be solved from, must not stay.
    assert torch.equal(table[1], table[0] if fill in ("mean-kept", "cyclic") else first[1])


def test_the_last_speaker_cannot_be_dropped_in_a_second_job():
    experiment(release(TABLE[:3]), NAMES, {})
    drop_in_folder("--retain", "alto")
    assert "no speaker would be kept" in fails(2, *in_folder("--drop", "alto"))
