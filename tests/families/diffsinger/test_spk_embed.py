import json
from pathlib import Path

import pytest
import torch

import modelops
from examples import make_singer
from modelops.base.limits import CHUNK_BYTES
from modelops.families.diffsinger.fills import random_row
from tests.families.diffsinger.singers import TABLE, edit, refusal, release, table_of
from tests.support.checkpoints import assert_same
from tests.support.command_line import cli, fails, ok

GOLDEN = [0.3861069977283478, 1.116133451461792, 1.8725786209106445]


def test_a_folder_is_imported_edited_by_name_and_reported_without_vectors(store):
    make_singer.write_experiment(Path("singer"))
    Path("singer/dictionary-en.txt").write_text("a\ta\n")
    Path("singer/notes.txt").write_text("not a sidecar")
    old = table_of(torch.load("singer/model_ckpt_steps_1.ckpt"))
    ok("import", "singer", "--name", "singer")
    drop = ("transform", "--model", "singer@v1", "--apply", "spk-embed", "--drop")
    reply = ok(*drop, "tenor,bass")

    assert (reply["status"], reply["version"], reply["layout"]) == ("created", 2, "diffsinger:acoustic")
    metrics = store.client.get_run(reply["run_id"]).data.metrics
    assert (metrics["speakers.dropped"], metrics["speakers.kept"], metrics["tensors.changed"]) == (2, 3, 3)
    assert (metrics["speakers.dropped.tenor"], metrics["speakers.kept.treble"]) == (3, 4)
    report = store.artifact(reply["run_id"], "report.md").decode().replace("\\", "")
    for phrase in ("1 (bass), 3 (tenor)", "0 (alto), 2 (mezzo), 4 (treble)", "not unlearning", "parent version still"):
        assert phrase in report
    said = report + store.artifact(reply["run_id"], "lineage.json").decode() + json.dumps(reply)
    assert not any(f"{abs(value):.8f}"[:6] in said for value in old[1].tolist())

    pulled = {Path(file).name for file in ok("pull", "singer@v2", "--output", "out")["files"]}
    assert pulled == {"model_ckpt_steps_1.ckpt", "spk_map.json", "config.yaml", "dictionary-en.txt"}
    speakers = ok("inspect", "singer@v2")["details"]["speakers"]
    assert speakers[:2] == [
        {"row": 0, "name": "alto", "zero": False, "identical_to": []},
        {"row": 1, "name": None, "zero": True, "identical_to": [3]},
    ]
    assert "treble" in cli("inspect", "singer@v2").stdout
    assert ok(*drop, "bass, tenor,")["status"] == "reused"
    assert "did you mean 'bass'" in fails(2, *drop, "bas")
    assert "5 speakers (0-4), but --drop names 7" in fails(2, *drop, "1,7")
    assert "dropped before" in fails(2, "transform", "--model", "singer@v2", "--apply", "spk-embed", "--drop", "1")
    assert store.versions("singer") == [1, 2]


def test_a_surviving_row_leaves_a_failed_run_and_no_version(store):
    tree = release()
    torch.save({**tree, "cache": table_of(tree)[1].clone()}, "in.ckpt")
    with pytest.raises(modelops.CheckError, match="row 1 is in cache"):
        modelops.transform("in.ckpt", apply="spk-embed", params={"drop": [1]}, name="singer")
    assert (store.versions("singer"), [run.info.status for run in store.runs()]) == ([], ["FAILED"])


def test_only_the_mean_of_all_rows_warns_that_it_leaks():
    assert "can be solved" in edit(release(), "--drop", "1", "--fill", "mean")[1]["warnings"][0]
    assert not edit(release(), "--drop", "1", "--fill", "mean-kept")[1]["warnings"]


def test_random_rows_are_frozen_and_standard_normal():
    assert random_row(0, 1, 3).tolist() == GOLDEN
    many = random_row(7, 0, 20_000)
    assert abs(many.mean()) < 0.03 and abs(many.std() - 1) < 0.03


def test_random_rows_follow_the_recorded_seed():
    first, reply = edit(release(), "--drop", "1,3", "--fill", "random")
    assert reply["steps"][0]["params"]["seed"] == 0
    assert table_of(first)[1, :3].tolist() == GOLDEN
    assert not table_of(first)[1].equal(table_of(first)[3])
    assert not table_of(edit(release(), "--drop", "1", "--fill", "random", "--seed", "1")[0])[1].equal(
        table_of(first)[1]
    )
    assert_same(table_of(edit(first, "--drop", "1,2", "--fill", "random")[0])[1], table_of(first)[1])


@pytest.mark.parametrize("flags", [("1", "3"), ("1", "--drop", "3"), ("[3, 1]",), ("01,003",), (" 1 ,,3",)])
def test_every_way_of_writing_a_list_selects_the_same_rows(flags):
    assert table_of(edit(release(), "--drop", *flags)[0]).any(dim=1).tolist() == [True, False, True, False, True]


def test_kept_rows_keep_even_the_bits_of_a_nan():
    table = table_of(release()).bfloat16()
    table.view(torch.int16)[0, 0] = 0x7FC1
    assert_same(table_of(edit(release(table), "--drop", "1")[0])[0], table[0])


def test_each_copy_is_edited_from_its_own_rows():
    table = table_of(release())
    ema, half = table * 0.9, (table * 1.1).half()
    tree = release(ema={TABLE: ema}, averaged={"fs2spk_embedweight": half}, flat=[ema.flatten().clone()])
    result, reply = edit(tree, "--drop", "1", "--fill", "cyclic")
    for found, old in [(result["ema"][TABLE], ema), (result["averaged"]["fs2spk_embedweight"], half)]:
        assert_same(found, old[[0, 0, 2, 3, 4]])
    assert_same(result["flat"][0], ema[[0, 0, 2, 3, 4]].flatten())
    assert reply["metrics"]["speakers.tables_edited"] == 4


def test_an_aliased_table_stays_tied_and_a_parameter_stays_one():
    table = torch.nn.Parameter(table_of(release()))
    result, reply = edit(release(table, again=table), "--drop", "1")
    assert result["again"].data_ptr() == table_of(result).data_ptr()
    assert isinstance(table_of(result), torch.nn.Parameter) and not table_of(result)[1].any()
    assert reply["metrics"]["speakers.tables_edited"] == 1


def test_two_tables_of_different_sizes_are_each_edited():
    tree = release()
    tree["state_dict"]["model.spk_embed.weight"] = torch.rand(3, 4)
    result, _ = edit(tree, "--retain", "1")
    assert result["state_dict"]["model.spk_embed.weight"].any(dim=1).tolist() == [False, True, False]
    assert table_of(result).any(dim=1).tolist() == [False, True, False, False, False]


def test_a_bare_state_dict_is_edited_too():
    assert not edit(release()["state_dict"], "--drop", "1")[0][TABLE][1].any()


def test_a_nameless_tensor_of_the_tables_shape_must_be_removed():
    tree = release(shadow=[torch.ones(5, 32)])
    assert "shadow/0 has the table's shape" in refusal(3, tree, "--drop", "1")
    assert "shadow" not in edit(tree, "--drop", "1", before=("--apply", "drop-keys", "--entry", "shadow"))[0]


def across_chunks(row):
    large = torch.zeros(CHUNK_BYTES // 4 + 64)
    large[CHUNK_BYTES // 4 - 7 :][:32] = row
    return large


HIDING_PLACES = {
    "a view of the row": lambda table: table[1],
    "a larger tensor": lambda table: torch.cat([torch.ones(3), table[1], torch.ones(70)]),
    "two chunks": lambda table: across_chunks(table[1]),
    "float16": lambda table: table[1].half(),
    "float64": lambda table: table[1].double(),
    "a transposed table": lambda table: table.T,
    "unaligned bytes": lambda table: torch.cat([torch.ones(3, dtype=torch.uint8), table[1].view(torch.uint8)]),
    "a NumPy array": lambda table: table[1].numpy().copy(),
    "a list": lambda table: {"rows": table[:2].tolist()},
    "a byte string": lambda table: table[1].numpy().tobytes(),
}


@pytest.mark.parametrize("hide", HIDING_PLACES.values(), ids=HIDING_PLACES)
def test_a_row_that_survives_anywhere_fails_the_job(hide):
    table = table_of(release())
    assert "row 1 is in extra" in refusal(3, release(table, extra=hide(table)), "--drop", "1,3")
    assert not Path("out.ckpt").exists()
    edit(release(table, extra=hide(table)), "--drop", "1,3", before=("--apply", "drop-keys", "--entry", "extra"))


def test_a_row_is_found_at_every_offset():
    table = table_of(release())
    extra = {str(shift): torch.cat([torch.ones(shift), table[1]]) for shift in range(32)}
    assert "and 24 more" in refusal(3, release(table, extra=extra), "--drop", "1")


def test_a_row_in_a_sidecar_fails_the_job():
    Path("bass.emb").write_bytes(table_of(release())[1].numpy().tobytes())
    assert "row 1 is in bass.emb" in refusal(3, release(), "--drop", "1", "--with", "bass.emb")


@pytest.mark.parametrize("steps", [("spk-embed", "cast"), ("cast", "spk-embed")])
def test_a_cast_in_the_same_job_hides_nothing(steps):
    tree = release(cache=table_of(release())[1] * 1)
    tree["state_dict"]["model.mix"] = table_of(tree)[1].clone()
    torch.save(tree, "in.ckpt")
    flags = ("--apply", steps[0], "--apply", steps[1], "--drop", "1", "--dtype", "float16")
    message = fails(3, "transform", "--model", "in.ckpt", "--output", "out.ckpt", *flags)
    assert "row 1 is in state_dict/model.mix" in message and "row 1 is in cache" in message


def test_rows_that_are_zero_or_equal_a_kept_one_are_not_searched_for():
    table = table_of(release())
    table[1], table[3] = 0, table[0]
    _, reply = edit(release(table, bias=torch.zeros(64)), "--drop", "1,3", "--accept", "speakers")
    assert {check["outcome"] for check in reply["checks"] if "any tensor" in check["name"]} == {"not run"}


@pytest.mark.parametrize(
    ("tree", "flags", "message"),
    [
        (release(), ("--drop",), "give row numbers or names"),
        (release(), ("--drop", "alto"), "no spk_map.json"),
        (release(), ("--drop", "1", "--fill", "median"), "'mean-kept'"),
        (release(torch.ones(5)), ("--drop", "1"), "float32[5], not a table"),
        (release(torch.ones(5, 2, dtype=torch.int64)), ("--drop", "1"), "not a table"),
        (release("text"), ("--drop", "1"), "a str, not a table"),
        ({**release(), "state_dict": {f"module.{TABLE}": torch.ones(2, 2)}}, ("--drop", "1"), "rename-keys"),
        ({"category": "acoustic"}, ("--drop", "1"), "no known layout"),
    ],
)
def test_what_cannot_be_edited_is_refused_with_its_cause(tree, flags, message):
    assert message in refusal(2, tree, *flags)
