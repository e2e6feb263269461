"""Files on this machine."""

import ctypes
import errno
import os
import re
import shutil
import stat
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from weakref import WeakSet

from modelops.base.errors import InputError, MissingError, ModelopsError, PermanentError, StoreError
from modelops.base.limits import MIB
from modelops.storage.fence import NO_FENCE, Fence
from modelops.storage.location import Location, safe_path
from modelops.tensors.dtypes import Chunk
from modelops.tensors.streams import Sink, require_range

_STRETCH_BYTES = 64 * MIB
_USER_ERRORS = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR, errno.EEXIST, errno.ENAMETOOLONG, errno.ELOOP)
_held_open: "WeakSet[LocalFile]" = WeakSet()


def os_error(error: OSError, action: str, path: object) -> ModelopsError:
    """Translate an `OSError` from an attempt to `action` (such as "read") the `path` into a modelops error."""
    if error.errno in (errno.ENOSPC, errno.EDQUOT):
        return StoreError(
            f"cannot {action} {path}: the disk is full (no space left).", "free some space and run it again."
        )
    if error.errno == errno.ENOENT and action == "read":
        return MissingError(f"{path} does not exist.", "check the path; a registry version is written NAME@v1.")
    if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
        reason, hint = os.strerror(error.errno).lower(), f"this user needs the right to {action} it."
        return PermanentError(f"cannot {action} {path}: {reason}.", hint)
    kind = InputError if error.errno in _USER_ERRORS else StoreError
    return kind(f"cannot {action} {path}: {(error.strerror or str(error)).lower()}.")


@contextmanager
def os_errors(action: str, path: object) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise os_error(error, action, path) from error


@contextmanager
def descriptor_of(path: Path) -> Iterator[int]:
    """Open a folder or a file, to sync it or to lock it."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def sync_folder(path: Path) -> None:
    """Make the folder's entries durable, where the file system can."""
    with suppress(OSError), descriptor_of(path) as descriptor:
        os.fsync(descriptor)


def sync_disk(folder: Path) -> None:
    """Make a whole folder durable with one call, where an fsync for each of thousands of files would take seconds."""
    libc = ctypes.CDLL(None, use_errno=True)
    if not hasattr(libc, "syncfs"):
        os.sync()
        return
    with os_errors("write", folder), descriptor_of(folder) as descriptor:
        if libc.syncfs(descriptor):
            raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


class LocalLocation(Location):
    def __init__(self, path: Path, fence: Fence = NO_FENCE) -> None:
        if "\0" in str(path):
            raise InputError(f"{str(path)!r} cannot be a path.")
        self.path, self._fence = Path(os.path.expanduser(path)), fence
        fence.require_inside(os.path.join(os.curdir, self.path))
        self.uri = Path(os.path.abspath(self.path)).as_uri()

    def __str__(self) -> str:
        return str(self.path)

    @property
    def name(self) -> str:
        return os.path.basename(os.path.abspath(self.path))

    def child(self, path: str) -> "LocalLocation":
        return LocalLocation(self.path / safe_path(path), self._fence)

    def files(self) -> dict[str, int] | None:
        with os_errors("read", self.path):
            if not stat.S_ISDIR(self.path.stat().st_mode):
                return None
            found: list[Path] = []
            self._private: list[Path] = []
            for folder, inner, names in os.walk(self.path, onerror=self._skip_private):
                found += [
                    Path(folder, name)
                    for name in (*names, *(name for name in inner if Path(folder, name).is_symlink()))
                ]
            sizes = {
                path.relative_to(self.path).as_posix(): _regular_size(path) for path in sorted(found + self._private)
            }
            self.unlisted = [path for path, size in sizes.items() if size is None]
            links = [path for path in self.unlisted if os.path.islink(self.path / path)]
            self.broken = [path for path in links if not os.path.exists(self.path / path)]
            return {path: size for path, size in sizes.items() if size is not None}

    def beside(self, pattern: re.Pattern[str]) -> list[Location]:
        found: list[Location] = []
        with os_errors("read", self.path), suppress(PermissionError), os.scandir(self.path.parent) as entries:
            for entry in entries:
                if pattern.fullmatch(entry.name) and entry.is_file():
                    with suppress(InputError):  # it is outside the fence
                        found.append(LocalLocation(Path(entry.path), self._fence))
        return found

    def _skip_private(self, error: OSError) -> None:
        """Skip a sub-folder that this user may not read. Any other error is raised, so that no files seem absent."""
        if not isinstance(error, PermissionError) or Path(error.filename) == self.path:
            raise error
        self._private.append(Path(error.filename))

    def open(self) -> "LocalFile":
        return LocalFile(self.path, may_reopen=True)

    @contextmanager
    def create(self, size: int = 0) -> Iterator[Sink]:
        with os_errors("write", self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o666)
        sink = _LocalSink(descriptor, self.path)
        try:
            yield sink
            sink.finish()
        except BaseException:
            self.path.unlink(missing_ok=True)
            raise
        finally:
            sink.close()
        sync_folder(self.path.parent)

    def put(self, file: Path) -> None:
        with os_errors("write", self.path):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, self.path)

    def sync(self) -> None:
        sync_disk(self.path)

    def remove(self) -> None:
        if self.path.exists():
            with os_errors("delete", self.path):
                shutil.rmtree(self.path)


def _regular_size(path: Path) -> int | None:
    """Return a regular file's size, or None for anything else, such as a broken link."""
    try:
        status = path.stat()
    except OSError as error:
        if error.errno in (*_USER_ERRORS, errno.EACCES):
            return None
        raise
    return status.st_size if stat.S_ISREG(status.st_mode) else None


class LocalFile:
    """A regular file, which must not change while it is being read.

    A model may have more files than a process can hold open. Once a quarter of that limit is taken, a further file
    that `may_reopen` is opened anew for each read. A temporary copy may not, since it is deleted once it is open.
    """

    identity = None

    def __init__(self, path: Path, name: str | None = None, *, may_reopen: bool = False) -> None:
        self.name = name or str(path)
        with os_errors("read", self.name):
            if not stat.S_ISREG(path.stat().st_mode):
                raise InputError(f"{self.name} is not a regular file.")
            self._path, self._file = path.absolute(), path.open("rb", buffering=0)
        self._stamp = _stamp(self._file.fileno())
        self.size = self._stamp[0]
        if may_reopen and len(_held_open) >= os.sysconf("SC_OPEN_MAX") // 4:
            self._file.close()
        else:
            _held_open.add(self)

    def read(self, offset: int, length: int) -> Chunk:
        require_range(self, offset, length)
        try:
            if not self._file.closed:
                return self._read(self._file.fileno(), offset, length)
            with self._path.open("rb", buffering=0) as file:
                return self._read(file.fileno(), offset, length)
        except FileNotFoundError:
            raise self._changed() from None
        except OSError as error:
            raise os_error(error, "read", self.name) from error

    def close(self) -> None:
        self._file.close()
        _held_open.discard(self)

    def _read(self, descriptor: int, offset: int, length: int) -> Chunk:
        content = os.pread(descriptor, length, offset)
        if len(content) != length or _stamp(descriptor) != self._stamp:
            raise self._changed()
        return content

    def _changed(self) -> StoreError:
        return StoreError(
            f"{self.name} changed while it was being read.", "run it again once nothing is writing to it."
        )


def _stamp(descriptor: int) -> tuple[int, int, int]:
    status = os.fstat(descriptor)
    return status.st_size, status.st_mtime_ns, status.st_ino


@cache
def _syncers(process: int) -> ThreadPoolExecutor:
    """The threads that wait for the disk. A new one for each file would cost memory, in the allocator's arenas.

    There is a pool for each `process`, since a forked child inherits none of its parent's threads.
    """
    return ThreadPoolExecutor(thread_name_prefix="modelops-sync")


class _LocalSink:
    """Writes a file, and syncs one stretch of it while the next is written, so that the last sync is short."""

    def __init__(self, descriptor: int, path: Path) -> None:
        self._descriptor, self._path = descriptor, path
        self._small = bytearray()
        self._written = self._synced = 0
        self._syncing: Future[None] | None = None

    def write(self, chunk: Chunk) -> None:
        if len(self._small) + len(chunk) < MIB:
            self._small += chunk
        else:
            self._flush()
            self._write(chunk)

    def finish(self) -> None:
        self._flush()
        self._await_sync()
        self._sync(self._written)

    def close(self) -> None:
        wait(filter(None, [self._syncing]))
        os.close(self._descriptor)

    def _flush(self) -> None:
        pending, self._small = self._small, bytearray()
        self._write(memoryview(pending))

    def _write(self, chunk: Chunk) -> None:
        rest = memoryview(chunk)
        with os_errors("write", self._path):
            while rest:
                rest = rest[os.write(self._descriptor, rest) :]
        self._written += len(chunk)
        if self._written - self._synced >= _STRETCH_BYTES:
            self._await_sync()
            self._syncing, self._synced = _syncers(os.getpid()).submit(self._sync, self._written), self._written

    def _await_sync(self) -> None:
        # Linux reports a failed write to one sync only, so no sync's result may be missed.
        if self._syncing is not None:
            self._syncing.result()

    def _sync(self, size: int) -> None:
        with os_errors("write", self._path):
            os.fsync(self._descriptor)
        # Dropped from the cache, the same few pages serve a file of any size, so that it pushes nothing else out.
        if size >= _STRETCH_BYTES and hasattr(os, "posix_fadvise"):
            with suppress(OSError):  # it is only advice
                os.posix_fadvise(self._descriptor, 0, size, os.POSIX_FADV_DONTNEED)
