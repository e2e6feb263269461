"""Keeping a user's `os.chdir` from changing what a relative path means.

A process has one working folder for all its threads. So it is put back after the user's code has run, and a job that
may run meanwhile makes its paths absolute first.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from modelops.base.refs import FileRef, parse_ref

_LOCK = threading.RLock()
_VISITS: list[tuple[int, str]] = []
"""For each call of a user's code that is under way, its thread and the folder to come back to."""


def actual_folder() -> str:
    try:
        return os.getcwd()
    except FileNotFoundError:  # it has been deleted, which does not matter to absolute paths
        return os.curdir


def callers_folder() -> str:
    """The working folder, regardless of where a user's code in another thread has moved it."""
    with _LOCK:
        is_nested = any(thread == threading.get_ident() for thread, _ in _VISITS)
        return _VISITS[0][1] if _VISITS and not is_nested else actual_folder()


def _return_to(folder: str) -> None:
    """Change to `folder`, unless a user's code in another thread may still rely on the present one."""
    with _LOCK, suppress(OSError):
        if all(thread == threading.get_ident() for thread, _ in _VISITS) and actual_folder() != folder:
            os.chdir(folder)


@contextmanager
def visiting(folder: str | None = None) -> Iterator[None]:
    """Run a user's code, in `folder` if one is given, and undo any change of folder afterwards."""
    with _LOCK:
        _VISITS.append(visit := (threading.get_ident(), callers_folder()))
    try:
        if folder is not None:
            with suppress(OSError):
                os.chdir(folder)
        yield
    finally:
        with _LOCK:
            _VISITS.remove(visit)
            _return_to(visit[1])


@dataclass(frozen=True)
class Anchor:
    """The folder that a call's relative paths start from. With None, they stay as they were typed."""

    folder: str | None
    _typed: dict[str, str] = field(default_factory=dict)

    def path(self, given: str | os.PathLike[str]) -> str | os.PathLike[str]:
        text = os.fspath(given)
        if self.folder is None or not text.strip() or "://" in text or text.startswith("file:"):
            return given
        typed = Path(os.path.expanduser(text))
        self._typed[str(self.folder / typed)] = str(typed)
        return self.folder / typed

    def ref(self, given: str | os.PathLike[str]) -> str | os.PathLike[str]:
        parsed = parse_ref(given) if self.folder else None
        return self.path(parsed.uri) if isinstance(parsed, FileRef) else given

    def as_typed(self, path: str | Path) -> str:
        """A path that `path` or `ref` returned, in the form in which it was given."""
        return self._typed.get(str(path), str(path))


@contextmanager
def anchored(*, runs_own_code: bool) -> Iterator[Anchor]:
    """The anchor for one call. A lone job without a user's code needs none, so its messages show paths as typed."""
    with _LOCK:
        is_alone = not _VISITS and threading.current_thread() is threading.main_thread()
        folder = callers_folder()
    try:
        yield Anchor(folder if runs_own_code or not is_alone else None)
    finally:
        if runs_own_code:  # a step's lazy tensors are computed outside any visit
            _return_to(folder)
