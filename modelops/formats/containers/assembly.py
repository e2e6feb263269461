"""Combining checkpoints that were read separately, such as shards, into one."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.reading import NUMPY_1_CORE, Reading
from modelops.checkpoint.tree import path_of


def assembled(tree: Any, parts: Collection[Checkpoint]) -> Checkpoint:
    """Make a checkpoint of `tree` that has the merged findings and reading reports of all its `parts`."""
    readings = [part.reading for part in parts]
    reading = Reading(
        tuple(sorted({name for each in readings for name in each.kept_classes})),
        tuple(item for each in readings for item in each.left_out),
        {key: text for each in readings for key, text in each.metadata.items()},
        next((each.numpy_core for each in readings if each.numpy_core != NUMPY_1_CORE), NUMPY_1_CORE),
    )
    findings = tuple(dict.fromkeys(finding for part in parts for finding in part.findings))
    return Checkpoint(tree, findings=findings, has_unknown=any(part.has_unknown for part in parts), reading=reading)


def side_by_side(parts: Mapping[str, Checkpoint]) -> Checkpoint:
    """Make one checkpoint that has each part as a top-level entry, under the part's name."""
    whole = assembled({name: part.tree for name, part in parts.items()}, parts.values())
    left_out = tuple(
        replace(item, path=item.path and f"{path_of(name)}/{item.path}")
        for name, part in parts.items()
        for item in part.reading.left_out
    )
    return replace(whole, reading=replace(whole.reading, left_out=left_out))
