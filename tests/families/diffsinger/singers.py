"""A small singer, and running spk-embed on it from file to file."""

import torch

from tests.support.command_line import fails, ok

TABLE = "model.fs2.spk_embed.weight"
_COMMAND = ("transform", "--model", "in.ckpt", "--output", "out.ckpt", "--overwrite")


def edit(tree, *flags, before=()):
    """The result's tree, and the command's reply. `before` is for the flags of earlier steps."""
    torch.save(tree, "in.ckpt")
    reply = ok(*_COMMAND, *before, "--apply", "spk-embed", *flags)
    return torch.load("out.ckpt", weights_only=False), reply


def refusal(code, tree, *flags):
    torch.save(tree, "in.ckpt")
    return fails(code, *_COMMAND, "--apply", "spk-embed", *flags)


def release(table=None, **entries):
    table = torch.randn(5, 32, generator=torch.Generator().manual_seed(1)) if table is None else table
    return {"state_dict": {TABLE: table, "model.out.weight": torch.ones(3, 3)}, "category": "acoustic", **entries}


def table_of(tree):
    return tree["state_dict"][TABLE]
