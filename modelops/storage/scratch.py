"""Temporary folders that do not outlive their process for long, and moving finished files out of them."""

import errno
import fcntl
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from modelops.core.errors import InputError
from modelops.core.text import some
from modelops.storage.local import os_errors, sync_folder

_PREFIX = ".modelops-tmp-"


@contextmanager
def locked(folder: Path, *, wait: bool = True) -> Iterator[None]:
    """Hold a folder's lock. The system releases it when the process ends, however that happens."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield
    finally:
        os.close(descriptor)


def sweep_scratch(parent: Path | None = None) -> None:
    """Delete the scratch folders of processes that were killed."""
    for folder in (parent or Path(tempfile.gettempdir())).glob(f"{_PREFIX}*"):
        with suppress(OSError), locked(folder, wait=False):
            shutil.rmtree(folder)


@contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """A new folder in `parent`, or in the system's temporary folder, that is deleted when the block ends."""
    with os_errors("write to", parent or tempfile.gettempdir()):
        if parent is not None:
            parent.mkdir(parents=True, exist_ok=True)
        sweep_scratch(parent)
        folder, descriptor = _new_locked_folder(parent)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        os.close(descriptor)


def _new_locked_folder(parent: Path | None) -> tuple[Path, int]:
    while True:
        folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
        # Until it is locked, another process may take it for abandoned and sweep it away.
        with suppress(FileNotFoundError):
            descriptor = os.open(folder, os.O_RDONLY)
            with suppress(OSError):  # a file system without locks is never swept either
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            if folder.exists():
                return folder, descriptor
            os.close(descriptor)


def refuse_existing(paths: Iterable[Path], overwrite: bool) -> None:
    existing = [path for path in paths if os.path.lexists(path)]
    if folders := [path for path in existing if path.is_dir()]:
        raise InputError(f"{some(folders)} is a folder, where a file is to be written.", "name the file itself.")
    if existing and not overwrite:
        verb = "exists" if len(existing) == 1 else "exist"
        raise InputError(f"{some(existing)} already {verb}.", "pass --overwrite to replace, or choose another output.")


def move_into_place(staged: Path, target: Path, overwrite: bool) -> None:
    """Rename a finished file, atomically. Without `overwrite`, even a file that has just appeared is kept."""
    with os_errors("write", target):
        target.parent.mkdir(parents=True, exist_ok=True)
        if overwrite:
            with suppress(FileNotFoundError):
                shutil.copymode(target, staged)
            staged.replace(target)
        else:
            try:
                os.link(staged, target)
            except OSError as error:
                refuse_existing([target], overwrite)
                if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
                    raise
                staged.rename(target)  # this file system has no hard links
    sync_folder(target.parent)
