"""Part of a model is refused by name, with advice that does not lead to another part."""

import json
import pickle
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as distributed
from safetensors.torch import save_file

from modelops.storage.s3.client import s3_client
from tests.support.checkpoints import saved
from tests.support.command_line import fails, ok

WEIGHTS = {"fc.weight": torch.ones(2, 2), "fc.bias": torch.ones(2)}
SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]
pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def sharded(names, index="model.safetensors.index.json"):
    Path("net").mkdir()
    for name in names:
        state = {f"{name}.weight": torch.ones(2, 2)}
        (save_file if name.endswith(".safetensors") else torch.save)(state, f"net/{name}")
    Path("net", index).write_text(json.dumps({"weight_map": {f"{name}.weight": name for name in names}}))


def assert_refused(word, *source):
    for command in (
        ["inspect", *source],
        ["import", *source, "--name", "net"],
        ["transform", "--model", *source, "--output", "out.safetensors"],
        ["pull", *source, "--output", "out"],
    ):
        said = fails(2, *command)
        assert word in said and not any(text in said for text in ("--file", "--keep-class", "damaged")), said


@pytest.mark.parametrize(
    ("names", "index"),
    [
        (SHARDS, "model.safetensors.index.json"),
        (["first.bin", "second.bin"], "pytorch_model.bin.index.json"),
        (["a.fp16.safetensors", "b.fp16.safetensors"], "model.safetensors.index.fp16.json"),
    ],
)
def test_shard_that_an_index_lists_is_refused_however_it_is_named(names, index):
    sharded(names, index)
    torch.save({}, "net/training_args.bin")
    for source in (["net", "--file", names[0]], [f"net/{names[1]}"]):
        assert_refused("2 shards", *source)
    assert "give modelops the folder" in fails(2, "inspect", f"net/{names[1]}")
    assert ok("inspect", "net")["shards"] == names


def test_whole_checkpoint_beside_shards_is_offered_and_read():
    sharded(["first.bin", "second.bin"], "weights.index.json")
    torch.save(WEIGHTS, "net/whole.pt")
    assert "--file: whole.pt." in fails(2, "inspect", "net")
    assert ok("inspect", "net", "--file", "whole.pt")["warnings"] == ok("inspect", "net/whole.pt")["warnings"] == []


def test_index_of_one_file_or_of_something_else_refuses_nothing():
    sharded(["model.safetensors"])
    Path("net/index.json").write_text("[1, 2]")
    assert ok("inspect", "net")["file"] == "model.safetensors"


def test_shard_without_its_index_is_warned_of_and_refused_where_none_can_be_looked_for(bucket):
    save_file(WEIGHTS, SHARDS[0])
    assert "one shard of several" in ok("inspect", SHARDS[0])["warnings"][0]
    s3_client().upload_file(SHARDS[0], bucket, SHARDS[0])
    assert_refused("one shard of several", f"s3://{bucket}/{SHARDS[0]}")


def test_distributed_checkpoint_is_refused_whichever_part_is_named():
    distributed.save({"model": WEIGHTS}, checkpoint_id="net", no_dist=True)
    torch.save({"epoch": 1}, "net/meta.pt")
    for source in (["net", "--file", "__0_0.distcp"], ["net/__0_0.distcp"], ["net/.metadata"]):
        assert_refused("distributed checkpoint", *source)
    Path("net/__0_0.distcp").rename("renamed.pt")
    assert_refused("end to end", "renamed.pt")


@pytest.mark.parametrize(("name", "offset"), [("shard-00001-model-00001-of-00001", 0), ("renamed", 2)])
def test_piece_from_the_distributed_safetensors_writer_is_refused(name, offset):
    metadata = {"DCP_SHARDING_INFO": json.dumps({"fc.weight": {"saved_offsets": [offset, 0]}})}
    save_file(WEIGHTS, f"{name}.safetensors", metadata)
    assert_refused("pieces of its tensors", f"{name}.safetensors")


RUNS = {
    "zips": saved(WEIGHTS) * 2,
    "zips, the last cut short": saved(WEIGHTS) + saved(WEIGHTS)[:300],
    "legacy files": saved(WEIGHTS, legacy=True) * 2,
    "pickles": pickle.dumps(WEIGHTS) * 2,
}


@pytest.mark.parametrize("kind", RUNS)
def test_checkpoints_end_to_end_are_not_read_as_one_of_them(kind):
    Path("in.pt").write_bytes(RUNS[kind])
    assert_refused("end to end", "in.pt")


class LossScaler:
    pass


SHAPES = {key: tensor.shape for key, tensor in WEIGHTS.items()}
ZERO = {
    "declared": {"module": {key: torch.empty(0) for key in WEIGHTS}, "param_shapes": [SHAPES], "x": LossScaler()},
    "one value each": {"module": {key: torch.ones(1) for key in WEIGHTS}, "param_shapes": SHAPES},
    "frozen": {"module": WEIGHTS | {"fc.bias": torch.empty(0)}, "param_shapes": [{}], "frozen_param_shapes": SHAPES},
    "bare": {"fc.weight": torch.empty(0), "fc.bias": torch.ones(2), "norm.weight": torch.ones(2)},
    "optimizer": {"optimizer_state_dict": {"fp32_flat_groups": [torch.ones(3)], "loss_scaler": LossScaler()}},
}


@pytest.mark.parametrize("kind", ZERO)
def test_what_zero_leaves_with_one_rank_is_refused(kind):
    torch.save(ZERO[kind], "in.pt")
    assert_refused("DeepSpeed", "in.pt")


def test_whole_weights_from_deepspeed_and_an_empty_layer_are_read():
    Path("net").mkdir()
    module = WEIGHTS | {"pruned.weight": torch.empty(0)}
    torch.save({"module": module, "param_shapes": [SHAPES], "ds_version": "0.9.0"}, "net/mp_rank_00_model_states.pt")
    torch.save({}, "net/bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt")
    assert "--file: mp_rank_00_model_states.pt." in fails(2, "inspect", "net")
    assert len(ok("inspect", "net", "--file", "mp_rank_00_model_states.pt")["tensors"]) == 3
