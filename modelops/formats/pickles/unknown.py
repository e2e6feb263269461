"""The names in one file that are in no vocabulary: which were kept, which were not, and where."""

import glob
import shlex
from collections.abc import Iterable

from modelops.base.errors import UnsupportedError, listed
from modelops.base.text import some
from modelops.checkpoint.findings import Finding, Note, warning
from modelops.checkpoint.inert import Dropped
from modelops.checkpoint.reading import ClassPolicy, LeftOut

NOTHING_RUN = "nothing was run."
OFFER_TO_DROP = "Pass --drop-unknown to leave those values out, if the rest is what you need."


class UnknownClassError(UnsupportedError):
    """A file names classes or functions that are neither known, kept nor dropped."""


class Unknowns:
    def __init__(self, policy: ClassPolicy) -> None:
        self.policy = policy
        self.kept: set[str] = set()
        self.places: dict[str, dict[str, None]] = {}
        """The paths at which each name that was not kept occurs. An empty path means that it is in no entry."""

    def keep(self, name: str) -> bool:
        """Whether a `--keep-class` pattern matches `name`. If so, the name is recorded as kept."""
        if name not in self.kept and self.policy.keeps(name):
            self.kept.add(name)
        return name in self.kept

    def drop(self, name: str, path: str) -> Dropped:
        self.places.setdefault(name, {})[path] = None
        return Dropped(name)

    def left_out(self) -> tuple[LeftOut, ...]:
        return tuple(LeftOut(name, path) for name, paths in self.places.items() for path in paths)

    def findings(self) -> list[Finding]:
        found: list[Finding] = [warning(f"Left out {name}, found at {self._where(name, 3)}.") for name in self.places]
        if self.kept:
            found.append(Note(f"Read as inert records, without running them: {some(sorted(self.kept), 20)}."))
        return found

    def refusal(self, file: str, is_whole_file: bool = False) -> UnknownClassError:
        found = (f"{name} (at {self._where(name, 2, is_whole_file)})" for name in self.places)
        can_drop = not (self.policy.drop_unknown or is_whole_file)
        return UnknownClassError(
            listed(f"{file} names Python code that modelops will not load", found),
            f"{NOTHING_RUN} {OFFER_TO_DROP}" if can_drop else NOTHING_RUN,
        )

    def _where(self, name: str, limit: int, is_whole_file: bool = False) -> str:
        nowhere = "the top" if is_whole_file else "a place that no entry shows"
        return some((f"'{path}'" if path else nowhere for path in self.places[name]), limit)


def keep_flags(names: Iterable[str]) -> str:
    """The flags that keep exactly these names, ready to paste into a shell."""
    return " ".join(f"--keep-class {shlex.quote(glob.escape(name))}" for name in sorted(names))
