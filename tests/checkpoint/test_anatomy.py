"""What the anatomy says of checkpoints as trainers save them."""

import pytest
import torch
from torch import nn

from modelops.checkpoint.checkpoint import Checkpoint
from modelops.tensors.tensor import Tensor
from tests.general_steps.trained import network, training_checkpoint, weights


def lazy(tree):
    tensors = {}

    def convert(node):
        if isinstance(node, torch.Tensor):
            return tensors.setdefault(node.data_ptr(), Tensor.from_numpy(node.detach().numpy()))
        if isinstance(node, dict):
            return {key: convert(value) for key, value in node.items()}
        return list(map(convert, node)) if isinstance(node, list) else node

    return Checkpoint(convert(tree))


def stepped(parameters):
    optimizer = torch.optim.Adam(parameters)
    sum(item.sum() for group in optimizer.param_groups for item in group["params"]).backward()
    optimizer.step()
    return optimizer.state_dict()


def test_the_parts_of_a_training_checkpoint():
    checkpoint = lazy(training_checkpoint())
    anatomy = checkpoint.anatomy
    assert anatomy is checkpoint.anatomy
    assert list(anatomy.networks) == [("model",), ("model_ema",)] and list(anatomy.main) == [("model",)]
    assert [(copy.ema.name, copy.plain.name) for copy in anatomy.copies] == [("model_ema", "model")]
    assert list(anatomy.training_state) == [("opt",), ("scheduler",), ("scaler",), ("rng_state",)]
    assert anatomy.main["model",].ties(["head.weight"]) == [["embed.weight", "head.weight"]]
    assert list(checkpoint.state_dicts()) == ["model", "model_ema"]


@pytest.mark.parametrize(
    ("tree", "count"),
    [
        ({"model": weights(1), "ema": weights(2)}, 6),
        ({"gen": weights(1), "gen_ema": weights(2, "module."), "disc": weights(3)}, 12),
        ({"state_dict": weights(1, "model.") | weights(2, "model_ema.")}, 6),
        (weights(1) | weights(2, "optimizer.state.exp_avg."), 6),
        (weights(1) | {"ema.conv.weight": torch.ones(3)}, 9),
    ],
    ids=["an entry", "no main entry", "among the keys", "flat optimizer", "a module that is only called ema"],
)
def test_parameters_count_neither_an_ema_nor_an_optimizer(tree, count):
    assert lazy(tree).anatomy.parameters == count


def test_counters_are_not_weights_but_a_modules_extra_state_is():
    checkpoint = lazy(weights(1) | weights(1, "a.") | {"epoch": 3, "0._extra_state": {"n": 1}})
    assert checkpoint.state_dicts()[None].keys() - checkpoint.anatomy.main[()].state.keys() == {"epoch"}


@pytest.mark.parametrize("given", [nn.Module.parameters, nn.Module.named_parameters])
def test_slots_are_bound_past_buffers_and_second_names(given):
    model = network()
    anatomy = lazy({"model": model.state_dict(), "opt": [stepped(given(model))]}).anatomy
    (optimizer,) = anatomy.optimizers
    assert optimizer.declared_in(anatomy.main["model",]) == [[name for name, _ in model.named_parameters()]]
    assert (optimizer.place, optimizer.entry) == (("opt", 0), ("opt",))
