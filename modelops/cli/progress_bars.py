"""Progress on stderr: a bar on a terminal, and an occasional line in a log."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from threading import Event, Thread

from modelops.base.progress import Advance, Unit
from modelops.cli.replies import say

_SECONDS_BEFORE_BAR = 0.4
_SECONDS_BETWEEN_FRAMES = 0.1
_SECONDS_BETWEEN_LINES = 10


@contextmanager
def show_progress(label: str, total: int, unit: Unit) -> Iterator[Advance]:
    done, ended = 0, Event()

    def advance(amount: int) -> None:
        nonlocal done
        done += amount

    show = _draw if sys.stderr.isatty() else _log
    showing = Thread(target=show, args=(label, total, unit, lambda: done, ended), name="modelops-progress", daemon=True)
    showing.start()
    try:
        yield advance
    finally:
        ended.set()
        showing.join()


def _draw(label: str, total: int, unit: Unit, done: Callable[[], int], ended: Event) -> None:
    # Work that ends in a blink shows nothing, and does not wait for rich to be imported.
    if ended.wait(_SECONDS_BEFORE_BAR):
        return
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
    screen = console.Console(stderr=True)
    with progress.Progress(*parts, console=screen, auto_refresh=False, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=total or None, completed=done())
        while not ended.wait(_SECONDS_BETWEEN_FRAMES):
            bar.update(task, completed=done(), refresh=True)


def _log(label: str, total: int, unit: Unit, done: Callable[[], int], ended: Event) -> None:
    while total and not ended.wait(_SECONDS_BETWEEN_LINES):
        say(f"{label}: {done() / total:.0%}", sys.stderr)
