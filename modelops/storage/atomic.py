"""Moving a finished file or folder into place atomically, so that it is never lost or seen half written."""

import ctypes
import errno
import hashlib
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from modelops.base.errors import InputError
from modelops.base.text import some
from modelops.storage.local import os_errors, sync_folder
from modelops.storage.scratch import locked

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def refuse_existing(paths: Iterable[Path], overwrite: bool) -> None:
    existing = [path for path in paths if os.path.lexists(path)]
    if folders := [path for path in existing if path.is_dir()]:
        raise InputError(f"{some(folders)} is a folder, where a file is to be written.", "name the file itself.")
    if existing and not overwrite:
        verb = "exists" if len(existing) == 1 else "exist"
        raise InputError(f"{some(existing)} already {verb}.", "pass --overwrite to replace, or choose another output.")


def move_into_place(staged: Path, target: Path, overwrite: bool) -> None:
    """Move the file or folder at `staged` to `target`.

    Without `overwrite`, an existing target is kept, even one that has only just appeared. To move a folder, call this
    inside `turn_at(target)`. The folder that it replaces is left at `staged`.
    """
    with os_errors("write", target):
        target.parent.mkdir(parents=True, exist_ok=True)
        if overwrite and target.exists():
            shutil.copymode(target, staged)
            (_swap_folders if staged.is_dir() else os.replace)(staged, target)
        elif overwrite or staged.is_dir():
            staged.rename(target)
        else:
            _link(staged, target)
    sync_folder(target.parent)


@contextmanager
def turn_at(target: Path) -> Iterator[None]:
    """Lock out other writers of the folder `target`, and recover from any interrupted replacement of it."""
    with turn_in(target.parent):
        with os_errors("write", target):
            _finish_swap(target)
        yield


@contextmanager
def turn_in(folder: Path) -> Iterator[None]:
    """Lock out other writers of the files in `folder`."""
    with ExitStack() as stack:
        with suppress(OSError):  # the folder may not exist yet, or its file system may have no locks
            stack.enter_context(locked(folder))
        yield


def _link(staged: Path, target: Path) -> None:
    try:
        os.link(staged, target)
    except OSError as error:
        refuse_existing([target], overwrite=False)
        if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
            raise
        staged.rename(target)  # this file system has no hard links


def _swap_folders(staged: Path, target: Path) -> None:
    if not _exchange(target, staged):
        try:
            target.rename(_set_aside(target))
            staged.rename(target)
            _set_aside(target).rename(staged)
        finally:
            _finish_swap(target)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two folders atomically. Returns False if the system or the file system cannot do that."""
    libc = ctypes.CDLL(None, use_errno=True)
    if not hasattr(libc, "renameat2"):
        return False
    if libc.renameat2(_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second), _RENAME_EXCHANGE) == 0:
        return True
    if (code := ctypes.get_errno()) in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
        return False
    raise OSError(code, os.strerror(code))


def _set_aside(target: Path) -> Path:
    """Return the path that holds the old folder between two renames.

    It is not in a scratch folder, because those are deleted after a process is killed.
    """
    return target.with_name(f".{target.name[:50]}.{hashlib.sha256(os.fsencode(target.name)).hexdigest()[:8]}.replaced")


def _finish_swap(target: Path) -> None:
    if not target.name or not (old := _set_aside(target)).exists():
        return
    if target.exists():
        shutil.rmtree(old)
    else:
        old.rename(target)
