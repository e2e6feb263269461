"""A family that a team declares: its layouts in order, and the steps that lead from each to the next."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from modelops.checkpoint.checkpoint import Checkpoint, Layout
from modelops.engine.calls import Call, reversed_calls


@dataclass(frozen=True)
class Generation:
    """One layout of a family."""

    name: str
    """The layout's full name, such as `lm:v2`."""
    misfits: Callable[[Checkpoint], Sequence[str]]
    """Says in which ways a checkpoint's keys are not those of this layout."""
    calls: tuple[Call, ...] = ()
    """The steps that make this layout from the one before."""

    @property
    def layout(self) -> Layout:
        return Layout(self.name, lambda checkpoint: not self.misfits(checkpoint))


@dataclass(frozen=True)
class Family:
    name: str
    generations: tuple[Generation, ...]
    """Oldest first."""

    @property
    def layouts(self) -> list[str]:
        return [generation.name for generation in self.generations]

    def route(self, start: str, goal: str) -> tuple[Call, ...]:
        """The calls that convert one layout to another, each with the layout that its hop leads to."""
        first, last = self.layouts.index(start), self.layouts.index(goal)
        hops = [(self.generations[at].calls, at) for at in range(first + 1, last + 1)]
        hops += [(reversed_calls(self.generations[at].calls), at - 1) for at in range(first, last, -1)]
        return tuple(replace(call, to=self.layouts[at]) for calls, at in hops for call in calls)


def is_called(layout: str, word: str) -> bool:
    """Whether `word` names a layout, in full as `lm:v2` or as `v2`."""
    return word.strip().lower() in (layout, layout.rpartition(":")[2])
