"""Layers, which are what gets paired: a weight moves together with its bias and its running statistics."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Literal, TypeAlias, TypeVar

from modelops.base.path_patterns import grouped
from modelops.pairing.names import Path, common_start, named_parts, numbers_in, template_of, unwrapped
from modelops.pairing.weights import Shape, Weight

Evidence: TypeAlias = Literal["values", "name", "similar name", "sequence", "tie", "shape"]

COUNTER = "num_batches_tracked"
_ROLES = ("weight", "running_mean", "running_var", "bias", COUNTER)
_WEIGHT_AND_BIAS = (("gamma", "beta"), ("scale", "bias"), ("scale", "shift"), ("w", "b"), ("g", "b"))
"""Other names for a weight and its bias. They are recognised only when a module has both of a pair."""

_Key = TypeVar("_Key", bound=Hashable)


@dataclass(frozen=True, eq=False)
class Layer:
    """A module's weight, bias and running statistics taken together, or any other tensor by itself."""

    path: Path
    name: Path
    """Its path without wrappers, and without a prefix that the other side has in no name."""
    weights: Mapping[str, Weight]
    """The layer's tensors, keyed by role (such as `weight` or `bias`), with the main one first."""
    position: int

    @cached_property
    def kind(self) -> tuple[Shape, bool, bool]:
        """The main tensor's shape, whether it is floating point, and whether the layer has running statistics.

        Only layers of the same kind can be paired.
        """
        main = next(iter(self.weights.values()))
        return main.shape, main.is_floating, "running_mean" in self.weights

    @cached_property
    def roles(self) -> frozenset[str]:
        return frozenset(self.weights) - {COUNTER}

    @cached_property
    def template(self) -> Path:
        return template_of(self.name)

    @cached_property
    def numbers(self) -> tuple[int, ...]:
        return numbers_in(self.name)

    @cached_property
    def last_name(self) -> str:
        return "".join(named_parts(self.template)[-1:])

    @cached_property
    def signature(self) -> str | None:
        """The hash of its first distinctive tensor, if it has one."""
        return next((weight.values for weight in self.weights.values() if weight.is_distinctive), None)

    @cached_property
    def blocks(self) -> list[Path]:
        """The modules that hold it, from its parent to the whole network."""
        return [self.path[:length] for length in range(len(self.path) - 1, -1, -1)]


@dataclass(frozen=True)
class Link:
    """A claim that an old layer and a new layer are the same layer."""

    old: Layer
    new: Layer
    evidence: Evidence
    is_by_number: bool = False
    """Whether only their numbers tell these layers from others."""


@dataclass(frozen=True)
class Group:
    """Layers that could be paired with each other."""

    old: Sequence[Layer]
    new: Sequence[Layer]

    def split(self, old_key: Callable[[Layer], _Key], new_key: Callable[[Layer], _Key] | None = None) -> list["Group"]:
        old, new = grouped(self.old, old_key), grouped(self.new, new_key or old_key)
        return [Group(old.get(key, ()), new.get(key, ())) for key in {**old, **new}]

    def split_evenly(
        self, old_key: Callable[[Layer], _Key], new_key: Callable[[Layer], _Key] | None = None
    ) -> list["Group"]:
        """Like `split`, but the group stays whole if a split would part layers that may belong together."""
        parts = self.split(old_key, new_key)
        surpluses = [len(part.old) - len(part.new) for part in parts]
        return [self] if min(surpluses, default=0) < 0 < max(surpluses, default=0) else parts

    def without(self, links: Iterable[Link]) -> "Group":
        taken = {layer for link in links for layer in (link.old, link.new)}
        return Group([item for item in self.old if item not in taken], [item for item in self.new if item not in taken])


def find_layers(old: Sequence[Weight], new: Sequence[Weight]) -> Group:
    """The layers of both sides, named so that as many names as possible are equal."""
    sides = [_layers(old), _layers(new)]
    options = product(*map(_namings, sides))
    names = max(options, key=lambda option: len(set(option[0]) & set(option[1])))
    old_layers, new_layers = (
        [replace(layer, name=name) for layer, name in zip(layers, chosen, strict=True)]
        for layers, chosen in zip(sides, names, strict=True)
    )
    return Group(old_layers, new_layers)


def is_in_declared_order(weights: Sequence[Weight]) -> bool:
    """False if the keys have been sorted, as safetensors does, even if only within each shard."""
    positions = {weight.key: position for position, weight in enumerate(weights)}
    bias_is_first = [
        positions[bias] < position
        for key, position in positions.items()
        if key.endswith(".weight") and (bias := key.removesuffix("weight") + "bias") in positions
    ]
    return list(positions) != sorted(positions) and 2 * sum(bias_is_first) <= len(bias_is_first)


def _layers(weights: Sequence[Weight]) -> list[Layer]:
    positions = {weight.key: position for position, weight in enumerate(weights)}
    found: list[tuple[Path, dict[str, Weight]]] = []
    for module, members in grouped(weights, lambda weight: tuple(weight.key.split(".")[:-1])).items():
        leaves = {weight.key.rpartition(".")[2]: weight for weight in members}
        spelling = dict(zip(_ROLES, _ROLES, strict=True))
        for weight, bias in _WEIGHT_AND_BIAS:
            if "weight" not in leaves and {weight, bias} <= leaves.keys():
                spelling |= {"weight": weight, "bias": bias}
                break
        if usual := {role: leaves.pop(leaf) for role, leaf in spelling.items() if leaf in leaves}:
            found.append((module, usual))
        found += [((*module, leaf), {"weight": weight}) for leaf, weight in leaves.items()]
    layers = [Layer(path, path, roles, min(positions[item.key] for item in roles.values())) for path, roles in found]
    return sorted(layers, key=lambda layer: layer.position)


def _namings(layers: Sequence[Layer]) -> list[list[Path]]:
    """The layers' names, with more and more of their common prefix removed."""
    paths = [layer.path for layer in layers]
    if len(set(bare := list(map(unwrapped, paths)))) == len(paths):
        paths = bare
    shared = common_start(path[:-1] for path in paths)
    return [[path[length:] for path in paths] for length in range(shared + 1)]
