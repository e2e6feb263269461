"""The step that removes what only training needs."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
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
    updated,
    without_place,
)
from modelops.checkpoint.weights import averages_in, find_weights, is_array, is_training_state, optimizers_in
from modelops.engine.ledger import Contents
from modelops.engine.step import Effects, sidecar_patterns, step
from modelops.formats.containers.folders.configs import is_training_file

_LIGHTNING_LISTS = ("optimizer_states", "lr_schedulers")
"""Lightning resumes with a fresh optimizer if these are empty, but fails if they are missing."""


def _effects(checkpoint: Checkpoint) -> Effects:
    weights, (top, tree) = find_weights(checkpoint), opened(checkpoint.tree)
    entries = [place for _, place, _ in children(tree, top)]
    others = patterns_for(*(entry for entry in entries if not any(is_within(place, entry) for place in weights)))
    optimizers = [entry_at(place) for place, _ in optimizers_in(checkpoint.tree)]
    # A container that loses its last tensor becomes one value, and a list holds None for what it lost.
    around = tuple(pattern_for(place[:length]) for place in optimizers for length in range(len(place) + 1))
    # A family may count a whole network, such as a discriminator, as training state.
    drops = ("*",) if checkpoint.layout.strip else (*others, *patterns_for(*optimizers))
    files = sidecar_patterns(filter(is_training_file, checkpoint.carried))
    return Effects(drops=(*drops, *files), changes=(*others, *around), adds=(*others, *around))


@step("strip-training-state", revision=2, effects=lambda checkpoint, _: _effects(checkpoint))
def strip_training_state(checkpoint: Checkpoint) -> Checkpoint:
    """Remove optimizers, schedules and loss scales, leaving what the family's loaders need.

    EMA weights, settings and counters such as the epoch stay. An average inside an optimizer goes, with a warning.
    In a Trainer's checkpoint folder, the optimizer, scheduler and random-state files go.
    """
    result = (checkpoint.layout.strip or _by_convention)(checkpoint)
    for place, _ in list(optimizers_in(result.tree)):
        result = without_place(result, place)
    result = replace(
        result, carried={path: file for path, file in result.carried.items() if not is_training_file(path)}
    )
    before, after = Contents.of(checkpoint), Contents.of(result)
    if (before.tensors.keys(), before.values, before.carried) == (after.tensors.keys(), after.values, after.carried):
        raise NothingToDoError("it matched nothing: the checkpoint has no training state.")
    return result.with_findings(Headline("Stripped training state"), *map(warning, _lost_averages(checkpoint, result)))


def _by_convention(checkpoint: Checkpoint) -> Checkpoint:
    top, tree = opened(checkpoint.tree)
    if not isinstance(tree, Mapping):
        return checkpoint
    is_bare, result = top in find_weights(checkpoint), checkpoint
    for key, place, value in children(tree, top):
        if key in _LIGHTNING_LISTS and not is_bare:
            result = updated(result, entry_at(place), lambda _: [])
        elif is_training_state(key, value) and (isinstance(value, Mapping) or not is_bare):
            for gone in _idle_callbacks(checkpoint, place, value) if key == "callbacks" else [place]:
                result = without_place(result, gone)
    return result


def _idle_callbacks(checkpoint: Checkpoint, place: Place, callbacks: Any) -> list[Place]:
    """The callbacks that hold no averaged weights or, if none holds any, the whole entry."""
    averages = [average for average in averages_in(checkpoint) if is_within(average, place)]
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
        for place, node in averages_in(checkpoint).items()
        if any(is_array(tensor) and tensor.data not in kept for tensor in tensors_in(node, place).values())
    }
    if lost:
        yield f"What may be EMA weights went with the training state: {some(map(name_of, lost))}."
