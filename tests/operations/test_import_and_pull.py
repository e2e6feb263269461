import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch

from tests.support.checkpoints import flip_bit, saved, stored_file
from tests.support.command_line import cli, fails, ok


def test_pull_gives_back_the_imported_bytes_and_sidecars(any_store, jasper_v1):
    result = ok("import", jasper_v1, "--name", any_store.name, "--with", "jasper.toml", "--alias", "first")
    assert (result["status"], result["version"], result["layout"]) == ("created", 1, "jasper:v1")
    pulled = ok("pull", f"{any_store.name}@first", "--output", "out")
    assert (pulled["checkpoint"], pulled["files"]) == ("out/jasper.pt", ["out/jasper.pt", "out/jasper.toml"])
    assert {path.name: path.read_bytes() for path in Path("out").iterdir()} == {
        name: Path(name).read_bytes() for name in ("jasper.pt", "jasper.toml")
    }


def test_same_contents_are_reused_wherever_they_lie(store, jasper_v1):
    ok("import", jasper_v1, "--name", "jasper")
    shutil.copy(jasper_v1, "moved.pt")
    assert ok("import", "moved.pt", "--name", "jasper")["status"] == "reused"
    assert ok("import", "moved.pt", "--name", "jasper", "--with", "jasper.toml")["version"] == 2
    assert ok("import", "moved.pt", "--name", "other")["status"] == "created"


def test_folder_brings_only_its_familys_sidecars(store, jasper_v1):
    Path("train.log").write_text("epoch 12")
    ok("import", ".", "--name", "jasper")
    assert ok("inspect", "jasper@v1")["sidecars"] == ["jasper.toml"]


BAD_FILES = {
    "is empty": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n",
    "HTML": b"\xef\xbb\xbf\n<!DOCTYPE html><title>Sign in</title>",
    "truncated": saved({"w": torch.ones(999)})[:-400],
    "truncated or": saved({"w": torch.ones(999)}, legacy=True)[:-400],
    "truncated or damaged": safetensors.torch.save({"w": torch.ones(999)})[:-400],
    "not a checkpoint": b"weights,1,2,3\n",
}


@pytest.mark.parametrize("expected", BAD_FILES)
def test_bad_file_is_named_for_what_it_is_and_creates_no_store(expected):
    Path("bad.pt").write_bytes(BAD_FILES[expected])
    assert expected in fails(2, "import", "bad.pt", "--name", "jasper")
    assert not Path("mlflow.db").exists()


def test_flipped_bit_is_not_imported(store, jasper_v1):
    flip_bit(jasper_v1, "data/2")
    assert "encoder.0.conv.0.weight fails its CRC" in fails(3, "import", jasper_v1, "--name", "jasper")
    assert store.versions() == []


def test_pull_keeps_existing_files_without_overwrite(store, jasper_v1):
    ok("import", jasper_v1, "--name", "jasper", "--with", "jasper.toml")
    Path("out").mkdir()
    Path("out/jasper.toml").write_text("mine")
    assert "--overwrite" in fails(2, "pull", "jasper@v1", "--output", "out")
    assert [path.read_text() for path in Path("out").iterdir()] == ["mine"]
    ok("pull", "jasper@v1", "--output", "out", "--overwrite")
    assert Path("out/jasper.toml").read_text() == Path("jasper.toml").read_text()


def test_pull_refuses_a_damaged_version(store, jasper_v1):
    ok("import", jasper_v1, "--name", "jasper")
    flip_bit(stored_file(store, 1))
    assert "jasper@v1 is corrupt" in fails(3, "pull", "jasper@v1", "--output", "out")
    assert not list(Path("out").iterdir())


def test_file_name_changes_only_with_the_format(store, jasper_v1):
    state = torch.load(jasper_v1)["state_dict"]
    safetensors.torch.save_file(state, "weights.safetensors")
    ok("import", "weights.safetensors", "--name", "jasper")
    ok("transform", "--model", "jasper@v1")
    assert ok("pull", "jasper@v1", "--output", "a")["checkpoint"] == "a/weights.safetensors"
    assert ok("pull", "jasper@v1", "--output", "b", "--as", "torch")["checkpoint"] == "b/weights.pt"
    assert ok("pull", "jasper@v2", "--output", "c")["checkpoint"] == "c/weights.safetensors"
    assert torch.load("b/weights.pt", weights_only=True).keys() == state.keys()


def test_inspect_lists_the_contents(jasper_v1):
    found = ok("inspect", jasper_v1)
    assert (found["layout"], found["container"], found["file_bytes"]) == (
        "jasper:v1",
        "torch zip",
        jasper_v1.stat().st_size,
    )
    first = {"path": "state_dict/audio_preprocessor.featurizer.fb", "dtype": "float32", "shape": [1, 64, 257]}
    assert first.items() <= found["tensors"][0].items()
    assert (found["values"]["epoch"], found["details"]["parameters"]) == ("12", 104_797)
    assert "optimizer/state/28/exp_avg_sq" in cli("inspect", jasper_v1, "--all").stdout
