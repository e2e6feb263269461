"""A distributed checkpoint through the commands, judged by torch's own converter."""

import shutil
from pathlib import Path

import pytest
import torch

from tests.formats.containers.models import BF16, contents
from tests.support.command_line import fails, ok
from tests.support.distributed import joined_by_torch, write_sample

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("distributed")
    write_sample(root / "step", pieces=root / "pieces")
    return root


def assert_same(found, expected):
    if isinstance(expected, torch.Tensor):
        assert (found.dtype, found.shape) == (expected.dtype, expected.shape)
        assert found.tolist() == expected.tolist()
    elif isinstance(expected, dict):
        assert found.keys() == expected.keys()
        for key, item in expected.items():
            assert_same(found[key], item)
    elif isinstance(expected, list | tuple):
        for pair in zip(found, expected, strict=True):
            assert_same(*pair)
    else:
        assert found == expected


def test_without_steps_it_gives_one_torch_file(saved, store):
    ok("transform", "--model", saved / "step", "--output", "joined.pt")
    assert ok("transform", "--model", saved / "step", "--name", "net")["status"] == "created"
    for path in ("joined.pt", ok("pull", "net@v1", "--output", "out")["checkpoint"]):
        assert_same(torch.load(path, weights_only=False), joined_by_torch(saved / "step"))


def test_an_import_comes_back_byte_for_byte_and_takes_steps(saved, store):
    ok("import", saved / "step", "--name", "net")
    ok("pull", "net@v1", "--output", "back")
    assert contents("back") == contents(saved / "step")
    assert ok("inspect", "net@v1")["kind"] == "distributed"
    ok("transform", "--model", "net@v1", "--apply", "strip-training-state", *BF16)
    assert ok("verify", "net@v1")["ok"] and ok("verify", "net@v2", "--replay")["ok"]
    result = torch.load(ok("pull", "net@v2", "--output", "out")["checkpoint"], weights_only=False)
    assert "optimizer" not in result
    assert_same(result["model"]["rows.weight"], joined_by_torch(saved / "step")["model"]["rows.weight"].bfloat16())


def test_a_missing_data_file_and_hugging_face_pieces_are_refused_by_name(saved, store):
    shutil.copytree(saved / "step", "step")
    Path("step/__1_0.distcp").unlink()
    assert "__1_0.distcp" in fails(2, "transform", "--model", "step", "--name", "net")
    assert "pieces of tensors" in fails(2, "transform", "--model", saved / "pieces", *BF16, "--name", "net")
    assert not store.client.search_model_versions()
