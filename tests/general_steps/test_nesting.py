"""State dicts are weights in whichever container they are, and a step names those that it skips."""

import sys
from argparse import Namespace
from collections import defaultdict
from types import ModuleType

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from tests.general_steps.trained import apply, offered, refusal, weights
from tests.support.checkpoints import assert_same
from tests.support.command_line import ok

OPTIMIZER = {"state": {0: {"exp_avg": torch.ones(2, 2)}}, "param_groups": [{"params": [0]}]}


class AttributeDict(dict):
    __module__ = "lightning_fabric.utilities.data"


class EasyDict(dict):
    """Like the real one, it holds each item as an attribute too, and so pickles both."""

    __module__ = "easydict"

    def __init__(self, items=()):
        super().__init__(items)
        vars(self).update(self)


@pytest.fixture(autouse=True)
def _importable(monkeypatch):
    for kind in (AttributeDict, EasyDict):
        for name in (kind.__module__.partition(".")[0], kind.__module__):
            monkeypatch.setitem(sys.modules, name, ModuleType(name))
        setattr(sys.modules[kind.__module__], kind.__name__, kind)


def default_dict(items):
    return defaultdict(dict, items)


SHAPES = {
    "list": lambda state: {"state_dict": [state], "epoch": 3},
    "tuple": lambda state: {"nets": (state, 3)},
    "top-level list": lambda state: [state, OPTIMIZER, 3],
    "beside its optimizer": lambda state: {"states": [state, OPTIMIZER]},
    "defaultdict": lambda state: {"state_dict": default_dict(state), "epoch": 3},
    "in a defaultdict": lambda state: {"nets": default_dict({"gen": state})},
    "AttributeDict": lambda state: AttributeDict(state_dict=AttributeDict(state), optimizer=OPTIMIZER),
    "bare AttributeDict": AttributeDict,
    "EasyDict": lambda state: EasyDict({"model": EasyDict(state), "epoch": 3}),
}


def own_warnings(reply):
    """Without the writer's, that these classes need `weights_only=False`."""
    return [text for text in reply["warnings"] if "weights_only" not in text]


def plain(node):
    """With the class of each dict, and an EasyDict's attributes, made part of what is compared."""
    if isinstance(node, dict):
        attributes = plain(vars(node)) if isinstance(node, EasyDict) else None
        return [type(node).__name__, {key: plain(value) for key, value in node.items()}, attributes]
    return type(node)(map(plain, node)) if isinstance(node, list | tuple) else node


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (("cast", "--dtype", "float16"), {key: tensor.half() for key, tensor in weights(1).items()}),
        (("rename-keys", "--rule", "^ -> net."), weights(1, "net.")),
        (("drop-keys", "--pattern", "bias"), {"0.weight": torch.ones(2, 2)}),
    ],
    ids=["cast", "rename-keys", "drop-keys"],
)
def test_a_step_reaches_the_weights_and_every_container_keeps_its_class(shape, flags, expected):
    result, reply = apply(shape(weights(1)), *flags)
    assert_same(plain(result), plain(shape(expected)))
    assert all("optimizer" in text for text in own_warnings(reply))


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_safetensors_holds_the_weights_under_their_own_keys(shape):
    torch.save(shape(weights(1)), "in.pt")
    ok("transform", "--model", "in.pt", "--output", "out.safetensors")
    nn.Sequential(nn.Linear(2, 2)).load_state_dict(load_file("out.safetensors"))


@pytest.mark.parametrize("kind", [default_dict, AttributeDict, EasyDict])
def test_entries_of_a_dict_like_checkpoint_are_replaced_stripped_and_dropped(kind):
    tree = kind({"model": kind(weights(1)), "ema": kind(weights(2)), "optimizer": kind(OPTIMIZER), "epoch": 1})
    steps = ("--keep-original", "--apply", "strip-training-state", "--apply", "drop-keys", "--entry", "ema")
    result, reply = apply(tree, "use-ema", *steps)
    assert_same(plain(result), plain(kind({"model": kind(weights(2)), "epoch": 1, "raw_state_dict": weights(1)})))
    assert not own_warnings(reply)


def test_a_list_keeps_its_numbering_and_its_weights_when_it_loses_an_item():
    tree = {"states": [weights(1), OPTIMIZER, weights(2)]}
    assert_same(apply(tree, "strip-training-state")[0], {"states": [weights(1), None, weights(2)]})
    assert_same(apply(tree, "drop-keys", "--entry", "states/2")[0], {"states": [weights(1), OPTIMIZER, None]})
    assert_same(apply([weights(1), OPTIMIZER], "strip-training-state")[0], [weights(1), None])


def test_histories_and_settings_are_not_weights():
    rest = {"log": [{"loss": torch.tensor(0.1)}], "hyper_parameters": AttributeDict(pos_weight=torch.ones(2))}
    result, _ = apply({"gen": weights(1), **rest}, "rename-keys", "--rule", "^ -> net.")
    assert_same(plain(result), plain({"gen": weights(1, "net."), **rest}))


def test_copies_in_callbacks_and_objects_follow_and_a_state_dict_that_is_no_copy_is_named():
    scores = {"best_k_models": {"epoch=0.ckpt": torch.tensor(0.5)}}
    callbacks = {"EMA": weights(2), "Best": scores, "Probe": {"0.scale": torch.ones(3)}}
    tree = {"model": weights(1), "callbacks": callbacks, "args": Namespace(init=weights(3))}
    result, reply = apply(tree, "rename-keys", "--rule", "^ -> net.")
    assert_same(result["callbacks"], {**callbacks, "EMA": weights(2, "net.")})
    assert_same(result["args"].init, weights(3, "net."))
    (warning,) = own_warnings(reply)
    assert "skipped callbacks/Probe," in warning


def test_a_dict_of_tensors_that_a_rule_would_have_changed_is_named():
    tree = {"model": weights(1), "prompt": {"tokens0": torch.ones(2)}, "stats": {"mean": torch.ones(2)}}
    (warning,) = apply(tree, "rename-keys", "--rule", "0 -> 1")[1]["warnings"]
    assert "skipped prompt" in warning


def test_the_entry_that_drop_keys_offers_can_be_dropped():
    tree = {"model": weights(1), "nets": [weights(2, "head.")]}
    (flags,) = offered(refusal(2, tree, "drop-keys", "--pattern", "head"), "--entry")
    assert_same(apply(tree, "drop-keys", *flags)[0], {"model": weights(1), "nets": [None]})
    assert "--entry" not in refusal(2, {"model": weights(1)}, "drop-keys", "--pattern", "0")


def test_a_bare_state_dict_stays_the_model_with_an_average_among_its_keys():
    tree = {**weights(1), "ema": weights(2)}
    assert_same(apply(tree, "use-ema")[0], {**weights(2), "ema": weights(2)})
    reply = ok("transform", "--model", "in.pt", "--output", "out.safetensors")
    assert load_file("out.safetensors")["0.bias"].tolist() == [1, 1] and "Left out: ema." in reply["warnings"][0]
