"""Pinning and opening a job's other parents."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.tree import require_distinct_paths
from modelops.engine.fitting import Fit
from modelops.engine.parent_parameters import Parent, with_parents
from modelops.engine.plan import Planned
from modelops.jobs.source.resolve import RefLike
from modelops.jobs.source.source import Purpose, Source, open_source
from modelops.registry.client.store import Store
from modelops.registry.client.versions import Version

Locate: TypeAlias = Callable[[str], tuple[Store, str | Version]]
"""A function that maps a ref to the store to read it through, and to the ref or version to open there."""


@dataclass
class Opener:
    """Opens each ref once, so that an alias that moves in mid-job still means one version."""

    locate: Locate
    drop_unknown: bool = False
    keep_classes: Sequence[str] = ()
    purpose: Purpose = "parent"
    stack: ExitStack = field(default_factory=ExitStack)
    """Everything that stays open for as long as the job runs."""
    _opened: dict[str, Source] = field(default_factory=dict)

    def close(self) -> None:
        self.stack.close()

    def open(self, ref: str) -> Source:
        if ref not in self._opened:
            opening = open_source(*self.locate(ref), None, self.drop_unknown, self.keep_classes, self.purpose)
            source = self.stack.enter_context(opening)
            self._opened[ref] = self._opened.setdefault(source.origin.ref, source)
        return self._opened[ref]


def bind_parents(plan: Sequence[Planned], opener: Opener) -> tuple[tuple[Planned, ...], list[Source]]:
    """The plan with its parents pinned and readable, and their sources in the order of their numbers."""
    sources: dict[str, Source] = {}

    def bound(parent: Parent) -> Parent:
        source = opener.open(parent.ref)
        sources.setdefault(source.origin.ref, source)
        return as_parent(source, list(sources).index(source.origin.ref) + 1)

    return tuple(replace(planned, params=with_parents(planned.params, bound)) for planned in plan), [*sources.values()]


def as_parent(source: Source, number: int) -> Parent:
    def read() -> Checkpoint:
        require_distinct_paths(source.checkpoint.tree, source.label)
        return source.usable

    return Parent(source.origin.ref, read, number)


def read_fit(store: Store, ref: RefLike | Version) -> Fit:
    """Read the keys and shapes that `--fits` requires. No tensor data is read, and `ref` does not become a parent."""
    with open_source(store, ref, drop_unknown=True, purpose="use") as source:
        return Fit.of(source.checkpoint, source.label)
