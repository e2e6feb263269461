"""A transformers folder comes out as one, and transformers loads it."""

import json
import os
import shutil
from collections import Counter
from pathlib import Path

import pytest
import safetensors
import safetensors.torch
import torch

from modelops.storage.s3.client import s3_client
from modelops.tensors.data import Data
from tests.formats.containers.models import (
    ARCHITECTURES,
    BF16,
    assert_loads_as,
    contents,
    edit_json,
    said,
    save,
    save_as_bin,
    to_folder,
)
from tests.registry_hooks.support import holder, write_rules
from tests.support.checkpoints import stored_file
from tests.support.command_line import cli, fails, ok

pytestmark = pytest.mark.slow

INDEX = "model.safetensors.index.json"


def shards_in(folder):
    return sorted(path.name for path in Path(folder).glob("*-of-*"))


@pytest.mark.parametrize("size", ["1GB", "6kB"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_cast_keeps_every_file_and_shard_and_loads_in_the_new_type(architecture, size):
    model = save(architecture, max_shard_size=size.upper())
    assert to_folder(*BF16)["warnings"] == []
    before, after = contents("model"), contents("out")
    assert before.keys() == after.keys()
    assert {name for name in before if before[name] != after[name] and "safetensors" not in name} == {"config.json"}
    assert b"float32" not in after["config.json"]
    assert_loads_as("out", model, torch.bfloat16)
    if INDEX in before:
        old, new = json.loads(before[INDEX]), json.loads(after[INDEX])
        assert new == {**old, "metadata": {**old["metadata"], "total_size": old["metadata"]["total_size"] // 2}}


@pytest.mark.parametrize("shards", [1, 3])
def test_bin_files_stay_so_or_become_safetensors(shards):
    model = save_as_bin("llama", shards=shards)
    to_folder(*BF16)
    assert contents("out").keys() == contents("model").keys()
    assert_loads_as("out", model, torch.bfloat16)
    assert to_folder("--as", "safetensors", output="safe")["status"] == "written"
    assert not list(Path("safe").glob("*.bin*")) and len(list(Path("safe").glob("*.safetensors"))) == shards
    assert_loads_as("safe", model)


def test_resharding_splits_by_size_and_one_shard_has_no_index():
    model = save("bert")
    to_folder("--max-shard-size", "5kB")
    sizes = [
        [tensor.nbytes for tensor in safetensors.torch.load_file(f"out/{name}").values()] for name in shards_in("out")
    ]
    assert len(sizes) > 3 and all(sum(shard) <= 5000 for shard in sizes)
    assert_loads_as("out", model)
    joined = to_folder("--max-shard-size", "2GB", source="out", output="joined")
    assert contents("joined").keys() == contents("model").keys()
    assert ok("diff", "model", "joined")["identical"] and joined["metrics"]["tensors.changed"] == 0
    assert "is not a size" in fails(2, "transform", "--model", "model", "--output", "x", "--max-shard-size", "big")


def test_metadata_and_a_config_that_names_its_weights_stay_true():
    model = save("llama")
    state = safetensors.torch.load_file("model/model.safetensors")
    Path("model/model.safetensors").unlink()
    safetensors.torch.save_file(state, "model/own.safetensors", {"format": "pt", "trained_on": "films"})
    edit_json("model/config.json", lambda config: config.update(transformers_weights="own.safetensors"))
    to_folder("--max-shard-size", "9kB")
    assert {safetensors.safe_open(f"out/{name}", "pt").metadata()["trained_on"] for name in shards_in("out")} == {
        "films"
    }
    assert "lm_head.weight" not in json.loads(Path("out", INDEX).read_text())["weight_map"]
    assert_loads_as("out", model)


def test_a_renamed_tensor_stays_in_its_shard_and_an_emptied_shard_goes():
    save("bert", max_shard_size="3KB")
    old = json.loads(Path("model", INDEX).read_text())["weight_map"]
    to_folder("--apply", "rename-keys", "--rule", "^ -> net.", "--accept", "load")
    assert json.loads(Path("out", INDEX).read_text())["weight_map"] == {f"net.{key}": file for key, file in old.items()}
    to_folder("--apply", "drop-keys", "--pattern", r"layer\.0", "--accept", "load", output="fewer")
    count = len(shards_in("fewer"))
    assert count < len(shards_in("model")) and shards_in("fewer")[-1] == f"model-{count:05}-of-{count:05}.safetensors"


def test_stale_weights_are_named_and_never_carried_but_an_import_keeps_them(store):
    model = save("bert", max_shard_size="6KB")
    model.half().save_pretrained("half", variant="fp16")
    shutil.copy("half/model.fp16.safetensors", "model")
    for name in (
        "pytorch_model.bin",
        "tf_model.h5",
        "onnx/model.onnx",
        "checkpoint-5/optimizer.pt",
        ".git/HEAD",
        ".gitattributes",
        "head.pt",
    ):
        Path("model", name).parent.mkdir(exist_ok=True)
        Path("model", name).write_text(name)
    warnings = said(to_folder(*BF16))
    left = contents("model").keys() - contents("out").keys()
    assert left == {
        "model.fp16.safetensors",
        "pytorch_model.bin",
        "tf_model.h5",
        "onnx/model.onnx",
        "checkpoint-5/optimizer.pt",
        ".git/HEAD",
        ".gitattributes",
    }
    assert all(name.removesuffix("HEAD") in warnings for name in (*left, "head.pt"))
    assert ".git/" in said(ok("import", "model", "--name", "net"))
    assert ok("pull", "net@v1", "--output", "back")["checkpoint"] == f"back/{INDEX}"
    assert contents("back") == {name: raw for name, raw in contents("model").items() if not name.startswith(".git")}


def test_a_variant_is_read_if_it_is_the_only_one_or_is_picked():
    model = save("llama", variant="a", max_shard_size="9KB")
    to_folder(*BF16)
    assert_loads_as("out", model, torch.bfloat16, variant="a")
    save("llama", "other", variant="b", max_shard_size="9KB")
    shutil.copytree("other", "model", dirs_exist_ok=True)
    assert "several variants" in fails(2, "inspect", "model")
    to_folder(*BF16, "--file", "model.safetensors.index.b.json", output="picked")
    assert_loads_as("picked", model, torch.bfloat16, variant="b")


def test_a_trainers_files_are_its_training_state():
    model = save("bert")
    for name in ("optimizer.pt", "scheduler.pt", "rng_state_0.pth", "training_args.bin"):
        torch.save({"step": 1}, f"model/{name}")
    assert to_folder(*BF16)["warnings"] == [] and contents("out").keys() == contents("model").keys()
    to_folder("--apply", "strip-training-state", output="slim")
    assert contents("model").keys() - contents("slim").keys() == {"optimizer.pt", "scheduler.pt", "rng_state_0.pth"}
    assert_loads_as("slim", model)


def test_every_verb_works_on_a_sharded_model_on_every_store(any_store):
    model, name = save("llama", max_shard_size="9KB"), any_store.name
    imported = ok("import", "model", "--name", name)
    command = ("transform", "--model", f"{name}@v1", *BF16, "--alias", "candidate")
    assert ok(*command, "--dry-run")["metrics"]["tensors.changed"] == ok(*command)["metrics"]["tensors.changed"] > 0
    assert (ok("import", "model", "--name", name)["status"], ok(*command)["status"]) == ("reused", "reused")
    assert all(ok("verify", f"{name}@v{number}", "--replay")["ok"] for number in (1, 2))
    assert [item["name"] for item in ok("diff", f"{name}@v1", f"{name}@v2")["sidecars"]] == ["config.json"]
    assert ok("lineage", f"{name}@v2")["ancestors"][0]["digest"] == imported["digest"]
    ok("pull", f"{name}@candidate", "--output", "out")
    assert contents("out").keys() == contents("model").keys()
    assert_loads_as("out", model, torch.bfloat16)
    assert ok("import", "out", "--name", f"{name}-again")["digest"] == ok("inspect", f"{name}@v2")["digest"]


def test_a_repack_is_a_job_of_its_own_that_replays_and_pull_can_repack_too(store):
    model = save_as_bin("bert", shards=2)
    ok("import", "model", "--name", "net")
    repacks = (["--as", "safetensors"], ["--max-shard-size", "5kB"], ["--as", "safetensors"])
    assert [ok("transform", "--model", "net@v1", *flags)["version"] for flags in repacks] == [2, 3, 2]
    assert ok("transform", "--model", "net@v2", "--as", "safetensors")["status"] == "unchanged"
    assert ok("verify", "net@v3", "--replay")["ok"] and ok("lineage", "net@v3")["made_by"] == "repack"
    pulled = ok("pull", "net@v1", "--output", "out", "--as", "safetensors", "--max-shard-size", "1GB")
    assert pulled["checkpoint"] == "out/model.safetensors"
    assert_loads_as("out", model)
    assert "model.safetensors" in said(ok("pull", "net@v3", "--output", "out", "--overwrite"))
    assert not Path("out/model.safetensors").exists()


def test_damage_to_any_file_of_a_stored_folder_is_named(store):
    save("llama", max_shard_size="9KB")
    ok("transform", "--model", "model", *BF16, "--name", "jasper")
    for name, good in contents(folder := stored_file(store, 1, "data")).items():
        (folder / name).write_bytes(good[:-1] + bytes([good[-1] ^ 1]))
        assert f"file data/{name} differs" in cli("verify", "jasper@v1", "--json").json["problems"]
        assert cli("pull", "jasper@v1", "--output", "out").code in (2, 3) and not contents("out")
        (folder / name).write_bytes(good)


def test_a_folder_on_s3_is_recognised_again_without_reading_it(store, bucket, monkeypatch):
    model = save("llama", max_shard_size="9KB")
    for name, content in contents("model").items():
        s3_client().put_object(Bucket=bucket, Key=f"model/{name}", Body=content)
    command = ("transform", "--model", f"s3://{bucket}/model", *BF16, "--name", "net")
    ok(*command), ok("pull", "net@v1", "--output", "out")
    assert_loads_as("out", model, torch.bfloat16)
    with monkeypatch.context() as patch:
        patch.setattr(Data, "chunks", lambda self: pytest.fail("a tensor was read"))
        assert ok(*command)["status"] == "reused"
    s3_client().put_object(Bucket=bucket, Key="model/tokenizer.json", Body=b"{}")
    assert ok(*command)["version"] == 2


@pytest.mark.parametrize("output", ["out", "out.safetensors", "out.pt"])
@pytest.mark.parametrize("step", [BF16, ("--apply", "merge-adapter", "--adapter", "adapter")], ids=["cast", "merge"])
def test_each_tensor_is_read_and_computed_once(step, output, monkeypatch):
    import peft

    model = save("llama", max_shard_size="9KB")
    config = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
    peft.get_peft_model(model, config).save_pretrained("adapter")
    reads, chunks = Counter(), Data.chunks
    monkeypatch.setattr(Data, "chunks", lambda data: reads.update([data]) or chunks(data))
    to_folder(*step, output=output)
    assert {count for data, count in reads.items() if data.dtype.is_floating} == {1}


def test_a_hook_repacks_a_folder(store):
    model = save_as_bin("bert")
    ok("import", "model", "--name", "jasper")
    write_rules("rules: [{name: safe, model: jasper, as: safetensors, max_shard_size: 9kB, alias: live}]")
    assert ok("hooks", "reconcile", "--wait")["counts"] == {"done": 1} and holder(store, "live") == 2
    assert ok("pull", "jasper@live", "--output", "out")["checkpoint"] == f"out/{INDEX}"
    assert_loads_as("out", model)


def test_inspect_gives_the_kind_parameters_and_shards_from_headers_alone(monkeypatch):
    model = save("llama", max_shard_size="9KB")
    monkeypatch.setattr(Data, "chunks", lambda self: pytest.fail("data was read"))
    found = ok("inspect", "model")
    assert (found["kind"], found["parameters"]) == ("transformers", model.num_parameters())
    assert (found["shards"], found["container"]) == (shards_in("model"), "safetensors shards")


def test_one_file_is_still_written_when_it_is_asked_for_and_is_not_reused_for_the_folder(store):
    save("llama")
    assert "tokenizer.json" in said(to_folder(*BF16, output="one.safetensors"))
    assert sorted(os.listdir()) == ["model", "one.safetensors"]
    lone = ok("transform", "--model", "model", "--file", "model.safetensors", *BF16, "--name", "net")
    assert ok("pull", "net@v1", "--output", "lone")["files"] == ["lone/model.safetensors"]
    assert ok("transform", "--model", "model", *BF16, "--name", "net")["version"] == lone["version"] + 1
    ok("transform", "--model", "net@v2", "--file", "model.safetensors", "--apply", "cast", "--dtype", "float16")
    assert ok("verify", "net@v3", "--replay")["ok"] and ok("inspect", "net@v3")["kind"] is None


def test_a_lone_checkpoints_weights_are_registered_as_safetensors(imported):
    result = ok("transform", "--model", "jasper@v1", "--as", "safetensors")
    assert ok("verify", "jasper@v2", "--replay")["digest"] == result["digest"]
    assert "decoder.layers.0.bias" in safetensors.torch.load_file(
        ok("pull", "jasper@v2", "--output", "out")["checkpoint"]
    )
    assert ok("transform", "--model", "jasper@v1")["version"] == 3
    assert "--output" in fails(2, "transform", "--model", "jasper@v1", "--as", "rosinality")
    assert "model folder" in fails(2, "transform", "--model", "jasper@v1", "--max-shard-size", "1kB")


def test_an_output_folder_is_replaced_only_with_overwrite_and_then_as_a_whole():
    model = save("bert")
    to_folder("--max-shard-size", "5kB")
    before, command = contents("out"), ("transform", "--model", "model", *BF16, "--output")
    assert "--overwrite" in fails(2, *command, "out")
    fails(3, *command, "out", "--overwrite", "--require", "non_finite>0")
    assert contents("out") == before
    assert "working folder" in fails(2, *command, ".", "--overwrite")
    for output in ("out", "model"):
        ok(*command, output, "--overwrite")
        assert_loads_as(output, model, torch.bfloat16)
    assert shards_in("out") == [] and sorted(os.listdir()) == ["model", "out"]


def test_a_cache_snapshot_of_links_works_but_not_for_a_worker_that_may_not_follow_them(store):
    model = save("bert", "blobs")
    Path("snapshot").mkdir()
    for path in Path("blobs").iterdir():
        Path("snapshot", path.name).symlink_to(f"../{path}")
    to_folder(*BF16, source="snapshot")
    assert_loads_as("out", model, torch.bfloat16)
    store.client.create_registered_model("net")
    store.client.create_model_version("net", str(Path("snapshot").absolute()))
    write_rules(
        "allow_sources: [snapshot]\nrules: [{name: half, model: net, steps: [{step: cast, with: {dtype: bf16}}]}]"
    )
    assert "outside the places" in cli("hooks", "reconcile", "--wait", "--json").json["jobs"][0]["error"]


def move_key(index, first, second):
    index["weight_map"][next(key for key, file in index["weight_map"].items() if file == first)] = second


def repeat_key(first, second):
    states = [safetensors.torch.load_file(f"model/{name}") for name in (first, second)]
    safetensors.torch.save_file({**states[1], **dict([states[0].popitem()])}, f"model/{second}")


BAD = {
    "is missing": lambda first, second: Path("model", first).unlink(),
    "truncated": lambda first, second: os.truncate(f"model/{first}", os.path.getsize(f"model/{first}") - 9),
    "LFS pointer": lambda first, second: Path("model", first).write_text("version https://git-lfs.github.com/spec/v1"),
    "does not hold": lambda first, second: edit_json(f"model/{INDEX}", lambda index: move_key(index, second, first)),
    "is in both": repeat_key,
    "outside its folder": lambda first, second: edit_json(
        f"model/{INDEX}", lambda index: move_key(index, first, f"../{first}")
    ),
    "no index": lambda first, second: Path("model", INDEX).unlink(),
}


@pytest.mark.parametrize("fault", BAD)
def test_bad_input_names_the_file_and_makes_no_version(store, fault):
    save("llama", max_shard_size="9KB")
    first, second, *_ = shards_in("model")
    BAD[fault](first, second)
    for command in (("import", "model"), ("transform", "--model", "model", *BF16)):
        message = fails(2, *command, "--name", "jasper")
        assert fault in message and first in message
    assert store.versions() == []
