"""Recognising what only training needs: optimizers, schedules, loss scales, callbacks and random states."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from modelops.checkpoint.network import Network
from modelops.checkpoint.places import Place, children, opened
from modelops.checkpoint.slots import Slot, assignment
from modelops.checkpoint.tree import holds_tensor
from modelops.checkpoint.weights import is_modules_state

_NAME = re.compile(
    r"(.*_)?(optim|optimi[sz]ers?|(lr|param)_schedulers?|(grad|loss|amp)_?scaler|rng)"
    r"(_?states?(_dict)?|_[dg]|_?[0-9]+)?|amp|callbacks|random_states?",
    re.IGNORECASE,
)
_MARKS = ({"last_epoch", "_last_lr"}, {"last_epoch", "base_lrs"}, {"scale", "growth_factor"})
"""The keys that identify a learning-rate scheduler or a gradient scaler.

The names `scheduler` and `scaler` are not enough, since inference may need a noise scheduler or a feature scaler.
"""
FLAT_OPTIMIZER = re.compile(r"(chained_\d+\.)?optim(i[sz]er)?\.(state|param_groups|distributed)\..+\.")
"""The start of the keys under which Megatron and others keep an optimizer among the weights."""
_FILE = re.compile(
    r"(optimizer|scheduler|scaler|rng_state|random_states)(_[0-9]+)?\.(pt|pth|bin|pkl)"
    r"|(global_step|optimizer_)[0-9]+/.*"
)


def is_training_file(path: str) -> bool:
    """Whether a Trainer saved this file only to be able to resume."""
    return _FILE.fullmatch(path) is not None


def is_optimizer_file(path: str) -> bool:
    return is_training_file(path) and path.startswith(("optimizer", "global_step"))


def is_optimizer(value: Any) -> bool:
    """Whether `value` is an optimizer's state, or a list that holds such states and no other tensors."""
    _, value = opened(value)
    if isinstance(value, list | tuple):
        others = [item for item in value if not is_optimizer(item)]
        return len(others) < len(value) and not holds_tensor(others)
    return isinstance(value, dict) and "state" in value and "param_groups" in value


def is_training_state(key: Any, value: Any) -> bool:
    """Whether an entry holds an optimizer, a learning-rate schedule, a loss scale, callbacks or a random state."""
    _, value = opened(value)
    if is_optimizer(value) or (isinstance(value, dict) and any(marks <= value.keys() for marks in _MARKS)):
        return True
    if not isinstance(key, str):
        return False
    return bool(FLAT_OPTIMIZER.match(key) or (_NAME.fullmatch(key) and not is_modules_state(value)))


@dataclass(frozen=True, eq=False)
class Optimizer:
    """One optimizer's state. It has a slot for each parameter, which is a position or a name."""

    place: Place
    entry: Place
    """The place of the list of optimizers that it is in, or else its own."""
    saved: Mapping[str, Any] | None = field(repr=False)
    """Its `state` and `param_groups`, or None if it is spread over flat keys, of which `place` is the first."""

    @cached_property
    def groups(self) -> list[list[Slot]]:
        """The slots of each parameter group."""
        state = opened((self.saved or {}).get("state"))[1]

        def slot(id: Any, name: Any) -> Slot:
            own = opened(state.get(id))[1] if isinstance(state, dict) and isinstance(id, int | str) else None
            name = id if isinstance(id, str) else name
            return Slot(id, own if isinstance(own, dict) else {}, name if isinstance(name, str) else None)

        listed = zip(self._listed("params"), self._listed("param_names"), strict=True)
        return [list(map(slot, ids, names if len(names) == len(ids) else [None] * len(ids))) for ids, names in listed]

    @cached_property
    def slots(self) -> list[Slot]:
        return [slot for group in self.groups for slot in group]

    @property
    def goes_by_position(self) -> bool:
        """Whether loading it relies on the order of the parameters. torch does so even if it recorded their names."""
        return self.saved is not None and not any(isinstance(slot.id, str) for slot in self.slots)

    @property
    def is_in_training_mode(self) -> bool:
        """Whether it is schedule-free, and the weights to evaluate can only be worked out from its state."""
        groups = (group for _, _, group in children((self.saved or {}).get("param_groups"), ()))
        is_training = any(isinstance(group, dict) and group.get("train_mode") is True for group in groups)
        return is_training and any("z" in slot.state for slot in self.slots)

    def declared_in(self, network: Network) -> list[list[str]] | None:
        """The keys of each group, if it lists them in the network's order and only one assignment fits."""
        keys = network.trainable
        if self.slots and all(slot.name in keys for slot in self.slots):
            return [[str(slot.name) for slot in group] for group in self.groups]
        found = assignment(self.groups, [network.tensors[key].shape for key in keys])
        return [[keys[index] for index in group] for group in found] if isinstance(found, list) else None

    def _listed(self, name: str) -> list[list[Any]]:
        groups = (group for _, _, group in children((self.saved or {}).get("param_groups"), ()))
        return [[item for _, _, item in children(group.get(name), ())] for group in groups if isinstance(group, dict)]


def optimizers_in(node: Any, place: Place) -> Iterator[Optimizer]:
    def within(entry: Place, place: Place, node: Any) -> Iterator[Optimizer]:
        if isinstance(node, dict):
            yield Optimizer(place, entry, node)
        else:
            for _, inner, value in children(node, place):
                yield from within(entry, inner, value) if is_optimizer(value) else ()

    for _, inner, value in children(node, place):
        if isinstance(value, dict | list | tuple):
            yield from within(inner, inner, value) if is_optimizer(value) else optimizers_in(value, inner)
