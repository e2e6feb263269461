"""Reading never runs code from the file. The sentinel is harmless: unpickled, it makes a folder."""

import argparse
import io
import os
import pickle
import zipfile
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.support.checkpoints import saved
from tests.support.command_line import fails, ok


class Sentinel:
    def __reduce__(self):
        return os.mkdir, ("sentinel",)


class InsideAStorage:
    def __reduce__(self):
        return torch.storage._load_from_bytes, (saved(Sentinel(), legacy=True),)


def with_attribute(holder):
    holder.extra = Sentinel()
    return holder


PLACES = {
    "value": Sentinel,
    "nested": lambda: {"deep": [(Sentinel(),)]},
    "key": lambda: {Sentinel(): 1},
    "set": lambda: {Sentinel()},
    "namespace": lambda: argparse.Namespace(x=Sentinel()),
    "dict attribute": lambda: with_attribute(OrderedDict(a=1)),
    "tensor attribute": lambda: with_attribute(torch.ones(1)),
    "module attribute": lambda: with_attribute(torch.nn.Linear(1, 1)),
    "object array": lambda: np.array([Sentinel()], dtype=object),
    "embedded storage": InsideAStorage,
}
CONTAINERS = {"zip": saved, "legacy": lambda tree: saved(tree, legacy=True), "pickle": pickle.dumps}


def test_the_sentinel_fires_under_an_ordinary_unpickler():
    pickle.loads(pickle.dumps(Sentinel()))
    assert Path("sentinel").is_dir()


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("place", PLACES)
def test_unknown_global_is_refused_by_name_or_left_out_and_never_run(place, container):
    Path("in.pt").write_bytes(CONTAINERS[container]({"weight": torch.ones(2), "extra": PLACES[place]()}))
    command = ["transform", "--model", "in.pt", "--output", "out.pt"]

    message = fails(2, *command)
    assert "--drop-unknown" in message and ("mkdir" in message or "of objects" in message)
    result = ok(*command, "--drop-unknown")

    assert any("Left out" in text for text in result["warnings"])
    assert b"mkdir" not in Path("out.pt").read_bytes()
    assert torch.load("out.pt", weights_only=False)["weight"].tolist() == [1, 1]
    assert not Path("sentinel").exists()


def test_dropped_value_is_in_the_ledger():
    Path("in.pt").write_bytes(saved({"weight": torch.ones(2), "extra": Sentinel()}))
    result = ok("transform", "--model", "in.pt", "--output", "out.pt", "--drop-unknown")
    assert [(row["action"], row["path"]) for row in result["ledger"]] == [("dropped", "extra"), ("kept", "weight")]
    assert list(torch.load("out.pt", weights_only=True)) == ["weight"]


CALL = b"cos\nmkdir\n(X\x08\x00\x00\x00sentineltR"
UNREACHED = {
    "popped call": CALL + b"0",
    "popped name": b"cos\nmkdir\n0",
    "below the result": CALL,
    "within a popped storage": pickle.dumps(InsideAStorage(), 2)[2:-1] + b"0",
    "argument of an allowed class": b"ccollections\nCounter\n(" + CALL + b"t00",
}


def with_prefix(container, opcodes):
    """A file whose first pickle runs `opcodes` before anything else."""
    raw = CONTAINERS[container]({"weight": torch.ones(2)})
    if container != "zip":
        return raw[:2] + opcodes + raw[2:]
    with zipfile.ZipFile(io.BytesIO(raw)) as old, zipfile.ZipFile(edited := io.BytesIO(), "w") as new:
        for name, content in ((name, old.read(name)) for name in old.namelist()):
            new.writestr(name, content[:2] + opcodes + content[2:] if name.endswith("data.pkl") else content)
    return edited.getvalue()


def assert_refused_or_left_out():
    command = ["transform", "--model", "in.pt", "--output", "out.pt"]
    assert "mkdir" in fails(2, *command)
    assert "mkdir" in " ".join(ok(*command, "--drop-unknown")["warnings"])
    assert b"mkdir" not in Path("out.pt").read_bytes() and not Path("sentinel").exists()


@pytest.mark.parametrize("container", ["zip", "pickle"])
@pytest.mark.parametrize("place", UNREACHED)
def test_global_that_the_tree_never_reaches_counts_too(place, container):
    Path("in.pt").write_bytes(with_prefix(container, UNREACHED[place]))
    assert_refused_or_left_out()


def test_global_in_the_header_of_a_legacy_file_counts_too():
    Path("in.pt").write_bytes(saved({"w": torch.ones(2)}, legacy=True).replace(b"M\xe9\x03.", CALL + b"0M\xe9\x03.", 1))
    assert_refused_or_left_out()


class HookedTensor:
    def __reduce__(self):
        rebuild, arguments = torch.ones(2).__reduce_ex__(2)
        return rebuild, (*arguments[:5], OrderedDict(hook=Sentinel()))


class PosingAsAModule:
    def __reduce__(self):
        return os.mkdir, ("sentinel",), {"_parameters": {}, "_buffers": {}, "_modules": {}}


@pytest.mark.parametrize("kind", [HookedTensor, PosingAsAModule])
def test_call_cannot_hide_in_an_unused_argument_or_behind_a_modules_state(kind):
    Path("in.pt").write_bytes(saved({"weight": torch.ones(2), "extra": kind()}))
    assert_refused_or_left_out()
