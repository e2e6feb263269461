"""Each library's own way of naming and choosing its files."""

import json
import os
import re
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from modelops.formats.containers import finding
from tests.support.command_line import fails, ok
from tests.support.folders import HALF, contents, model, weights, write


def cast(source="base", output="out", *flags):
    return ok("transform", "--model", source, *HALF, "--output", output, *flags)


@pytest.mark.parametrize(("stem", "taken"), [("diffusion_pytorch_model", 2), ("model", 1)])
def test_diffusers_prefers_an_index_and_transformers_a_single_file(stem, taken):
    write("base/config.json", {})
    write(f"base/{stem}.safetensors", weights(1.0))
    write(f"base/{(shard := f'{stem}-00001-of-00001.safetensors')}", weights(2.0))
    write(f"base/{stem}.safetensors.index.json", {"weight_map": dict.fromkeys(weights(), shard)})
    cast()
    assert [load_file(path)["fc.bias"][0] for path in Path("out").glob("*.safetensors")] == [taken]


def test_diffusers_older_name_for_a_variants_index_is_kept():
    homes = {key: f"diffusion_pytorch_model-0000{n}-of-00002.fp16.safetensors" for n, key in enumerate(weights(), 1)}
    for key, name in homes.items():
        write(f"base/{name}", {key: weights()[key]})
    write("base/diffusion_pytorch_model.safetensors.fp16.index.json", {"weight_map": homes})
    write("base/config.json", {})
    assert cast()["metrics"]["tensors.changed"] == 2
    assert sorted(os.listdir("out")) == sorted(os.listdir("base"))


def test_lightnings_entries_join_its_distributed_tensors():
    dcp.save({"state_dict": weights()}, checkpoint_id="last.ckpt", no_dist=True)
    torch.save({"epoch": 3}, "last.ckpt/meta.pt")
    assert ok("transform", "--model", "last.ckpt", "--output", "out.pt")["warnings"] == []
    assert list(torch.load("out.pt")) == ["state_dict", "epoch"]


def test_a_trainers_fsdp_copy_is_left_behind_and_a_version_that_carried_it_is_intact(store, monkeypatch):
    model("base", **{"pytorch_model_fsdp_0/__0_0.distcp": "stale", "extra.h5": "left then, and left now"})
    with monkeypatch.context() as earlier:
        earlier.setattr(finding, "is_stale", lambda path, *_: path.endswith(".h5"))
        ok("transform", "--model", "base", *HALF, "--name", "net")
    assert ok("verify", "net@v1")["warnings"] == []
    assert "pulled/pytorch_model_fsdp_0/__0_0.distcp" in ok("pull", "net@v1", "--output", "pulled")["files"]
    ok("transform", "--model", "net@v1", "--apply", "cast", "--dtype", "bfloat16", "--output", "out")
    assert sorted(os.listdir("out")) == ["config.json", "model.safetensors"]


def test_a_config_names_no_weight_file_that_transformers_would_refuse():
    write("base/own.safetensors", weights())
    write("base/config.json", {"model_type": "toy", "transformers_weights": "own.safetensors"})
    ok("transform", "--model", "base", "--as", "torch", "--output", "out")
    assert json.loads(Path("out/config.json").read_text()) == {"model_type": "toy"}
    assert Path("out/pytorch_model.bin").exists()


def test_a_lone_safetensors_file_keeps_its_metadata_or_says_that_it_cannot():
    save_file(weights(), "in.safetensors", {"alpha": "16"})
    assert cast("in.safetensors", "out.safetensors")["warnings"] == []
    assert safe_open("out.safetensors", "pt").metadata() == {"format": "pt", "alpha": "16"}
    assert "metadata: alpha" in cast("in.safetensors", "out.pt")["warnings"][0]


def test_only_known_copies_of_the_weights_are_left_behind():
    left = ["onnx/config.json", "model_quantized.onnx", "tf_model.h5", "rust_model.ot", "q4.gguf", "pytorch_model.bin"]
    kept = ["prototypes.h5", "vad.onnx", "modeling_toy.py", "codec/model.safetensors"]
    model("base")
    for name in (*left, *kept):
        write(f"base/{name}", weights() if name.endswith("safetensors") else "{}")
    cast()
    assert set(contents("out")) == {"config.json", "model.safetensors", *kept}


def test_hidden_files_stay_out_of_a_version_but_an_earlier_one_keeps_its_own(store, monkeypatch):
    model("base", **{".env": "TOKEN=secret", "code/.netrc": "secret", ".gitattributes": "secret"})
    with monkeypatch.context() as earlier:
        earlier.setattr(finding, "_NO_PART_OF_A_MODEL", re.compile("$^"))
        ok("import", "base", "--name", "old")
    assert ok("verify", "old@v1")["warnings"] == [] and ok("pull", "old@v1", "--output", "old")
    assert contents("old") == contents("base")
    for job in (("import", "base"), ("transform", "--model", "old@v1", *HALF)):
        ok("pull", f"net@v{ok(*job, '--name', 'net')['version']}", "--output", "out", "--overwrite")
        assert set(contents("out")) == {"config.json", "model.safetensors"}


def test_a_hidden_file_that_matters_blocks_overwrite():
    model("base"), model("out", **{".gitattributes": "", ".DS_Store": "", ".env": "the only copy"})
    assert "would lose .env." in fails(2, "transform", "--model", "base", *HALF, "--output", "out", "--overwrite")
    os.remove("out/.env")
    cast("base", "out", "--overwrite")
