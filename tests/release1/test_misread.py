"""Files that release 1 read wrongly, or should have refused. It imported each as v1, and cast that to v2."""

from pathlib import Path

import numpy as np
import pytest
import torch

from tests.release1.conftest import restore
from tests.support.command_line import cli, fails, ok

HALF = ("--apply", "cast", "--dtype", "float16")


@pytest.fixture(autouse=True)
def misread(tmp_path, own_folder):
    restore("misread.tar.xz", "/tmp/models", tmp_path)


def pulled(ref):
    return Path(ok("pull", ref, "--output", ref.replace("@", "-"))["checkpoint"])


@pytest.mark.parametrize(
    ("name", "note"),
    [
        ("permuted", "another digest"),
        ("setting", "another digest"),
        ("joined", "no longer read"),
        *((name, None) for name in ("zero", "shard", "dropped", "sound")),
    ],
)
def test_both_versions_still_verify_pull_and_can_be_promoted(name, note):
    for number in (1, 2):
        warnings = [text for text in ok("verify", f"{name}@v{number}")["warnings"] if "file table" not in text]
        assert [note in text for text in warnings] == ([True] if note and number == 1 else [])
        assert ok("promote", f"{name}@v{number}", "--alias", f"live-{number}")["version"] == number
    assert (file := pulled(f"{name}@v1")).read_bytes() == Path("inputs", file.name).read_bytes()
    assert torch.load(pulled(f"{name}@v2"), weights_only=False)


@pytest.mark.parametrize("name", ["sound", "dropped"])
def test_result_of_a_right_reading_replays(name):
    assert ok("verify", f"{name}@v2", "--replay")["ok"]


def test_result_of_a_scrambled_array_is_made_anew_once_and_its_replay_says_why():
    first, again = (ok("transform", "--model", "permuted@v1", *HALF) for _ in range(2))
    assert [(reply["status"], reply["version"]) for reply in (first, again)] == [("created", 3), ("reused", 3)]
    found, expected = (torch.load(file, weights_only=False) for file in (pulled("permuted@v3"), "inputs/permuted.pt"))
    assert np.array_equal(found["stats"], expected["stats"])
    assert ok("verify", "permuted@v3", "--replay")["ok"]
    replay = cli("verify", "permuted@v2", "--replay", "--json")
    assert replay.code == 3 and "is read otherwise by this modelops" in replay.stdout


def test_result_with_an_emptied_module_is_not_reused():
    command = ("transform", "--model", "setting@v1", *HALF)
    assert "--keep-class" in fails(2, *command)
    assert ok(*command, "--drop-unknown")["version"] == 3
    assert ok(*command, "--keep-class", "torch.nn.*")["version"] == 4
    assert torch.load(pulled("setting@v4"), weights_only=False)["hyper_parameters"]["act"].negative_slope == 0.3


@pytest.mark.parametrize(("name", "word"), [("zero", "DeepSpeed"), ("joined", "end to end")])
def test_new_job_on_part_of_a_model_is_refused(name, word):
    assert word in fails(2, "transform", "--model", f"{name}@v1", *HALF)
    assert word in fails(2, "pull", f"{name}@v1", "--as", "safetensors", "--output", "out")
