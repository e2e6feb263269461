"""What a step does to one network, in a form that can be repeated on its averages and its optimizer's moments."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TypeAlias

from modelops.checkpoint.weights import State
from modelops.tensors.tensor import Tensor

Remake: TypeAlias = Callable[[str, Mapping[str, Tensor], bool], Tensor]


def _only_source(key: str, tensors: Mapping[str, Tensor], zero_fill: bool) -> Tensor:
    (tensor,) = tensors.values()
    return tensor


@dataclass(frozen=True)
class Change:
    """The new form of one plain network."""

    state: State
    """The new `Network.state`, in order. What is saved beside the weights, such as an epoch, need not be in it."""
    sources: Mapping[str, tuple[str, ...]]
    """The old keys that each new key is made from: none, if it is new or wholly replaced. The rest are dropped."""
    remake: Remake = _only_source
    """`remake(key, tensors, zero_fill)` makes `key` by the same rule, from other tensors of its sources' shapes.

    `tensors` has exactly those sources, by old key. With `zero_fill`, whatever the rule fills in is 0.
    """

    @classmethod
    def moving(cls, state: State, names: Mapping[str, str]) -> "Change":
        """The change that only renames and drops: `names` gives the new key of each old one that stays."""
        return cls(state, {new: (old,) for old, new in names.items()})

    def is_remade(self, key: str, old: State) -> bool:
        """Whether `key` is made from `old` by more than a renaming."""
        new, sources = self.state[key], [old[source] for source in self.sources.get(key, ())]
        if not sources or not isinstance(new, Tensor):
            return False
        return len(sources) > 1 or new.data is not sources[0].data or new.shape != sources[0].shape


@dataclass(frozen=True)
class Spelling:
    """How a copy or an optimizer writes a network's keys: with one prefix for another, and perhaps without dots."""

    ours: str = ""
    theirs: str = ""
    has_dots: bool = True

    @classmethod
    def between(cls, key: str, twin: str) -> "Spelling":
        ours, theirs = key.split("."), twin.split(".")
        for start in range(len(ours) - 1):
            if "".join(ours[start:]) == theirs[-1] != ours[-1]:
                return cls(_prefix(ours[:start]), _prefix(theirs[:-1]), has_dots=False)
        while ours and theirs and ours[-1] == theirs[-1]:
            ours.pop(), theirs.pop()
        return cls(_prefix(ours), _prefix(theirs))

    def of(self, key: str) -> str:
        rest = key.removeprefix(self.ours)
        return self.theirs + (rest if self.has_dots else rest.replace(".", ""))

    def after(self, change: Change) -> "Spelling":
        """The spelling of the new keys. If the module that the copy stands for is renamed, the copy keeps its keys."""
        if self.ours and not any(key.startswith(self.ours) for key in change.state):
            for key, sources in change.sources.items():
                if sources and sources[0].startswith(self.ours) and key.endswith(rest := sources[0][len(self.ours) :]):
                    return replace(self, ours=key.removesuffix(rest))
        return self


def _prefix(parts: list[str]) -> str:
    return "".join(f"{part}." for part in parts)
