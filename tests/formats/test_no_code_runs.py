"""Reading never runs code from the file. The sentinel is harmless: unpickled, it makes a folder."""

import argparse
import os
import pickle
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
