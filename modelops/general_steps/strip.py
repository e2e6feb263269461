"""The step that removes what only training needs."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from modelops.base.errors import NothingToDoError
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.findings import Check, Headline
from modelops.checkpoint.places import (
    Place,
    children,
    containers,
    entry_at,
    is_within,
    keys_of,
    name_of,
    opened,
    pattern_for,
    patterns_for,
    tensors_in,
    words_in,
)
from modelops.checkpoint.state_dicts import without_keys
from modelops.checkpoint.training import is_training_file, is_training_state
from modelops.checkpoint.weights import is_array, is_named_average
from modelops.engine.ledger import Contents
from modelops.engine.step import Effects, sidecar_patterns, step
from modelops.tensors.data import Data

_LIGHTNING_LISTS = ("optimizer_states", "lr_schedulers")
"""Lightning resumes with a fresh optimizer if these are empty, but fails if they are missing."""
_OPTIMIZER = ("state", "param_groups")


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


@step("strip-training-state", revision=4, effects=lambda checkpoint, _: _effects(checkpoint))
def strip_training_state(checkpoint: Checkpoint) -> Checkpoint:
    """Remove optimizers, schedules and loss scales, leaving what the family's loaders need.

    EMA weights, settings and counters such as the epoch stay, and so does an average in a callback or an optimizer's
    wrapper. In a Trainer's checkpoint folder, the optimizer, scheduler and random-state files go.
    """
    averages = _averages(checkpoint)
    result = checkpoint.layout.strip(checkpoint) if checkpoint.layout.strip else _by_convention(checkpoint, averages)
    for place, keys in result.anatomy.flat_optimizers.items():
        result = result.with_change(place, partial(without_keys, keys=set(keys)))
    for entry in dict.fromkeys(optimizer.entry for optimizer in result.anatomy.optimizers):
        result = _without(result, entry, averages)
    result = replace(
        result, carried={path: file for path, file in result.carried.items() if not is_training_file(path)}
    )
    before, after = Contents.of(checkpoint), Contents.of(result)
    if (before.tensors.keys(), before.values, before.carried) == (after.tensors.keys(), after.values, after.carried):
        raise NothingToDoError("it matched nothing: the checkpoint has no training state.")
    return result.with_findings(Headline("Stripped training state"), *_lost_averages(averages, result))


def _averages(checkpoint: Checkpoint) -> dict[Place, Any]:
    """The averages outside the networks, unless use-ema has made them the weights. Master weights are not averages."""
    weights = {tensor.data for tensor in checkpoint.anatomy.weights.values()}
    averages = {}
    for place, node in checkpoint.anatomy.loose_averages.items():
        is_in_callback = "callbacks" in place and "master" not in words_in(*place)
        if is_in_callback or (is_named_average(*place) and not _arrays(node) <= weights):
            averages[place] = node
    return averages


def _arrays(node: Any) -> set[Data]:
    return {tensor.data for tensor in tensors_in(node, ()).values() if is_array(tensor)}


def _by_convention(checkpoint: Checkpoint, averages: Collection[Place]) -> Checkpoint:
    result = checkpoint
    for place in checkpoint.anatomy.training_state:
        result = _without(result, place, averages)
    return result


def _without(checkpoint: Checkpoint, place: Place, averages: Collection[Place]) -> Checkpoint:
    """Remove an entry, apart from the averages in it and the settings beside them, such as the decay."""
    slots = [(*optimizer.place, "state") for optimizer in checkpoint.anatomy.optimizers]
    kept = [at for at in averages if is_within(at, place) and not any(is_within(at, state) for state in slots)]
    if not kept:
        is_list = entry_at(place)[-1] in _LIGHTNING_LISTS and len(keys_of(place)) == 1
        return checkpoint.with_change(entry_at(place), lambda _: []) if is_list else checkpoint.without_place(place)
    for at, node in containers(checkpoint.tree):
        if is_within(at, place) and any(is_within(average, at) for average in kept) and at not in kept:
            is_callbacks = keys_of(at)[-1] == "callbacks"
            for key, inner, value in children(node, at):
                is_setting = not (is_callbacks or _arrays(value) or is_training_state(key, value) or key in _OPTIMIZER)
                if not is_setting and not any(is_within(average, inner) for average in kept):
                    checkpoint = checkpoint.without_place(inner)
    return checkpoint


def _lost_averages(averages: Mapping[Place, Any], result: Checkpoint) -> Iterator[Check]:
    kept = _arrays(result.tree)
    if lost := [f"{name_of(place)} would be lost" for place, node in averages.items() if not _arrays(node) <= kept]:
        hint = "Keep the training state, or first take the average with use-ema or a step of your own."
        yield Check.of("no average goes with the training state", lost, id="ema", hint=hint)
