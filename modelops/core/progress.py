"""Progress of long work. Silent unless a front end installs a display."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from typing import Literal, TypeAlias

Advance: TypeAlias = Callable[[int], None]
Unit: TypeAlias = Literal["bytes", "items"]
Display: TypeAlias = Callable[[str, int, Unit], AbstractContextManager[Advance]]

display: ContextVar[Display | None] = ContextVar("display", default=None)


@contextmanager
def track(label: str, total: int, unit: Unit = "bytes") -> Iterator[Advance]:
    """Track a task of size `total`. Yields a function to call with each amount of work done."""
    show = display.get()
    if show is None:
        yield lambda amount: None
    else:
        with show(label, total, unit) as advance:
            yield advance
