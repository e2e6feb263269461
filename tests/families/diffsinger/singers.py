"""A small singer, and running spk-embed on it from file to file."""

import json
from pathlib import Path

import torch
import yaml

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


def experiment(tree, names, configs, folder="singer"):
    """A folder with the checkpoint, its map, and each config under its file name."""
    Path(folder).mkdir(exist_ok=True)
    torch.save(tree, f"{folder}/model.ckpt")
    Path(folder, "spk_map.json").write_text(json.dumps(names))
    for name, config in configs.items():
        Path(folder, name).write_text(yaml.safe_dump(config))


def drop_in_folder(*flags, given=()):
    """Edit `singer/`, and put the result's files in place of its own. Returns the new table and the reply."""
    reply = ok(*in_folder(*flags), *(word for name in given for word in ("--with", f"singer/{name}")))
    for file in Path("out.ckpt.sidecars").glob("*"):
        file.replace(Path("singer", file.name))
    return table_of(torch.load(Path("out.ckpt").replace("singer/model.ckpt"))), reply


def in_folder(*flags):
    return ("transform", "--model", "singer", "--output", "out.ckpt", "--overwrite", "--apply", "spk-embed", *flags)


def saved_config(name="config.yaml"):
    return yaml.safe_load(Path("singer", name).read_text())
