"""The step that removes what only training needs."""

from collections.abc import Mapping
from glob import escape

from modelops.core.checkpoint import Checkpoint
from modelops.core.errors import CheckError
from modelops.core.ledger import Contents
from modelops.core.step import Effects, step
from modelops.core.tree import path_of
from modelops.families.generic.weights import (
    find_weights,
    is_training_state,
    optimizers_in,
    patterns_for,
    without_place,
)

_LIGHTNING_LISTS = ("optimizer_states", "lr_schedulers")
"""Lightning resumes with a fresh optimizer if these are empty, but fails if they are missing."""


def _effects(checkpoint: Checkpoint) -> Effects:
    weights = find_weights(checkpoint)
    entries = checkpoint.tree if isinstance(checkpoint.tree, Mapping) else ()
    holders = {place[:1] for place in weights}
    others = patterns_for(*((key,) for key in entries if (key,) not in holders))
    optimizers = [place for place, _ in optimizers_in(checkpoint.tree)]
    emptied = tuple(escape(path_of(*place[:-1])) for place in optimizers)
    # A family may count a whole network, such as a discriminator, as training state.
    drops = ("*",) if checkpoint.layout.strip else (*others, *patterns_for(*optimizers))
    return Effects(drops=drops, changes=others, adds=(*others, *emptied))


@step("strip-training-state", revision=1, effects=lambda checkpoint, _: _effects(checkpoint))
def strip_training_state(checkpoint: Checkpoint) -> Checkpoint:
    """Remove optimizers, schedules and loss scales, leaving what the family's loaders need.

    EMA weights, settings and counters such as the epoch stay.
    """
    result = (checkpoint.layout.strip or _by_convention)(checkpoint)
    for place, _ in list(optimizers_in(result.tree)):
        result = without_place(result, place)
    before, after = Contents.of(checkpoint), Contents.of(result)
    if (before.tensors.keys(), before.values) == (after.tensors.keys(), after.values):
        raise CheckError("it matched nothing: the checkpoint has no training state.")
    return result


def _by_convention(checkpoint: Checkpoint) -> Checkpoint:
    tree = checkpoint.tree
    if not isinstance(tree, Mapping):
        return checkpoint
    is_bare = () in find_weights(checkpoint)
    emptied = {key: list[object]() for key in _LIGHTNING_LISTS if key in tree and not is_bare}
    removed = [
        key
        for key, value in tree.items()
        if key not in emptied and is_training_state(key, value) and (isinstance(value, Mapping) or not is_bare)
    ]
    return checkpoint.with_entries(emptied).without_entries(*removed)
