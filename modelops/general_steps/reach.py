"""Finding the weights that a generic step acts on, and warning about what it leaves alone."""

from collections.abc import Callable

from modelops.base.errors import InputError
from modelops.base.text import some
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.findings import Note
from modelops.checkpoint.places import Place, entry_at, name_of
from modelops.checkpoint.tree import path_of
from modelops.checkpoint.weights import (
    State,
    find_weights,
    is_array,
    optimizers_in,
    outside_training_state,
    stray_state_dicts,
    tensor_dicts,
)


def require_weights(checkpoint: Checkpoint) -> dict[Place, State]:
    if weights := find_weights(checkpoint):
        return weights
    if not checkpoint.layout.weights:
        raise InputError(f"a {checkpoint.layout.name} checkpoint has no state dict.", "convert it first, with --to.")
    strays = some(map(name_of, stray_state_dicts(checkpoint)))
    why = f" that steps act on, only {strays}" if strays else ": no entry maps names to tensors"
    raise InputError(f"the checkpoint has no state dict{why}.", "see what it holds with `modelops inspect`.")


def skipped_warnings(checkpoint: Checkpoint, step: str, matches: Callable[[str], bool] | None = None) -> list[Note]:
    """Warn about each state dict that a step skips, and any other dict of tensors with a key that `matches` accepts."""
    skipped = dict(stray_state_dicts(checkpoint))
    if matches is not None:
        weights, free = find_weights(checkpoint), dict(outside_training_state(checkpoint.tree))
        for place, state in tensor_dicts(checkpoint.tree).items():
            keys = (key for key, value in state.items() if is_array(value) and path_of(*place, key) in free)
            if place not in weights and any(map(matches, keys)):
                skipped[place] = state
    return [
        Note(f"{step} skipped {name_of(place)}, which is not among the model's weights.", True, path_of(*place) or None)
        for place in skipped
    ]


def optimizer_note(place: Place, text: str, *, warning: bool = True) -> Note:
    """Return a note about one optimizer. It is dropped if a later step of the job removes that optimizer."""
    hint = " To remove it, add --apply strip-training-state." * warning
    return Note(f"The optimizer state in '{name_of(place)}' {text}{hint}", warning, about=path_of(*entry_at(place)))


def optimizer_warnings(checkpoint: Checkpoint, text: str) -> list[Note]:
    return [optimizer_note(place, text) for place, _ in optimizers_in(checkpoint.tree)]
