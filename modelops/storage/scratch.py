"""Temporary folders that do not outlive their process for long."""

import fcntl
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from modelops.storage.local import descriptor_of, os_errors

_PREFIX = ".modelops-tmp-"
_OURS = re.compile(r"(^|/)(\.modelops-(tmp|replaced)-[^/]*|\.[^/]*\.[0-9a-f]{8}\.replaced)/")


def is_scratch(path: str) -> bool:
    """Whether a relative path is in a scratch folder, or in one that holds what an output is replacing."""
    return _OURS.search(path) is not None


@contextmanager
def locked(folder: Path, *, wait: bool = True) -> Iterator[None]:
    """Hold a folder's lock. The system releases it when the process ends, however that happens."""
    with descriptor_of(folder) as descriptor:
        fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield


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
        # Until the folder is locked, another process may think that it is abandoned and delete it.
        with suppress(FileNotFoundError):
            descriptor = os.open(folder, os.O_RDONLY)
            with suppress(OSError):  # without locks, `sweep_scratch` deletes nothing either
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            if folder.exists():
                return folder, descriptor
            os.close(descriptor)
