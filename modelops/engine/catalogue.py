"""The steps, layouts, readers and writers that are installed."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from modelops.base.errors import InputError
from modelops.base.text import suggest
from modelops.checkpoint.checkpoint import UNKNOWN, Checkpoint, Layout
from modelops.checkpoint.file_formats import Reader, Writer
from modelops.engine.step import Step


@dataclass(frozen=True)
class Catalogue:
    steps: Mapping[str, Step] = field(default_factory=dict)
    layouts: Mapping[str, Layout] = field(default_factory=dict)
    readers: Mapping[str, Reader] = field(default_factory=dict)
    writers: Mapping[str, Writer] = field(default_factory=dict)
    problems: tuple[str, ...] = ()
    """Plug-ins that could not be loaded, and why."""

    def step(self, name: str) -> Step:
        if found := self.steps.get(name.strip().lower()):
            return found
        broken = "".join(f" Note that {problem}" for problem in self.problems)
        raise InputError(f"there is no step named '{name}'.", suggest(name, self.steps) + broken)

    def writer(self, name: str) -> Writer:
        if found := self.writers.get(name.strip().lower()):
            return found
        raise InputError(f"there is no format named '{name}'.", f"--as takes {', '.join(sorted(self.writers))}.")

    def classify(self, checkpoint: Checkpoint) -> Checkpoint:
        """Return the checkpoint with the first layout that matches it. Built-in layouts are tried first."""
        for layout in self.layouts.values():
            try:
                if layout.matches(checkpoint):
                    return replace(checkpoint, layout=layout)
            except Exception as error:  # one family's fault must not keep the others from working
                checkpoint = checkpoint.with_warning(f"The test for layout {layout.name} failed: {error!r}.")
        return replace(checkpoint, layout=UNKNOWN)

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
        reachable, family = self.routes(start), start.partition(":")[0]
        own = [name for name, layout in self.layouts.items() if layout.family == family and name in reachable]
        return own[-1] if own else start
