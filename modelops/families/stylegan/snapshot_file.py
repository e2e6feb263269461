"""A pickle of PyTorch modules as a tree: the layout `stylegan:pickle`.

    G, D, G_ema, E, augment_pipe    each module's state dict, for those that are there
    modules                         for each: a list of (path, class name, attributes), from the root down
    training_set_kwargs, ...        the file's other entries, in built-in types

Imported versions are verified against this tree's digest, so it must not change.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from modelops.core.checkpoint import Checkpoint
from modelops.core.errors import InputError
from modelops.core.text import some
from modelops.core.tree import replace_values
from modelops.families.stylegan.plain import literal, plain
from modelops.formats.pickles.modules import Module

NETWORKS = ("G_ema", "G", "D", "E")
RECORDS = "modules"
_RESERVED = (RECORDS, "init_kwargs", "init_args", "kinds", "format")


def snapshot_checkpoint(top: Any, file: str) -> Checkpoint:
    hint = f"a snapshot is a dict with modules under some of {', '.join(NETWORKS)}."
    if isinstance(top, Module):
        raise InputError(f"{file} holds a single network ({top.class_name}), not a snapshot.", hint)
    if not isinstance(top, dict) or not any(isinstance(top.get(name), Module) for name in NETWORKS):
        found = f"the entries {some(top)}" if isinstance(top, dict) else "no dict"
        raise InputError(f"{file} was written by StyleGAN's code, but it has {found}.", hint)
    if taken := [name for name in _RESERVED if name in top]:
        raise InputError(f"{file} has entries whose names modelops needs for itself: {some(taken)}.", hint)

    described: set[str] = set()
    tree, records = {}, {}
    for raw_name, entry in top.items():
        name = plain(raw_name, described)
        if isinstance(entry, Module):
            records[name] = list(_records(entry, "", described))
        as_weights = replace_values(entry, lambda value: value.state_dict() if isinstance(value, Module) else value)
        tree[name] = (literal if name == "training_set_kwargs" else plain)(as_weights, described)
    checkpoint = Checkpoint({**tree, RECORDS: records})
    if described:
        return checkpoint.with_warning(f"These values are kept only as text: {some(sorted(described))}.")
    return checkpoint


def is_snapshot(checkpoint: Checkpoint) -> bool:
    records = checkpoint.get(RECORDS)
    return isinstance(records, Mapping) and any(
        isinstance(records.get(name), list) and isinstance(checkpoint.get(name), Mapping) for name in NETWORKS
    )


def _records(module: Module, path: str, described: set[str]) -> Iterator[tuple[str, str, dict[str, Any]]]:
    state = module.attributes
    attributes = {
        name: plain(value, set())
        for name, value in state.items()
        if isinstance(name, str) and not name.startswith("_") and name != "training" and _is_setting(value)
    }
    attributes["_buffers"] = [str(name) for name in state["_buffers"]]
    if not path:
        attributes |= {
            name: literal(state[name], described) for name in ("_init_args", "_init_kwargs") if name in state
        }
    yield path, module.class_name, attributes
    for name, child in module.children.items():
        yield from _records(child, f"{path}.{name}" if path else str(name), described)


def _is_setting(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_setting(item) for key, item in value.items())
    if isinstance(value, list | tuple):
        return all(map(_is_setting, value))
    return isinstance(value, str | int | float | np.generic | None)
