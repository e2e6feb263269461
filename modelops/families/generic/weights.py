"""Telling weights from training state in a checkpoint of any family."""

import re
from collections.abc import Iterator, Mapping
from glob import escape
from typing import Any, TypeAlias

from modelops.core.checkpoint import Checkpoint
from modelops.core.errors import InputError
from modelops.core.findings import Note
from modelops.core.state_dicts import is_state_dict
from modelops.core.tensor import Tensor
from modelops.core.tree import holds_tensor, leaves, like, path_of

Place: TypeAlias = tuple[Any, ...]
"""The keys that lead from the top of a checkpoint to an entry. None at all lead to the whole file."""
State: TypeAlias = Mapping[str, Any]

_TRAINING_NAME = re.compile(
    r"(.*_)?(optim|optimi[sz]ers?|lr_schedulers?|(grad|loss|amp)_?scaler|rng)(_?states?(_dict)?|_[dg]|_?[0-9]+)?"
    r"|amp|callbacks|random_states?",
    re.IGNORECASE,
)
_TRAINING_MARKS = ({"last_epoch", "_last_lr"}, {"last_epoch", "base_lrs"}, {"scale", "growth_factor"})
"""Inference may need a `scheduler` of noise or a `scaler` of features, so those two are known by their keys."""


def is_optimizer(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(is_optimizer, value))
    return isinstance(value, Mapping) and "state" in value and "param_groups" in value


def is_training_state(key: Any, value: Any) -> bool:
    """Whether an entry holds an optimizer, a learning-rate schedule, a loss scale, callbacks or a random state."""
    if is_optimizer(value) or (isinstance(value, Mapping) and any(marks <= value.keys() for marks in _TRAINING_MARKS)):
        return True
    is_named_so = isinstance(key, str) and _TRAINING_NAME.fullmatch(key) is not None
    return is_named_so and not (is_state_dict(value) and _has_module_keys(value))


def optimizers_in(node: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    """Each entry that is an optimizer's state, or a list of them."""
    if isinstance(node, Mapping):
        for key, value in node.items():
            if is_optimizer(value):
                yield (*place, key), value
            else:
                yield from optimizers_in(value, (*place, key))


def optimizer_note(place: Place, entry: Any, text: str, *, warning: bool = True) -> Note:
    """A remark on one optimizer, which lapses if a later step of the job removes that optimizer."""
    path, hint = path_of(*place), " To remove it, add --apply strip-training-state." * warning
    return Note(f"The optimizer state in '{path}' {text}{hint}", warning, about=path if holds_tensor(entry) else None)


def optimizer_warnings(checkpoint: Checkpoint, text: str) -> list[Note]:
    return [optimizer_note(place, entry, text) for place, entry in optimizers_in(checkpoint.tree)]


def find_weights(checkpoint: Checkpoint) -> dict[Place, State]:
    """Every state dict, the main one first: those that the layout names, and any other outside the training state."""
    if not checkpoint.layout.weights and not is_state_dict(checkpoint.tree):
        return {}
    named: dict[Place, State] = {(key,): state for key, state in checkpoint.state_dicts().items() if key is not None}
    found = dict(_state_dicts(checkpoint.tree, ()))
    # Beside weights under a usual name, a dict of tensors may as well hold statistics or metrics.
    others = {place: state for place, state in found.items() if not named or (place and _has_module_keys(state))}
    return named | {place: state for place, state in others.items() if place[:1] not in named}


def require_weights(checkpoint: Checkpoint) -> dict[Place, State]:
    if weights := find_weights(checkpoint):
        return weights
    if not checkpoint.layout.weights:
        raise InputError(f"a {checkpoint.layout.name} checkpoint has no state dict.", "convert it first, with --to.")
    raise InputError(
        "the checkpoint has no state dict: no entry maps names to tensors.",
        "see what it holds with `modelops inspect`.",
    )


def outside_training_state(node: Any, place: Place = ()) -> Iterator[tuple[str, Tensor]]:
    """Each tensor, with its path, that no optimizer, schedule or the like holds."""
    if not isinstance(node, Mapping):
        yield from ((path, leaf) for path, leaf in leaves(node, path_of(*place)) if isinstance(leaf, Tensor))
        return
    for key, value in node.items():
        if not is_training_state(key, value):
            yield from outside_training_state(value, (*place, key))


def with_values(checkpoint: Checkpoint, values: Mapping[Place, Any]) -> Checkpoint:
    tree = checkpoint.tree
    for place, value in values.items():
        tree = _replaced(tree, place, value)
    return checkpoint.with_tree(tree)


def without_place(checkpoint: Checkpoint, place: Place) -> Checkpoint:
    parent = checkpoint.tree
    for key in place[:-1]:
        parent = parent[key]
    rest = like(parent, {key: value for key, value in parent.items() if key != place[-1]})
    return with_values(checkpoint, {place[:-1]: rest})


def patterns_for(*places: Place) -> tuple[str, ...]:
    """For `Effects`: these entries, and everything in them."""
    paths = [escape(path_of(*place)) for place in places]
    return tuple(pattern for path in paths for pattern in ((path, f"{path}/*") if path else ("*",)))


def name_of(place: Place) -> str:
    return path_of(*place) or "the checkpoint"


def _state_dicts(node: Any, place: Place) -> Iterator[tuple[Place, State]]:
    if not isinstance(node, Mapping):
        return
    inner = [
        found
        for key, value in node.items()
        if holds_tensor(value) and not is_training_state(key, value)
        for found in _state_dicts(value, (*place, key))
    ]
    has_tensors = any(isinstance(value, Tensor) and not is_training_state(key, value) for key, value in node.items())
    # A module's extra state is a dict within its state dict, and must not be taken for the weights.
    is_own = is_state_dict(node) and _has_module_keys(node)
    if is_own or (has_tensors and not inner and all(isinstance(key, str) for key in node)):
        yield place, node
    else:
        yield from inner


def _has_module_keys(state: State) -> bool:
    names = (key for key, value in state.items() if isinstance(value, Tensor))
    return any("." in name or name.endswith(("weight", "bias")) for name in names)


def _replaced(node: Any, place: Place, value: Any) -> Any:
    return like(node, {**node, place[0]: _replaced(node.get(place[0]), place[1:], value)}) if place else value
