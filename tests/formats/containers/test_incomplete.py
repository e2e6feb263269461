"""A folder that lacks a part of its model is refused, with the file named."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch

from tests.support.command_line import fails, ok
from tests.support.folders import HALF, model, pipeline, sharded, weights, write

POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 9\n"


def modules(*kinds):
    model("model")
    paths = ["", *(f"{number}_{kind}" for number, kind in enumerate(kinds, 1))]
    types = [f"sentence_transformers.models.{kind}" for kind in ("Transformer", *kinds)]
    write("model/modules.json", [{"path": path, "type": kind} for path, kind in zip(paths, types, strict=True)])


def without_a_network():
    pipeline("model", "unet", "vae")
    shutil.rmtree("model/vae")


def without_a_modules_weights():
    modules("Dense")
    write("model/1_Dense/config.json", {})


def without_the_top_weights():
    modules("Dense"), model("model/1_Dense")
    os.remove("model/model.safetensors")


def without_a_route():
    modules("Router")
    write("model/1_Router/router_config.json", {"types": {"query_0_Dense": "models.Dense"}})


def with_an_unlisted_shard():
    sharded("model", 3)
    index = json.loads(Path("model/model.safetensors.index.json").read_text())
    del index["weight_map"]["layers.2.weight"]
    write("model/model.safetensors.index.json", index)


def without_a_shard():
    with_an_unlisted_shard()
    os.remove("model/model-00003-of-00003.safetensors")


def with_a_dangling(name):
    model("model")
    Path("model", name).unlink(missing_ok=True)
    os.symlink("../blobs/gone", f"model/{name}")


FAULTS = {
    "vae": without_a_network,
    "1_Pooling": lambda: modules("Pooling"),
    "1_Dense": without_a_modules_weights,
    "the top folder": without_the_top_weights,
    "query_0_Dense": without_a_route,
    "leaves out model-00003-of-00003": with_an_unlisted_shard,
    "lacks model-00003-of-00003": without_a_shard,
    "config.json": lambda: with_a_dangling("config.json"),
    "vocab.txt": lambda: with_a_dangling("vocab.txt"),
    "tokenizer.json is a Git LFS pointer": lambda: model("model", **{"tokenizer.json": POINTER}),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_it_makes_no_version_and_takes_no_alias(store, fault):
    FAULTS[fault]()
    assert fault in fails(2, "import", "model", "--name", "jasper")
    assert fault in fails(2, "transform", "--model", "model", *HALF, "--name", "jasper")
    assert store.versions() == []
    store.client.create_registered_model("net")
    store.client.create_model_version("net", os.path.abspath("model"))
    assert fault in fails(2, "promote", "net@v1", "--alias", "champion")


def test_what_a_whole_model_may_lack_is_not_missed():
    modules("Normalize")
    write("model/onnx/model.onnx", POINTER)
    sharded("from_zero", 2, first=0)
    pipeline("pipe", "unet")
    write("pipe/model_index.json", {"unet": ["diffusers", "Net"], "safety_checker": [None, None], "flag": True})
    for source in ("model", "from_zero", "pipe"):
        assert ok("transform", "--model", source, *HALF, "--output", f"{source}-out")["status"] == "written"


def test_a_sidecar_that_was_never_fetched_is_refused(store):
    torch.save(weights(), "in.pt")
    write("config.yaml", POINTER)
    assert "config.yaml is a Git LFS pointer" in fails(2, "import", "in.pt", "--with", "config.yaml", "--name", "net")
