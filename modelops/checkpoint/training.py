"""Recognising what only training needs: optimizers, schedules, loss scales, callbacks and random states."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from modelops.checkpoint.network import Network
from modelops.checkpoint.places import Place, children, opened
from modelops.checkpoint.tree import holds_tensor
from modelops.checkpoint.weights import is_array, is_modules_state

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
    networks: Collection[Network] = field(default=(), repr=False)
    """The networks that it may have trained."""

    @cached_property
    def groups(self) -> list[list[Any]]:
        """The slots of each parameter group."""
        return self._listed("params")

    @property
    def goes_by_position(self) -> bool:
        """Whether loading it relies on the order of the parameters. torch does so even if it recorded their names."""
        return self.saved is not None and not any(isinstance(slot, str) for group in self.groups for slot in group)

    @property
    def has_names(self) -> bool:
        return not self.goes_by_position or any(self._listed("param_names"))

    @cached_property
    def binding(self) -> tuple[Network, dict[Any, str]] | None:
        """The network that it trains and the key of each slot, or None unless exactly one assignment fits."""
        slots = [slot for group in self.groups for slot in group]
        if not slots or not all(isinstance(slot, int | str) for slot in slots):
            return None
        fitting = [
            (network, dict(zip(slots, keys, strict=True)))
            for network in self.networks
            for keys in self._orders(network, slots)
            if len(keys) == len(slots) and all(self._takes(s, network, k) for s, k in zip(slots, keys, strict=True))
        ]
        return fitting[0] if len(fitting) == 1 else None

    def _orders(self, network: Network, slots: Sequence[Any]) -> set[tuple[Any, ...]]:
        if self.has_names:
            return {tuple(str(name) for group in self._listed("param_names") for name in group) or tuple(slots)}
        # Much code sorts its parameters by name. How several groups share them out is not recorded at all.
        return {tuple(network.trainable), tuple(sorted(network.trainable))} if len(self.groups) == 1 else set()

    def _takes(self, slot: Any, network: Network, key: str) -> bool:
        state = opened((self.saved or {}).get("state"))[1]
        moments = children(state.get(slot) if isinstance(state, dict) else None, ())
        weight = network.tensors.get(key)
        return weight is not None and all(item.shape == weight.shape for _, _, item in moments if is_array(item))

    def _listed(self, name: str) -> list[list[Any]]:
        groups = (group for _, _, group in children((self.saved or {}).get("param_groups"), ()))
        return [[item for _, _, item in children(group.get(name), ())] for group in groups if isinstance(group, dict)]


def optimizers_in(node: Any, place: Place, networks: Collection[Network]) -> Iterator[Optimizer]:
    def within(entry: Place, place: Place, node: Any) -> Iterator[Optimizer]:
        if isinstance(node, dict):
            yield Optimizer(place, entry, node, networks)
        else:
            for _, inner, value in children(node, place):
                yield from within(entry, inner, value) if is_optimizer(value) else ()

    for _, inner, value in children(node, place):
        if isinstance(value, dict | list | tuple):
            yield from within(inner, inner, value) if is_optimizer(value) else optimizers_in(value, inner, networks)
