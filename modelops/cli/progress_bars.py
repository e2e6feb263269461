"""Progress on stderr: a bar on a terminal, and an occasional line in a log."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from modelops.core.progress import Advance, Unit

_SECONDS_BETWEEN_LINES = 10


@contextmanager
def show_progress(label: str, total: int, unit: Unit) -> Iterator[Advance]:
    # Work that ends in a blink shows nothing.
    is_long = total == 0 or total > (50_000_000 if unit == "bytes" else 1)
    with (_bar if is_long and sys.stderr.isatty() else _lines)(label, total, unit) as advance:
        yield advance


@contextmanager
def _bar(label: str, total: int, unit: Unit) -> Iterator[Advance]:
    from rich import console, progress

    amount = (
        [progress.DownloadColumn(), progress.TransferSpeedColumn()]
        if unit == "bytes"
        else [progress.MofNCompleteColumn()]
    )
    parts = [
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        *amount,
        progress.TimeRemainingColumn(),
    ]
    with progress.Progress(*parts, console=console.Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=total or None)
        yield lambda amount: bar.advance(task, amount)


@contextmanager
def _lines(label: str, total: int, unit: Unit) -> Iterator[Advance]:
    done, last = 0, time.monotonic()

    def advance(amount: int) -> None:
        nonlocal done, last
        done += amount
        if total and time.monotonic() - last > _SECONDS_BETWEEN_LINES:
            last = time.monotonic()
            print(f"{label}: {done / total:.0%}", file=sys.stderr, flush=True)

    yield advance
