"""`--overwrite` replaces one file or one model, and nothing else."""

import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.support.checkpoints import stored_file
from tests.support.command_line import fails, ok
from tests.support.folders import HALF, adapter, contents, model, weights, write


def cast(source, output, *flags):
    return "transform", "--model", source, *HALF, "--output", output, *flags


def refused(*command):
    """With and without --overwrite, and with every file as it was."""
    before = contents()
    assert "pass --overwrite" not in fails(2, *command)
    message = fails(2, *command, "--overwrite")
    assert contents() == before
    return message


@pytest.mark.parametrize("path", ["notes.txt", "first/config.json", "epoch3.pt"])
def test_a_folder_that_is_no_model_is_kept(path):
    model("base")
    write(f"out/{path}", "{}")
    assert path.partition("/")[0] in refused(*cast("base", "out"))


@pytest.mark.parametrize("source", ["base", "out"])
@pytest.mark.parametrize(
    "path", ["checkpoint-500/optimizer.pt", "onnx/model.onnx", "pytorch_model.bin", ".git/HEAD", "mlruns/0/meta.yaml"]
)
def test_a_model_with_more_beside_it_is_kept(source, path):
    model("base")
    model("out", **{path: "the only copy"})
    assert path.partition("/")[0] in refused(*cast(source, "out"))


def test_another_checkpoint_in_the_folder_goes_only_if_the_source_brings_it_again():
    model("base"), model("out", **{"head.pt": "mine"})
    assert "head.pt" in refused(*cast("base", "out"))
    write("base/head.pt", "the base's")
    ok(*cast("base", "out", "--overwrite"))


def test_one_model_is_described_and_then_replaced():
    model("base", 2.0), model("out", **{"README.md": "old", "__pycache__/a.pyc": "", ".modelops-tmp-a/b": ""})
    assert "a transformers model of 3 files: README.md" in fails(2, *cast("base", "out"))
    ok(*cast("base", "out", "--overwrite"))
    assert sorted(os.listdir("out")) == ["config.json", "model.safetensors"]
    assert load_file("out/model.safetensors")["fc.bias"][0] == 2


@pytest.mark.parametrize("output", ["lora", "lora/adapter_model.safetensors"])
def test_the_jobs_own_adapter_is_kept(output):
    model("base"), adapter("lora")
    merge = ("transform", "--model", "base", "--apply", "merge-adapter", "--adapter", "lora")
    assert "lora" in refused(*merge, "--output", output)


def test_the_target_of_into_is_kept():
    model("base")
    torch.save(weights(2.0), "in.pt")
    assert "which this job reads" in refused("transform", "--model", "in.pt", "--into", "base", "--output", "base")


def test_the_folder_that_a_version_points_to_is_kept(store):
    model("base")
    store.client.create_registered_model("net")
    store.client.create_model_version("net", os.path.abspath("base"))
    assert "net@v1" in refused(*cast("net@v1", "base"))


@pytest.mark.parametrize("root", ["mlruns", "elsewhere"])
def test_nothing_in_a_store_is_written_over(store, root, tmp_path):
    model("base")
    store.client.create_experiment("modelops", (tmp_path / root).as_uri())
    ok("import", "base", "--name", "jasper")
    data = stored_file(store, 1, "data")
    os.symlink(data, "link")
    for output in (root, data, "link", data / "model.safetensors"):
        refused(*cast("base", output))
    refused("pull", "base", "--output", data)
    assert ok("verify", "jasper@v1")["ok"]


def test_a_database_is_not_written_over(empty_database):
    torch.save(weights(), "in.pt")
    shutil.copy(empty_database, "team.db")
    assert "is a database" in refused(*cast("in.pt", "team.db"))


def test_a_link_to_a_file_is_replaced_and_a_link_to_a_folder_is_followed():
    write("blob.safetensors", weights())
    os.symlink("blob.safetensors", "r1.safetensors")
    ok(*cast("r1.safetensors", "r1.safetensors", "--overwrite"))
    assert [load_file(f"{name}.safetensors")["fc.bias"].element_size() for name in ("r1", "blob")] == [2, 4]
    model("base")
    os.symlink("base", "live")
    ok(*cast("base", "live", "--overwrite"))
    assert Path("live").is_symlink() and load_file("base/model.safetensors")["fc.bias"].dtype == torch.float16
