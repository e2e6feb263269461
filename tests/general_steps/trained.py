"""A small network of no known family, and running steps on it from file to file."""

import re
import shlex

import torch
from torch import nn

from tests.support.command_line import fails, ok

_COMMAND = ("transform", "--model", "in.pt", "--output", "out.pt", "--overwrite")


def network():
    torch.manual_seed(0)
    model = nn.ModuleDict({"embed": nn.Embedding(6, 4), "norm": nn.BatchNorm1d(4), "head": nn.Linear(4, 6)})
    model["head"].weight = model["embed"].weight
    return model


def training_checkpoint():
    model = network()
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 5)
    ema = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    sum(parameter.sum() for parameter in model.parameters()).backward()
    optimizer.step()
    return {
        "epoch": 3,
        "model": model.state_dict(),
        "model_ema": ema,
        "opt": optimizer.state_dict(),
        "scheduler": schedule.state_dict(),
        "scaler": torch.amp.GradScaler("cpu").state_dict(),
        "rng_state": torch.get_rng_state(),
    }


def weights(value, prefix=""):
    """The state dict of a `Sequential` with one `Linear(2, 2)`, filled with `value`."""
    return {f"{prefix}0.weight": torch.full((2, 2), float(value)), f"{prefix}0.bias": torch.full((2,), float(value))}


def offered(text, flag):
    """Each use of `flag` that a message offers, as a shell would split it."""
    return [shlex.split(found) for found in re.findall(rf"{flag} (?:'[^']*'|[\w/]+)", text)]


def apply(tree, step, *flags):
    """The result's tree, and the command's reply."""
    torch.save(tree, "in.pt")
    reply = ok(*_COMMAND, "--apply", step, *flags)
    return torch.load("out.pt", weights_only=False), reply


def refusal(code, tree, step, *flags):
    torch.save(tree, "in.pt")
    return fails(code, *_COMMAND, "--apply", step, *flags)
