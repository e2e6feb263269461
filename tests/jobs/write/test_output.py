import errno
import os
import shutil
from pathlib import Path

import pytest
import torch

from modelops.general_steps import as_safetensors
from tests.support.checkpoints import flip_bit
from tests.support.command_line import fails, ok

CONVERT = ("transform", "--model", "jasper.pt", "--to", "v2")


def test_output_is_a_file_with_its_changed_sidecars_and_no_store(jasper_v1):
    result = ok(*CONVERT, "--with", "jasper.toml", "--output", "new/v2.pt")
    assert (result["status"], result["version"], result["run_id"]) == ("written", None, None)
    assert "encoder.layers.0.conv.0.weight" in torch.load("new/v2.pt", weights_only=True)["state_dict"]
    assert sorted(os.listdir("new")) == ["v2.pt", "v2.pt.sidecars"]
    assert "jasper.yaml" in os.listdir("new/v2.pt.sidecars")
    assert sorted(os.listdir()) == ["jasper.pt", "jasper.toml", "new"]


def test_file_and_version_have_the_same_digest(store, jasper_v1):
    assert ok(*CONVERT, "--output", "v2.pt")["digest"] == ok(*CONVERT, "--name", "jasper")["digest"]


@pytest.mark.parametrize("name", ["jasper.pt", "link.pt", "jasper.toml"])
def test_existing_file_is_kept_without_overwrite(jasper_v1, name):
    os.symlink("jasper.pt", "link.pt")
    before = Path(name).read_bytes()
    assert "--overwrite" in fails(2, *CONVERT, "--output", name)
    assert Path(name).read_bytes() == before


def test_input_can_be_replaced_by_its_own_result(jasper_v1):
    expected = ok(*CONVERT, "--output", "v2.pt")["digest"]
    jasper_v1.chmod(0o600)
    assert ok(*CONVERT, "--output", "jasper.pt", "--overwrite")["digest"] == expected
    assert jasper_v1.read_bytes() == Path("v2.pt").read_bytes()
    assert jasper_v1.stat().st_mode & 0o777 == 0o600


def test_failure_in_mid_write_keeps_the_old_output_and_leaves_nothing_else(jasper_v1):
    Path("v2.pt").write_text("the only copy")
    flip_bit(jasper_v1, "data/100")
    assert "CRC" in fails(3, *CONVERT, "--output", "v2.pt", "--overwrite")
    assert Path("v2.pt").read_text() == "the only copy"
    assert sorted(os.listdir()) == ["jasper.pt", "jasper.toml", "v2.pt"]


def test_failed_gate_writes_nothing(jasper_v1):
    assert "parameters is 104,797" in fails(3, *CONVERT, "--output", "v2.pt", "--require", "parameters<1000")
    assert not Path("v2.pt").exists()


@pytest.mark.parametrize(("output", "expected"), [(".", "is a folder"), ("s3://bucket/x.pt", "on this machine")])
def test_output_must_be_a_local_file(jasper_v1, output, expected):
    assert expected in fails(2, *CONVERT, "--output", output, "--overwrite")


def test_a_file_needs_a_destination_only_if_it_needs_a_change(jasper_v1):
    ok("transform", "--model", jasper_v1, "--to", "v2", "--output", "v2.pt")
    assert ok("transform", "--model", "v2.pt", "--to", "v2")["status"] == "unchanged"
    assert "needs a place" in fails(2, "transform", "--model", jasper_v1, "--to", "v2")
    assert not Path("mlflow.db").exists()


HALF = ("transform", "--model", "in.pt", "--apply", "cast", "--dtype", "float16", "--output", "out.pt")


@pytest.fixture
def with_sidecar():
    """out.pt, with first.txt as its sidecar."""
    torch.save({"w": torch.ones(2)}, "in.pt")
    for name in ("first.txt", "second.txt"):
        Path(name).write_text(name)
    ok(*HALF, "--with", "first.txt")


def test_overwrite_replaces_the_sidecars_as_a_whole_and_names_those_that_go(with_sidecar):
    assert "first.txt" in ok(*HALF, "--overwrite", "--with", "second.txt")["warnings"][0]
    assert os.listdir("out.pt.sidecars") == ["second.txt"]
    ok(*HALF, "--overwrite")
    assert sorted(os.listdir()) == ["first.txt", "in.pt", "out.pt", "second.txt"]


def test_stale_sidecars_are_not_left_beside_a_new_output(with_sidecar):
    Path("out.pt").unlink()
    assert "first.txt already exists" in fails(2, *HALF)


def test_the_old_sidecars_come_back_if_the_file_cannot_take_its_place(with_sidecar, monkeypatch):
    move = shutil.move

    def refuse_the_new_file(old, new):
        if old.parts[-2:] == ("new", "out.pt"):
            raise OSError(errno.EIO, "Input/output error")
        move(old, new)

    monkeypatch.setattr(shutil, "move", refuse_the_new_file)
    before = sorted(os.listdir()), Path("out.pt").stat().st_ino
    fails(4, *HALF, "--overwrite", "--with", "second.txt")
    assert os.listdir("out.pt.sidecars") == ["first.txt"]
    assert (sorted(os.listdir()), Path("out.pt").stat().st_ino) == before


def test_a_source_among_the_sidecars_is_not_replaced_with_them(with_sidecar):
    os.rename("in.pt", "out.pt.sidecars/in.pt")
    assert "would be replaced" in fails(2, *HALF[:2], "out.pt.sidecars/in.pt", *HALF[3:], "--overwrite")


def test_digest_and_ledger_describe_the_safetensors_file(store):
    torch.save({"state_dict": {"fc.weight": torch.ones(2), "fc.steps": torch.tensor(3)}, "epoch": 3}, "in.pt")
    result = ok(*HALF[:-1], "out.safetensors")
    assert result["digest"] == ok("import", "out.safetensors", "--name", "net")["digest"]
    assert [(row["action"], row["origin"], row["path"]) for row in result["ledger"]] == [
        ("changed", "state_dict/fc.weight", "fc.weight"),
        ("renamed", "state_dict/fc.steps", "fc.steps"),
        ("dropped", "", "epoch"),
    ]


@pytest.mark.parametrize(
    "command", [(*HALF[:-1], "out"), ("pull", "in.pt", "--output", "out")], ids=["transform", "pull"]
)
def test_a_safetensors_file_that_does_not_read_back_is_not_delivered(command, monkeypatch):
    torch.save({"a": torch.ones(2), "b": torch.ones(2)}, "in.pt")
    write = as_safetensors.write_safetensors
    monkeypatch.setattr(as_safetensors, "write_safetensors", lambda tensors, sink, _: write({"a": tensors["a"]}, sink))
    assert "tensor b is missing" in fails(3, *command, "--as", "safetensors")
    assert [path.name for path in Path().rglob("*") if path.is_file()] == ["in.pt"]
