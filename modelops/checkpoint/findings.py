"""Findings: the checks, metrics, notes and pictures that a job collects for its report."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Rational
from typing import Literal, TypeAlias

from modelops.base.errors import CheckError, listed
from modelops.base.text import ended, some
from modelops.tensors.scanning import Observer
from modelops.tensors.tensor import Tensor


@dataclass(frozen=True)
class Check:
    """The outcome of one check. A failed one stops the job before any version is made."""

    name: str
    outcome: Literal["passed", "failed", "accepted", "not run"]
    detail: str = ""
    id: str | None = None
    """The word with which `--accept` lets it fail, or None if it must pass."""

    @classmethod
    def of(
        cls, name: str, problems: Sequence[str], detail: str = "", *, id: str | None = None, hint: str = ""
    ) -> "Check":
        """Make the check `name`. It passes with `detail`, or fails and lists the `problems`, followed by the `hint`."""
        if not problems:
            return cls(name, "passed", detail, id)
        return cls(name, "failed", f"{ended(some(problems, 8))} {hint}" if hint else some(problems, 8), id)


@dataclass(frozen=True)
class Metric:
    """A named number that is logged with the run, and that `--require` can test."""

    name: str
    value: float
    shown_as: str | None = None
    """Text that the pages show instead of a value that is not a quantity, such as `row 2` for an index."""

    def __post_init__(self) -> None:
        if is_too_large(self.value):
            raise CheckError(f"the metric {self.name} is too large for a 64-bit float.", "report its logarithm.")


def is_too_large(value: float) -> bool:
    """Whether `value` is an integer or a fraction beyond the range of the floats in which metrics are stored."""
    return isinstance(value, Rational) and abs(value) > sys.float_info.max


@dataclass(frozen=True)
class Headline:
    """What a step did, in a few words, such as `Cast to bfloat16`. A version's description starts with these."""

    text: str


@dataclass(frozen=True)
class Note:
    """A sentence for the report. A warning is also shown at the terminal and returned with the result."""

    text: str
    warning: bool = False
    about: str | None = None
    """The path of the entry that the note is about. The note is dropped if a later step removes its tensors."""
    lacks: str | None = None
    """The lower-case name of a missing sidecar that the step would have edited.

    If a file of that name is beside the output, the job warns about it.
    """


@dataclass(frozen=True)
class Picture:
    """A PNG that is logged with the run and shown on the version's page."""

    file_name: str
    png: bytes
    caption: str


@dataclass(frozen=True)
class Watcher:
    verdict: Callable[[], Check | Note | Metric]
    """Called once every output tensor has been read."""
    see: Observer | None = None
    """Called for each chunk of each distinct output tensor, one tensor after another.

    In any format but torch's, that takes a second pass over the tensors.
    """


@dataclass(frozen=True)
class StreamCheck:
    """A check of the output's bytes as they are written. `start` gets the output's tensors by path."""

    name: str
    start: Callable[[dict[str, Tensor]], Watcher]


Finding: TypeAlias = Check | Headline | Metric | Note | Picture | StreamCheck


def start_watchers(findings: Iterable[Finding], tensors: Mapping[str, Tensor]) -> list[Watcher]:
    return [finding.start(dict(tensors)) for finding in findings if isinstance(finding, StreamCheck)]


def observers_of(watchers: Iterable[Watcher]) -> list[Observer]:
    return [watcher.see for watcher in watchers if watcher.see is not None]


def warning(text: str) -> Note:
    return Note(text, warning=True)


def checks_in(findings: Iterable[Finding]) -> list[Check]:
    return [finding for finding in findings if isinstance(finding, Check)]


def failures_in(findings: Iterable[Finding]) -> list[Check]:
    return [check for check in checks_in(findings) if check.outcome == "failed"]


def pictures_in(findings: Iterable[Finding]) -> list[Picture]:
    return [finding for finding in findings if isinstance(finding, Picture)]


def metrics_in(findings: Iterable[Finding]) -> dict[str, float]:
    """The last value of each metric. Counts of `elements.*` add up over the steps that report them."""
    found: dict[str, float] = {}
    for metric in (finding for finding in findings if isinstance(finding, Metric)):
        found[metric.name] = metric.value + (found.get(metric.name, 0) if metric.name.startswith("elements.") else 0)
    return found


def headline_in(findings: Iterable[Finding]) -> str:
    first, *rest = [finding.text for finding in findings if isinstance(finding, Headline)] or [""]
    return "; ".join([first, *(text[:1].lower() + text[1:] for text in rest)])


def notes_in(findings: Iterable[Finding], *, warnings: bool) -> list[str]:
    texts = (finding.text for finding in findings if isinstance(finding, Note) and finding.warning == warnings)
    return list(dict.fromkeys(texts))


def require_passed(checks: Sequence[Check], heading: str, hint: str | None = None, run_id: str | None = None) -> None:
    if failures := [f"{check.name}: {ended(check.detail)}" for check in checks if check.outcome == "failed"]:
        ids = dict.fromkeys(check.id for check in checks if check.outcome == "failed")
        if flags := " ".join(f"--accept {word}" for word in ids if word):
            hint = f"{hint or ''} If you mean to go ahead regardless, add {flags} (in a file, `accept:`).".lstrip()
        error = CheckError(listed(heading, failures), hint)
        error.checks, error.run_id = tuple(checks), run_id
        raise error
