"""The steps, layouts, readers and writers that are installed."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from modelops.base.errors import InputError
from modelops.base.text import suggest
from modelops.checkpoint.checkpoint import UNKNOWN, Checkpoint, Layout
from modelops.checkpoint.file_formats import Reader, Writer
from modelops.engine.family import Family
from modelops.engine.step import Step


@dataclass(frozen=True)
class Catalogue:
    steps: Mapping[str, Step] = field(default_factory=dict)
    layouts: Mapping[str, Layout] = field(default_factory=dict)
    readers: Mapping[str, Reader] = field(default_factory=dict)
    writers: Mapping[str, Writer] = field(default_factory=dict)
    problems: tuple[str, ...] = ()
    """Plug-ins that could not be loaded, and why."""
    families: Mapping[str, Family] = field(default_factory=dict)
    """The families that are declared in files. Their layouts are among `layouts`."""

    def step(self, name: str) -> Step:
        if found := self.steps.get(name.strip().lower()):
            return found
        broken = "".join(f" Note that {problem}" for problem in self.problems)
        raise InputError(f"there is no step named '{name}'.", suggest(name, self.steps) + broken)

    def writer(self, name: str) -> Writer:
        if found := self.writers.get(name.strip().lower()):
            return found
        raise InputError(f"there is no format named '{name}'.", f"--as takes {', '.join(sorted(self.writers))}.")

    def with_family(self, family: Family) -> "Catalogue":
        layouts = {**self.layouts, **{each.name: each.layout for each in family.generations}}
        return replace(self, layouts=layouts, families={**self.families, family.name: family})

    def family_of(self, layout: str) -> Family | None:
        """The declared family that has this layout."""
        return self.families.get(layout.partition(":")[0]) if layout in self.layouts else None

    def declared_for(self, checkpoint: Checkpoint) -> list[Layout]:
        """The declared layouts that the checkpoint's keys fit."""
        return [each for each in self.layouts.values() if each.family in self.families and each.matches(checkpoint)]

    def classify(self, checkpoint: Checkpoint, earlier: Layout = UNKNOWN) -> Checkpoint:
        """Return the checkpoint with the first installed layout that matches it. Built-in layouts are tried first.

        Failing that, it keeps an `earlier` layout while that matches, or gets the one declared layout that does.
        """
        for layout in (each for each in self.layouts.values() if each.family not in self.families):
            try:
                if layout.matches(checkpoint):
                    return replace(checkpoint, layout=layout)
            except Exception as error:  # one family's fault must not keep the others from working
                checkpoint = checkpoint.with_warning(f"The test for layout {layout.name} failed: {error!r}.")
        is_kept = earlier is not UNKNOWN and earlier.matches(checkpoint)
        found = [earlier] if is_kept else self.declared_for(checkpoint)
        return replace(checkpoint, layout=found[0] if len(found) == 1 else UNKNOWN)

    def routes(self, start: str) -> dict[str, tuple[Step, ...]]:
        """The shortest chain of steps from `start` to each layout that it can reach, nearest first."""
        found: dict[str, tuple[Step, ...]] = {start: ()}
        frontier = [start]
        for layout in frontier:
            for step in self.steps.values():
                if step.to is not None and step.to not in found and step.works_on(layout):
                    found[step.to] = (*found[layout], step)
                    frontier.append(step.to)
        return found

    def newest(self, start: str) -> str:
        """Return the newest layout of the same family that `start` can be converted to, or else `start`."""
        if declared := self.family_of(start):
            return declared.layouts[-1]
        reachable, family = self.routes(start), start.partition(":")[0]
        own = [name for name, layout in self.layouts.items() if layout.family == family and name in reachable]
        return own[-1] if own else start
