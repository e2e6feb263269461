"""Finding the weights that a generic step acts on, and warning about what it leaves alone."""

from collections.abc import Callable

from modelops.base.errors import InputError
from modelops.base.text import some
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.findings import Note
from modelops.checkpoint.network import Network
from modelops.checkpoint.places import Place, entry_at, name_of
from modelops.checkpoint.tree import path_of
from modelops.checkpoint.weights import is_array, is_named_average


def require_networks(checkpoint: Checkpoint) -> dict[Place, Network]:
    if networks := checkpoint.anatomy.networks:
        return networks
    if not checkpoint.layout.weights:
        raise InputError(f"a {checkpoint.layout.name} checkpoint has no state dict.", "convert it first, with --to.")
    strays = some(map(name_of, checkpoint.anatomy.strays))
    why = f" that steps act on, only {strays}" if strays else ": no entry maps names to tensors"
    raise InputError(f"the checkpoint has no state dict{why}.", "see what it holds with `modelops inspect`.")


def reachable(checkpoint: Checkpoint) -> dict[Place, Network]:
    """The networks, and the copies and averages in callbacks, optimizer wrappers and the like."""
    networks, anatomy = require_networks(checkpoint), checkpoint.anatomy
    places = [pair.ema.place for pair in anatomy.followers] + [at for at in anatomy.strays if is_named_average(*at)]
    return networks | {place: anatomy.others[place] for place in places if place not in networks}


def skipped_warnings(checkpoint: Checkpoint, step: str, matches: Callable[[str], bool] | None = None) -> list[Note]:
    """Warn about each state dict that a step skips, and any other dict of tensors with a key that `matches` accepts.

    A step that gives `matches` changes keys, and so acts on all that is `reachable`.
    """
    anatomy = checkpoint.anatomy
    skipped, reached = dict.fromkeys(anatomy.strays), reachable(checkpoint) if matches else {}
    for place, other in anatomy.others.items():
        keys = (key for key, value in other.state.items() if is_array(value) and matches and matches(key))
        if any(path_of(*place, key) in anatomy.outside_training_state for key in keys):
            skipped[place] = None
    return [
        Note(f"{step} skipped {name_of(place)}, which is not among the model's weights.", True, path_of(*place) or None)
        for place in skipped
        if place not in reached
    ]


def optimizer_warnings(checkpoint: Checkpoint, text: str) -> list[Note]:
    """Warn about each optimizer. A warning is dropped if a later step of the job removes its optimizer."""
    hint = "To remove it, add --apply strip-training-state."
    return [
        Note(f"The optimizer state in '{name_of(entry)}' {text} {hint}", True, about=path_of(*entry_at(entry)))
        for entry in dict.fromkeys(optimizer.entry for optimizer in checkpoint.anatomy.optimizers)
    ]
