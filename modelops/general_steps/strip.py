"""The step that removes what only training needs."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from modelops.base.errors import NothingToDoError
from modelops.base.text import some
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.findings import Headline, warning
from modelops.checkpoint.places import (
    Place,
    children,
    entry_at,
    is_within,
    name_of,
    opened,
    pattern_for,
    patterns_for,
    tensors_in,
)
from modelops.checkpoint.state_dicts import without_keys
from modelops.checkpoint.training import is_training_file
from modelops.checkpoint.weights import is_array
from modelops.engine.ledger import Contents
from modelops.engine.step import Effects, sidecar_patterns, step

_LIGHTNING_LISTS = ("optimizer_states", "lr_schedulers")
"""Lightning resumes with a fresh optimizer if these are empty, but fails if they are missing."""


def _effects(checkpoint: Checkpoint) -> Effects:
    anatomy, (top, tree) = checkpoint.anatomy, opened(checkpoint.tree)
    entries = [place for _, place, _ in children(tree, top)]
    others = patterns_for(
        *(entry for entry in entries if not any(is_within(place, entry) for place in anatomy.networks))
    )
    optimizers = [entry_at(optimizer.entry) for optimizer in anatomy.optimizers]
    # A container that loses its last tensor becomes one value, and a list holds None for what it lost.
    around = tuple(pattern_for(place[:length]) for place in optimizers for length in range(len(place) + 1))
    # A family may count a whole network, such as a discriminator, as training state.
    drops = ("*",) if checkpoint.layout.strip else (*others, *patterns_for(*optimizers, *anatomy.flat_optimizers))
    files = sidecar_patterns(filter(is_training_file, checkpoint.carried))
    return Effects(drops=(*drops, *files), changes=(*others, *around), adds=(*others, *around))


@step("strip-training-state", revision=3, effects=lambda checkpoint, _: _effects(checkpoint))
def strip_training_state(checkpoint: Checkpoint) -> Checkpoint:
    """Remove optimizers, schedules and loss scales, leaving what the family's loaders need.

    EMA weights, settings and counters such as the epoch stay. An average inside an optimizer goes, with a warning.
    In a Trainer's checkpoint folder, the optimizer, scheduler and random-state files go.
    """
    result = (checkpoint.layout.strip or _by_convention)(checkpoint)
    for place, keys in result.anatomy.flat_optimizers.items():
        result = result.with_change(place, partial(without_keys, keys=set(keys)))
    for entry in dict.fromkeys(optimizer.entry for optimizer in result.anatomy.optimizers):
        result = result.without_place(entry)
    result = replace(
        result, carried={path: file for path, file in result.carried.items() if not is_training_file(path)}
    )
    before, after = Contents.of(checkpoint), Contents.of(result)
    if (before.tensors.keys(), before.values, before.carried) == (after.tensors.keys(), after.values, after.carried):
        raise NothingToDoError("it matched nothing: the checkpoint has no training state.")
    return result.with_findings(Headline("Stripped training state"), *map(warning, _lost_averages(checkpoint, result)))


def _by_convention(checkpoint: Checkpoint) -> Checkpoint:
    result = checkpoint
    for place, value in checkpoint.anatomy.training_state.items():
        key = entry_at(place)[-1]
        if key in _LIGHTNING_LISTS:
            result = result.with_change(entry_at(place), lambda _: [])
        else:
            for gone in _idle_callbacks(checkpoint, place, value) if key == "callbacks" else [place]:
                result = result.without_place(gone)
    return result


def _idle_callbacks(checkpoint: Checkpoint, place: Place, callbacks: Any) -> list[Place]:
    """The callbacks that hold no averaged weights or, if none holds any, the whole entry."""
    averages = [average for average in checkpoint.anatomy.loose_averages if is_within(average, place)]
    if not averages:
        return [place]
    return [
        callback
        for _, callback, _ in children(callbacks, place)
        if not any(is_within(average, callback) or average == place for average in averages)
    ]


def _lost_averages(checkpoint: Checkpoint, result: Checkpoint) -> Iterator[str]:
    """Warn about averaged weights that were removed, unless use-ema has made them the model's weights."""
    kept = {tensor.data for tensor in result.tensors().values()}
    lost = {
        place: node
        for place, node in checkpoint.anatomy.loose_averages.items()
        if any(is_array(tensor) and tensor.data not in kept for tensor in tensors_in(node, place).values())
    }
    if lost:
        yield f"What may be EMA weights went with the training state: {some(map(name_of, lost))}."
