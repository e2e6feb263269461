"""Publishing local files: they are built out of sight, and take their place only once they are whole and on disk."""

import hashlib
import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from modelops.base.errors import InputError
from modelops.storage.atomic import move_into_place, turn_at, turn_in
from modelops.storage.local import os_errors, sync_disk, sync_folder
from modelops.storage.scratch import scratch_folder

_SET_ASIDE = ".modelops-replaced-"


@dataclass(frozen=True)
class Staged:
    """A folder of new files that are meant for `target`.

    Each way of publishing them takes a function that looks at what is in the way. It is called while other writers
    are locked out, so that what it saw still holds.
    """

    path: Path
    target: Path

    def replace_target(self, is_due: Callable[[], bool]) -> bool:
        """Swap the whole folder for the target in one step if `is_due`, and return whether it was."""
        sync_disk(self.path)
        with turn_at(self.target):
            if not is_due():
                return False
            with _uninterrupted():
                move_into_place(self.path, self.target, overwrite=True)
        return True

    def add_to_target(self, arriving: Sequence[str], displaced: Callable[[], Sequence[str]]) -> Sequence[str]:
        """Move the files at these paths into the target, in place of those that `displaced` lists, and return those.

        The files must be on disk already, and both lists must start with the weights. The old weights then leave first
        and the new ones arrive last, so a process that is killed in between leaves nothing that loads.
        """
        with turn_in(self.target):
            leaving = displaced()
            with _uninterrupted(), os_errors("write", self.target):
                if len(arriving) == 1 and set(leaving) <= set(arriving):
                    move_into_place(self.path / arriving[0], self.target / arriving[0], overwrite=bool(leaving))
                else:
                    self._swap_files(arriving, leaving)
        return leaving

    def _swap_files(self, arriving: Sequence[str], leaving: Sequence[str]) -> None:
        # No scratch folder, which would be swept away after a kill: only a rerun that succeeds deletes what is here.
        kept = self.target / (_SET_ASIDE + hashlib.sha256(repr(sorted(arriving)).encode()).hexdigest()[:8])
        kept.mkdir(exist_ok=True)
        aside = Path(tempfile.mkdtemp(dir=kept))
        for path in set(arriving).intersection(leaving):
            with suppress(FileNotFoundError):  # a link to nothing
                shutil.copymode(self.target / path, self.path / path)
        moves = [(self.target / path, aside / path) for path in leaving]
        moves += [(self.path / path, self.target / path) for path in reversed(arriving)]
        done = []
        try:
            for old, new in moves:
                new.parent.mkdir(parents=True, exist_ok=True)
                shutil.move(old, new)  # a linked sub-folder may be on another disk
                done.append((old, new))
            for folder in {path.parent for move in moves for path in move}:
                sync_folder(folder)
        except BaseException:
            for old, new in reversed(done):
                shutil.move(new, old)
            shutil.rmtree(aside)
            _remove_empty(self.target, [f"{kept.name}/{aside.name}", *arriving])
            raise
        shutil.rmtree(kept)
        _remove_empty(self.target, leaving)


@contextmanager
def staged_for(target: Path, *, inside: bool = False) -> Iterator[Staged]:
    """An empty folder on the disk of the folder `target`: beside it, or `inside` it if it is to be added to.

    If `target` is a link, the folder that it points to is meant.
    """
    target = Path(os.path.realpath(target))
    with scratch_folder(target if inside else target.parent) as scratch:
        with os_errors("write", target):
            (path := scratch / "new").mkdir()
        yield Staged(path, target)


def folder_in_the_way(path: Path) -> Path | None:
    """The folder at `path`, or None if there is nothing. Anything that a new folder cannot replace is refused."""
    target = Path(os.path.realpath(path))
    with os_errors("write", path):
        if not target.exists():
            return None
        if not target.is_dir():
            raise InputError(f"{path} is a file, where a folder is to be written.", "choose another output.")
        if Path.cwd().is_relative_to(target) or target.is_mount():
            raise InputError(
                f"{path} holds the working folder, or is a mount point, so it is not replaced as a whole.",
                "name a new folder.",
            )
    return target


def was_interrupted(folder: Path) -> bool:
    """Whether a process was killed while it swapped files in `folder`, which may then hold parts of two models."""
    return any(folder.glob(f"{_SET_ASIDE}*"))


def _remove_empty(target: Path, paths: Sequence[str]) -> None:
    for folder in sorted({parent for path in paths for parent in Path(path).parents[:-1]}, reverse=True):
        with suppress(OSError):
            (target / folder).rmdir()


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Make Ctrl-C and SIGTERM wait for the block to end. Python lets only the main thread do so."""
    is_main = threading.current_thread() is threading.main_thread()
    numbers = [number for number in (signal.SIGINT, signal.SIGTERM) if is_main and signal.getsignal(number) is not None]
    waiting: list[int] = []
    handlers = {number: signal.signal(number, lambda received, _: waiting.append(received)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for received in waiting:
            signal.raise_signal(received)
