"""Steps as they are asked for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class Call:
    """A step as someone asked for it, not yet checked."""

    step: str
    params: Mapping[str, Any] = field(default_factory=dict)
    where: str = ""
    """Where the step was asked for, such as `release.yaml, line 4`. It is used in messages."""
    optional: bool = False
    reverse: bool = False
    """Whether to undo what the step does with `params`. It is planned and recorded as a plain step that does so."""
    to: str | None = None
    """The layout of a declared family that this call, with those beside it, leads to."""


def reversed_calls(calls: Sequence[Call]) -> tuple[Call, ...]:
    """The calls that undo `calls`."""
    return tuple(replace(call, reverse=not call.reverse) for call in reversed(calls))
