"""Which elements of its sources a tensor holds, for the ledger."""

from dataclasses import dataclass, field, replace
from itertools import product
from typing import TypeAlias

Bands: TypeAlias = tuple[tuple[int, int, int], ...]
"""Bounds on some elements of a tensor. For each `(period, start, stop)`, `start <= index % period < stop`."""


@dataclass(frozen=True, slots=True)
class Part:
    """Which elements of a source a tensor holds, and where, in words."""

    origin: str
    """The source's path, or nothing for a part that was filled."""
    taken: str = ""
    """The part of the source, such as `rows 0:64`, or nothing for all of it."""
    placed: str = ""
    """The part of the result, or nothing for all of it."""
    how: str = ""
    """A change of axes, such as `in out -> out in`, or the fill."""

    @property
    def is_plain(self) -> bool:
        return not (self.taken or self.placed or self.how)

    def __str__(self) -> str:
        words = (self.origin, self.taken, self.how and f"({self.how})", self.placed and f"into {self.placed}")
        return " ".join(filter(None, words))


@dataclass(frozen=True, slots=True)
class Trace(Part):
    """A part, with what it takes to follow it through a later rule."""

    taken_at: Bands = field(default=(), compare=False)
    placed_at: Bands = field(default=(), compare=False)
    parted_from: frozenset[str] = field(default=frozenset(), compare=False)
    """The origins that it was joined with, and has been cut away from."""

    def within(self, traces: tuple["Trace", ...]) -> list["Trace"]:
        """What becomes of a tensor's `traces` when this part of it goes into another."""
        missed = frozenset(trace.origin for trace in traces if self._misses(trace))
        return [
            replace(self._after(trace), parted_from=trace.parted_from | missed)
            for trace in traces
            if not self._misses(trace)
        ]

    def _misses(self, earlier: "Trace") -> bool:
        pairs = product(self.taken_at, earlier.placed_at)
        return any(ours[0] == theirs[0] and (ours[2] <= theirs[1] or theirs[2] <= ours[1]) for ours, theirs in pairs)

    def _after(self, earlier: "Trace") -> "Trace":
        if self.is_plain:
            return earlier
        if not (earlier.placed or earlier.how):
            return replace(self, origin=earlier.origin, taken=_in_turn(earlier.taken, self.taken))
        if not (self.taken or self.how):
            return replace(earlier, placed=_in_turn(earlier.placed, self.placed), placed_at=self.placed_at)
        steps = (earlier.placed and f"into {earlier.placed}", self.taken and f"take {self.taken}", self.how)
        return replace(self, origin=earlier.origin, taken=earlier.taken, how=_in_turn(earlier.how, *steps))


def _in_turn(*texts: str) -> str:
    return ", then ".join(filter(None, texts))
