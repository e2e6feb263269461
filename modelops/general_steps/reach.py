"""Finding the weights that a generic step acts on, and warning about what it leaves alone."""

from collections.abc import Callable

from modelops.base.errors import InputError
from modelops.base.text import some
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.findings import Note
from modelops.checkpoint.network import Network
from modelops.checkpoint.places import Place, entry_at, name_of
from modelops.checkpoint.tree import path_of
from modelops.checkpoint.weights import is_array


def require_networks(checkpoint: Checkpoint) -> dict[Place, Network]:
    if networks := checkpoint.anatomy.networks:
        return networks
    if not checkpoint.layout.weights:
        raise InputError(f"a {checkpoint.layout.name} checkpoint has no state dict.", "convert it first, with --to.")
    strays = some(map(name_of, checkpoint.anatomy.strays))
    why = f" that steps act on, only {strays}" if strays else ": no entry maps names to tensors"
    raise InputError(f"the checkpoint has no state dict{why}.", "see what it holds with `modelops inspect`.")


def skipped_warnings(checkpoint: Checkpoint, step: str, matches: Callable[[str], bool] | None = None) -> list[Note]:
    """Warn about each state dict that a step skips, and any other dict of tensors with a key that `matches` accepts."""
    anatomy = checkpoint.anatomy
    skipped = dict.fromkeys(anatomy.strays)
    for place, other in anatomy.others.items():
        keys = (key for key, value in other.state.items() if is_array(value) and matches and matches(key))
        if any(path_of(*place, key) in anatomy.outside_training_state for key in keys):
            skipped[place] = None
    return [
        Note(f"{step} skipped {name_of(place)}, which is not among the model's weights.", True, path_of(*place) or None)
        for place in skipped
    ]


def optimizer_note(place: Place, text: str, *, warning: bool = True) -> Note:
    """Return a note about one optimizer. It is dropped if a later step of the job removes that optimizer."""
    hint = " To remove it, add --apply strip-training-state." * warning
    return Note(f"The optimizer state in '{name_of(place)}' {text}{hint}", warning, about=path_of(*entry_at(place)))


def optimizer_warnings(checkpoint: Checkpoint, text: str) -> list[Note]:
    entries = dict.fromkeys(optimizer.entry for optimizer in checkpoint.anatomy.optimizers)
    return [optimizer_note(entry, text) for entry in entries]
