"""Progress of long work. Silent unless a front end installs a display."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar, copy_context
from typing import Literal, TypeAlias

Advance: TypeAlias = Callable[[int], None]
Unit: TypeAlias = Literal["bytes", "items"]
Display: TypeAlias = Callable[[str, int, Unit], AbstractContextManager[Advance]]

display: ContextVar[Display | None] = ContextVar("display", default=None)


def track(label: str, total: int, unit: Unit = "bytes") -> AbstractContextManager[Advance]:
    """Track a task of size `total`. Yields a function to call with each amount of work done."""
    return (display.get() or _silent)(label, total, unit)


@contextmanager
def meanwhile(work: Callable[[], object]) -> Iterator[None]:
    """Run `work` on another thread during the block, and wait for it at the end.

    If the block or the wait is cut short, `work` is stopped at its next report of progress.
    """
    stopped, caller = threading.Event(), copy_context()

    @contextmanager
    def stoppable(label: str, total: int, unit: Unit) -> Iterator[Advance]:
        def advance_or_stop(amount: int) -> None:
            if stopped.is_set():
                raise CancelledError
            advance(amount)

        with (caller.get(display) or _silent)(label, total, unit) as advance:
            yield advance_or_stop

    (context := caller.copy()).run(display.set, stoppable)
    with ThreadPoolExecutor(1, thread_name_prefix="modelops-meanwhile") as pool:
        try:
            running = pool.submit(context.run, work)
            yield
            running.result()
        finally:
            stopped.set()


@contextmanager
def _silent(label: str, total: int, unit: Unit) -> Iterator[Advance]:
    yield lambda amount: None
