"""A pickle of PyTorch modules as a tree: the layout `stylegan:pickle`.

    G, D, G_ema, E, augment_pipe    each module's state dict, for those that are there
    modules                         for each: a list of (path, class name, attributes), from the root down
    training_set_kwargs, ...        the file's other entries, in built-in types

An imported version's digest is that of this tree, so a change to it gives the same file another digest.
"""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from modelops.base.errors import InputError
from modelops.base.text import some
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.tree import holds_tensor, replace_along
from modelops.families.stylegan.plain import literal, plain
from modelops.formats.pickles.modules import Module

NETWORKS = ("G_ema", "G", "D", "E")
RECORDS = "modules"
_RESERVED = (RECORDS, "init_kwargs", "init_args", "kinds", "format")


def lost_tensors(top: Mapping[Any, Any]) -> tuple[str, ...]:
    networks = {name: _public(top[name]) for name in NETWORKS if isinstance(top.get(name), Module)}
    return tuple(f"{name}.{key}" for name, own in networks.items() for key in own if holds_tensor(own[key]))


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
    tree, records, left_out = {}, {}, []
    for raw_name, entry in top.items():
        name = plain(raw_name, described)
        if isinstance(entry, Module):
            records[name] = list(_records(entry, "", described))
            left_out += [f"{name}.{key}" for key, value in _public(entry).items() if not _is_setting(value)]
        as_weights = replace_along(entry, lambda _, item: item.state_dict() if isinstance(item, Module) else item)
        tree[name] = (literal if name == "training_set_kwargs" else plain)(as_weights, described)
    checkpoint = Checkpoint({**tree, RECORDS: records})
    if left_out:
        checkpoint = checkpoint.with_warning(
            f"These attributes are neither weights nor plain values, so they are left out: {some(left_out, 20)}."
        )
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
        name: plain(value, set()) for name, value in _public(module).items() if _is_setting(value, is_root=not path)
    }
    attributes["_buffers"] = [str(name) for name in state["_buffers"]]
    if not path:
        attributes |= {
            name: literal(state[name], described) for name in ("_init_args", "_init_kwargs") if name in state
        }
    yield path, module.class_name, attributes
    for name, child in module.children.items():
        yield from _records(child, f"{path}.{name}" if path else str(name), described)


def _public(module: Module) -> dict[str, Any]:
    return {
        name: value
        for name, value in module.attributes.items()
        if isinstance(name, str) and not name.startswith("_") and name != "training"
    }


def _is_setting(value: Any, is_root: bool = True) -> bool:
    """Whether `value` is made of plain values only.

    In modules below the root, dict keys must also be strings. Only the root's attributes are set again later.
    """
    if isinstance(value, dict):
        has_plain_keys = all(_is_setting(key) if is_root else isinstance(key, str) for key in value)
        return has_plain_keys and all(_is_setting(item, is_root) for item in value.values())
    if isinstance(value, list | tuple):
        return all(_is_setting(item, is_root) for item in value)
    return isinstance(value, str | int | float | np.generic | None)
