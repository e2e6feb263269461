"""An optimizer's slots, and finding the parameter that each belongs to from shapes alone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, TypeAlias

from modelops.checkpoint.weights import is_array
from modelops.tensors.tensor import Tensor

Order: TypeAlias = Literal["declared", "sorted"]
"""How code lists a group's parameters: as the model declares them, or by name."""
Shape: TypeAlias = tuple[int, ...]
_Found: TypeAlias = list[list[int]] | Literal["several"] | None

_MOMENTS = ("exp_avg", "momentum_buffer")
_MAX_TRIES = 200_000


@dataclass(frozen=True, eq=False)
class Slot:
    """What an optimizer keeps for one parameter. Its state is empty if that has never had a gradient."""

    id: Any
    state: Mapping[str, Any]
    name: str | None = None
    other_ranks: frozenset[int] = frozenset()
    """The ranks that its parameter does not have, where it has no state to show its shape."""

    def fits(self, shape: Shape) -> bool:
        """Whether its parameter may have this shape. Factored state, as Adafactor's, may be that of any matrix."""
        if not self.shapes:
            return len(shape) not in self.other_ranks
        return shape in self.shapes or (len(self.shapes) > 1 and len(shape) > 1)

    @cached_property
    def shapes(self) -> list[Shape]:
        moments = [item.shape for name in _MOMENTS if isinstance(item := self.state.get(name), Tensor)]
        shapes = [item.shape for item in self.state.values() if is_array(item)]
        is_factored = any("row" in str(name) for name in self.state)
        return moments[:1] or (shapes if is_factored else list(dict.fromkeys(shapes)))


def assignment(groups: Sequence[Sequence[Slot]], shapes: Sequence[Shape]) -> _Found:
    """Give each slot one of the `shapes`, by index, so that each group keeps their order. Any may be left over."""
    found = _search(groups, shapes)
    ranks = [{len(slot.shapes[0]) for slot in group if slot.shapes} for group in groups]
    every = frozenset[int]().union(*ranks)
    if found == "several" and all(ranks) and sum(map(len, ranks)) == len(every):
        # The groups divide the parameters by rank, as for weight decay, and so also those that have had no gradient.
        narrowed = zip(groups, ranks, strict=True)
        return _search([[replace(it, other_ranks=every - own) for it in run] for run, own in narrowed], shapes) or found
    return found


def _search(groups: Sequence[Sequence[Slot]], shapes: Sequence[Shape]) -> _Found:
    deadlines = [_deadlines(group, shapes) for group in groups]
    spare = len(shapes) - sum(map(len, groups))
    # A state is how many shapes have been passed, and how many slots of each group are filled.
    pending = [(0, (0,) * len(groups))]
    path: list[tuple[int, ...]] = []
    found: list[tuple[int, ...]] = []
    seen: set[tuple[int, tuple[int, ...]]] = set()
    while pending:
        index, filled = pending.pop()
        if len(seen) > _MAX_TRIES or (found and found[index] == filled):
            return "several"
        is_late = any(index > last[count] for last, count in zip(deadlines, filled, strict=True))
        if is_late or index - sum(filled) > spare or (index, filled) in seen:
            continue
        seen.add((index, filled))
        path[index:] = [filled]
        if index == len(shapes):
            found = list(path)
            continue
        pending.append((index + 1, filled))
        for number, (group, count) in enumerate(zip(groups, filled, strict=True)):
            if count < len(group) and group[count].fits(shapes[index]):
                pending.append((index + 1, (*filled[:number], count + 1, *filled[number + 1 :])))
    if not found:
        return None
    return [[at for at in range(len(shapes)) if found[at][n] < found[at + 1][n]] for n in range(len(groups))]


def _deadlines(group: Sequence[Slot], shapes: Sequence[Shape]) -> list[int]:
    """The last index that each slot can take and still leave room for those after it, or -1."""
    last = [len(shapes)]
    for slot in reversed(group):
        last.append(next((index for index in reversed(range(last[-1])) if slot.fits(shapes[index])), -1))
    return last[::-1]
