"""Telling weights from training state in a checkpoint of any family."""

import re
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.inert import Object
from modelops.checkpoint.places import Place, children, containers, is_within, keys_of, opened, tensors_in, words_in
from modelops.checkpoint.tree import holds_tensor
from modelops.tensors.tensor import Tensor

State: TypeAlias = Mapping[str, Any]

AVERAGE_WORDS = frozenset({"ema", "emas", "swa", "shadow", "average", "averaged", "averaging", "polyak"})
_TRAINING_NAME = re.compile(
    r"(.*_)?(optim|optimi[sz]ers?|lr_schedulers?|(grad|loss|amp)_?scaler|rng)(_?states?(_dict)?|_[dg]|_?[0-9]+)?"
    r"|amp|callbacks|random_states?",
    re.IGNORECASE,
)
_TRAINING_MARKS = ({"last_epoch", "_last_lr"}, {"last_epoch", "base_lrs"}, {"scale", "growth_factor"})
"""The keys that identify a learning-rate scheduler or a gradient scaler.

The names `scheduler` and `scaler` are not enough, since inference may need a noise scheduler or a feature scaler.
"""
_SETTINGS = ("hyper_parameters", "datamodule_hyper_parameters", "hparams")
"""Entries that hold hyperparameters. They are never state dicts, even with a tensor such as `pos_weight` in them."""


def is_optimizer(value: Any) -> bool:
    """Whether `value` is an optimizer's state, or a list that holds such states and no other tensors."""
    _, value = opened(value)
    if isinstance(value, list | tuple):
        others = [item for item in value if not is_optimizer(item)]
        return len(others) < len(value) and not holds_tensor(others)
    return isinstance(value, Mapping) and "state" in value and "param_groups" in value


def is_training_state(key: Any, value: Any) -> bool:
    """Whether an entry holds an optimizer, a learning-rate schedule, a loss scale, callbacks or a random state."""
    _, value = opened(value)
    if is_optimizer(value) or (isinstance(value, Mapping) and any(marks <= value.keys() for marks in _TRAINING_MARKS)):
        return True
    return isinstance(key, str) and _TRAINING_NAME.fullmatch(key) is not None and not _is_modules_state(value)


def is_weight(value: Any) -> bool:
    """Whether `value` is a tensor, or the inert record of one: sparse, quantized, on the meta device and the like."""
    if isinstance(value, Object):
        return value.maker.name.startswith(("_rebuild_", "_reconstruct", "_frombuffer"))
    return isinstance(value, Tensor)


def optimizers_in(node: Any, place: Place = ()) -> Iterator[tuple[Place, Any]]:
    """Each entry that is an optimizer's state, or a list of them."""
    place, node = opened(node, place)
    for _, inner, value in children(node, place):
        if is_optimizer(value):
            yield inner, value
        elif isinstance(value, Mapping | list | tuple):
            yield from optimizers_in(value, inner)


def named_weights(checkpoint: Checkpoint) -> dict[Place, State]:
    """Return the state dicts in the entries that the layout names, or in lists there, the main ones first."""
    top, tree = opened(checkpoint.tree)
    found: dict[Place, State] = {}
    for key in checkpoint.layout.weights if isinstance(tree, Mapping) else ():
        place, value = opened(tree.get(key), (*top, key))
        if _is_state(value):
            found[place] = value
        elif isinstance(value, list | tuple):
            found.update(_state_dicts(value, place, any_in_lists=True))
    # If the checkpoint is itself a state dict with an averaged copy under one key, the copy is not the main model.
    return {} if _is_modules_state(tree) and all(is_named_average(*place) for place in found) else found


def find_weights(checkpoint: Checkpoint) -> dict[Place, State]:
    """Every state dict, the main one first: those that the layout names, and any other outside the training state."""
    top, tree = opened(checkpoint.tree)
    if not checkpoint.layout.weights and not _is_state(tree):
        return {}
    named = named_weights(checkpoint)
    found = dict(_state_dicts(tree, top, any_in_lists=False)) or dict(_state_dicts(tree, top, any_in_lists=True))
    # When weights were found under a usual name, any other dict of tensors may just hold statistics or metrics.
    others = {
        place: state
        for place, state in found.items()
        if not named or (place != top and _has_module_keys(state) and not any(is_within(place, n) for n in named))
    }
    ranks: dict[Place, int] = {(key,): rank for rank, key in enumerate(checkpoint.layout.weights)}
    return dict(sorted((named | others).items(), key=lambda item: ranks.get(keys_of(item[0])[:1], len(ranks))))


def tensor_dicts(tree: Any) -> dict[Place, State]:
    """Every dict that has tensors under names, wherever it is and whatever it is for."""
    return {place: node for place, node in containers(tree) if _is_by_name(node) and any(map(is_weight, node.values()))}


def stray_state_dicts(checkpoint: Checkpoint) -> dict[Place, State]:
    """Return the dicts that look like state dicts but that `find_weights` skips: in a callback, optimizer or object."""
    weights = find_weights(checkpoint)
    return {
        place: state
        for place, state in tensor_dicts(checkpoint.tree).items()
        # A callback's best scores are single numbers under file names, which have dots too.
        if place not in weights and _is_modules_state(state) and any(map(is_array, state.values()))
    }


def averages_in(checkpoint: Checkpoint) -> dict[Place, Any]:
    """Return possible averaged weights that `find_weights` skips.

    These are stray state dicts, and tensors under a name such as `ema`.
    """
    weights, found = find_weights(checkpoint), dict[Place, Any](stray_state_dicts(checkpoint))
    for place, node in containers(checkpoint.tree):
        if place in weights or place in found:
            continue
        arrays = {inner: value for _, inner, value in children(node, place) if is_array(value)}
        if arrays and is_named_average(*place):
            found[place] = node
        else:
            found |= {at: array for at, array in arrays.items() if is_named_average(at[-1])}
    return found


def is_named_average(*keys: Any) -> bool:
    return not AVERAGE_WORDS.isdisjoint(words_in(*keys))


def is_array(value: Any) -> bool:
    """Whether `value` is a tensor with axes, unlike the decay and the step that an EMA keeps among its weights."""
    return isinstance(value, Tensor) and value.shape != ()


def outside_training_state(node: Any, place: Place = ()) -> Iterator[tuple[str, Tensor]]:
    """Each tensor, with its path, that no optimizer, schedule or the like holds."""
    place, node = opened(node, place)
    if not isinstance(node, Mapping | list | tuple):
        yield from tensors_in(node, place).items()
    for key, inner, value in children(node, place):
        if holds_tensor(value) and not is_training_state(key, value):
            yield from outside_training_state(value, inner)


def _state_dicts(node: Any, place: Place, *, any_in_lists: bool) -> Iterator[tuple[Place, State]]:
    inner = [
        found
        for key, within, value in children(node, place)
        if not isinstance(value, Tensor) and holds_tensor(value) and not is_training_state(key, value)
        for found in _state_dicts(value, within, any_in_lists=any_in_lists)
    ]
    if not isinstance(node, Mapping):
        # A list of dicts of tensors is just as likely to be a history of metrics as a list of networks.
        yield from (found for found in inner if any_in_lists or _has_module_keys(found[1]))
        return
    has_tensors = any(isinstance(value, Tensor) and not is_training_state(key, value) for key, value in node.items())
    is_settings = any(key in _SETTINGS for key in keys_of(place)[-1:])
    # A module's extra state is a dict within its state dict, and must not be taken for the weights.
    if not is_settings and (_is_modules_state(node) or (has_tensors and not inner and _is_by_name(node))):
        yield place, node
    else:
        yield from inner


def _is_by_name(value: Any) -> bool:
    return isinstance(value, Mapping) and all(isinstance(key, str) for key in value)


def _is_state(value: Any) -> bool:
    """Like `is_state_dict`, but also counts weights that are kept as inert records, such as quantized ones."""
    if not _is_by_name(value):
        return False
    return 2 * sum(is_weight(item) or "_packed_params" in key for key, item in value.items()) > len(value)


def _is_modules_state(value: Any) -> bool:
    return _is_state(value) and _has_module_keys(value)


def _has_module_keys(state: State) -> bool:
    return any("." in key or key.endswith(("weight", "bias")) for key, value in state.items() if is_weight(value))
