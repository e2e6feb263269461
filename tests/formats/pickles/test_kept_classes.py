"""Values of the user's own classes are carried through by name, and Modules that are settings are such values."""

import argparse
import collections
import dataclasses
import enum
import os
import pickle
import re
import shlex
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

from tests.formats.pickles.test_no_code_runs import CALL, Sentinel, with_prefix
from tests.formats.test_round_trip import digest
from tests.support.checkpoints import assert_same, load, read, rewritten, saved
from tests.support.command_line import fails, ok

WEIGHTS = {"fc.weight": torch.ones(2, 2), "fc.bias": torch.ones(2)}
HALF = ("--apply", "cast", "--dtype", "float16")
COMMAND = ("transform", "--model", "in.pt", "--output", "out.pt", "--overwrite", *HALF)


class Stage(enum.Enum):
    WARM_UP = 1
    DECAY = 2


@dataclasses.dataclass(frozen=True)
class Config:
    stage: object
    rate: float = 0.1

    class Nested(enum.Enum):
        ONE = 1


Point = collections.namedtuple("Point", "x y")


class Table(dict):
    pass


class Keywords:
    def __new__(cls, *, size):
        made = super().__new__(cls)
        made.size = size
        return made

    def __getnewargs_ex__(self):
        return (), {"size": self.size}

    def __getstate__(self):
        return None

    def __eq__(self, other):
        return self.size == other.size


class Marked(torch.Tensor):
    pass


class Parent:
    def __init__(self):
        self.child = Config(self)


def offered(message):
    """The flags of the advice to keep classes, as a shell would split them."""
    return shlex.split(re.search(r"add (--keep-class .*?) to carry", message)[1])


def follow_the_hint():
    ok(*COMMAND, *offered(fails(2, *COMMAND)))
    found = torch.load("out.pt", weights_only=False)
    assert found["state_dict"]["fc.bias"].dtype == torch.float16
    return found


VALUES = {
    "enum": Stage.DECAY,
    "dataclass": Config(Stage.WARM_UP),
    "nested class": Config.Nested.ONE,
    "class": Config,
    "function": os.path.join,
    "named tuple": Point(1, Stage.DECAY),
    "dict subclass": Table(a=1),
    "keys": {Stage.WARM_UP: torch.tensor(1), Stage.DECAY: torch.tensor(2), Config(1): 3, Config(2): 4},
    "set": argparse.Namespace(all=set(Stage), now=Stage.DECAY),
    "tensor within": Config(torch.tensor(3)),
    "tensor subclass": torch.arange(3.0).as_subclass(Marked),
    "array subclass": np.arange(3.0).view(np.recarray),
    "keywords": Keywords(size=3),
}


@pytest.mark.parametrize(
    ("kind", "protocol"),
    [(kind, protocol) for kind in VALUES for protocol in (1, 2, 5) if (kind, protocol) != ("keywords", 1)],
)
def test_following_the_hint_brings_the_value_back(kind, protocol):
    torch.save({"state_dict": WEIGHTS, "extra": VALUES[kind]}, "in.pt", pickle_protocol=protocol)
    assert_same(follow_the_hint()["extra"], VALUES[kind])


def test_array_of_objects_and_an_object_that_refers_to_itself_come_back():
    torch.save({"state_dict": WEIGHTS, "array": np.array([Stage.DECAY, "a"], object), "parent": Parent()}, "in.pt")
    found = follow_the_hint()
    assert found["array"].tolist() == [Stage.DECAY, "a"]
    assert found["parent"].child.stage is found["parent"]


def test_known_dict_subclass_keeps_its_entries_under_protocol_1(monkeypatch):
    module = types.ModuleType("easydict")
    module.EasyDict = type("EasyDict", (dict,), {"__module__": "easydict"})
    monkeypatch.setitem(sys.modules, "easydict", module)
    tree = {"config": module.EasyDict(depth=3)}
    assert_same(load(rewritten(saved(tree, protocol=1)), weights_only=False), tree)


def test_module_with_a_name_from_python_2_is_not_taken_for_that_one(monkeypatch):
    module = types.ModuleType("commands")
    module.Train = type("Train", (), {"__module__": "commands"})
    monkeypatch.setitem(sys.modules, "commands", module)
    assert load(rewritten(saved([module.Train], protocol=4), "commands.*"), weights_only=False) == [module.Train]
    assert read(b"\x80\x02]ccommands\ngetoutput\na.", True, "commands.*").reading.left_out[0].name.startswith("subp")


def test_digest_tells_kept_values_apart():
    def digest_of(value):
        torch.save({"state_dict": WEIGHTS, "extra": value}, "in.pt", pickle_protocol=4)
        return ok(*COMMAND, "--keep-class", "tests.*")["digest"]

    values = [*Stage, Keywords(size=1), Keywords(size=2), *({Stage.WARM_UP: n, Stage.DECAY: 0} for n in (1, 2))]
    assert len(set(map(digest_of, values))) == len(values)


def test_kept_call_is_carried_and_never_made():
    torch.save({"state_dict": WEIGHTS, "extra": Sentinel()}, "in.pt")
    reply = ok(*COMMAND, "--keep-class", "posix.mkdir")
    assert "posix.mkdir" in " ".join(reply["warnings"]) and not Path("sentinel").exists()


def test_hint_offers_only_what_is_missing_and_would_work():
    torch.save({"state_dict": WEIGHTS, "extra": Config(Stage.DECAY)}, "in.pt")
    assert offered(fails(2, *COMMAND, "--keep-class", "*.Config")) == ["--keep-class", f"{__name__}.Stage"]

    torch.save(Config(WEIGHTS), "in.pt")
    for flags in ([], ["--drop-unknown"]):
        assert "--drop-unknown" not in (said := fails(2, *COMMAND, *flags)) and "--keep-class" in said

    Path("in.pt").write_bytes(with_prefix("zip", CALL + b"0"))
    for flags in ([], ["--keep-class", "*"]):
        assert "--keep-class" not in (said := fails(2, *COMMAND, *flags)) and "--drop-unknown" in said


def test_pattern_that_matches_nothing_is_named():
    torch.save(WEIGHTS, "in.pt")
    assert "'fairseq.*'" in " ".join(ok(*COMMAND, "--keep-class", "fairseq.*")["warnings"])


def test_whatever_is_dropped_is_in_the_ledger():
    state, weight, module = collections.OrderedDict(a=1), torch.ones(1), nn.Linear(1, 1)
    state.stage = weight.stage = module.stage = Stage.DECAY
    tree = {
        "state_dict": WEIGHTS,
        "top": Config(Stage.DECAY),
        "list": [1, Stage.DECAY],
        "args": argparse.Namespace(stage=Stage.DECAY),
        "with_tensor": argparse.Namespace(stage=Stage.DECAY, weight=torch.ones(1)),
        "state": state,
        "weight": weight,
        "module": module,
    }
    expected = ["top", "list/1", "args/stage", "with_tensor/state/stage", "state/stage", "weight/stage", "module/stage"]
    torch.save(tree, "in.pt")
    for flags in ([], ["--dry-run"]):
        ledger = ok(*COMMAND, "--drop-unknown", *flags)["ledger"]
        assert sorted(row["path"] for row in ledger if row["action"] == "dropped") == sorted(expected)

    Path("in.pt").write_bytes(with_prefix("zip", CALL + b"0"))
    assert "<os.mkdir>" in [row["path"] for row in ok(*COMMAND, "--drop-unknown")["ledger"]]


SETTINGS = {
    "hyper_parameters/net": lambda module: {"hyper_parameters": {"net": module}},
    "hyper_parameters/nets/0": lambda module: {"hyper_parameters": argparse.Namespace(nets=[module])},
    "criterion": lambda module: {"criterion": module},
    "trainer/loss": lambda module: {"trainer": {"loss": module}},
    "kept/stage": lambda module: {"kept": Config(module)},
}


@pytest.mark.parametrize("path", SETTINGS)
@pytest.mark.parametrize("protocol", [1, 2])
def test_module_that_is_a_setting_is_refused_and_runs_again_once_kept(path, protocol):
    module = nn.Sequential(nn.Linear(2, 2), nn.LeakyReLU(0.3))
    torch.save({"state_dict": WEIGHTS, **SETTINGS[path](module)}, "in.pt", pickle_protocol=protocol)
    said = fails(2, *COMMAND)
    assert f"'{path.removesuffix('/stage')}'" in said
    assert all(name in " ".join(offered(said)) for name in ("Sequential", "Linear", "LeakyReLU"))
    found = follow_the_hint()
    for key in path.split("/"):
        found = found[int(key)] if key.isdigit() else found[key] if isinstance(found, dict) else getattr(found, key)
    assert torch.equal(found(-torch.ones(2)), module(-torch.ones(2)))


def test_module_without_tensors_is_a_setting_anywhere_and_goes_whole_or_not_at_all():
    torch.save({"state_dict": WEIGHTS, "act": nn.Sequential(nn.Tanh())}, "in.pt")
    assert offered(fails(2, *COMMAND, "--keep-class", "*.Sequential"))[1:] == ["torch.nn.modules.activation.Tanh"]
    ledger = ok(*COMMAND, "--keep-class", "*.Sequential", "--drop-unknown")["ledger"]
    assert [row["path"] for row in ledger if row["action"] == "dropped"] == ["act"]
    assert list(torch.load("out.pt")) == ["state_dict"]


@pytest.mark.parametrize("key", ["model", "criterion"])
def test_every_other_module_is_its_state_dict_even_if_its_class_is_kept(key):
    module = nn.Sequential(nn.Linear(2, 2), nn.ReLU())
    raw = saved({key: module, "epoch": 3})
    assert digest(raw) == digest(saved({key: module.state_dict(), "epoch": 3}))
    assert list(load(rewritten(raw, "torch.nn.*"))[key]) == ["0.weight", "0.bias"]


def test_one_module_can_be_both_the_weights_and_a_setting():
    module = nn.Linear(2, 2)
    found = load(rewritten(pickle.dumps({"model": module, "hyper_parameters": [module]}), "torch.*"), False)
    assert list(found["model"]) == ["weight", "bias"] and found["hyper_parameters"][0].in_features == 2
