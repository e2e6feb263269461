"""The interface that every kind of storage implements."""

import re
import shutil
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractContextManager, closing
from pathlib import Path
from typing import Protocol

from modelops.base.errors import InputError
from modelops.base.limits import CHUNK_BYTES
from modelops.tensors.streams import ByteSource, Sink, read_chunks


class OpenFile(ByteSource, Protocol):
    @property
    def identity(self) -> str | None:
        """The storage's own identifier for these exact bytes, such as an ETag, or None if it has none."""

    def close(self) -> None: ...


class Location(ABC):
    """A file or a folder, which may not exist yet."""

    uri: str
    """The location's URI without credentials, which is safe to show and to store."""

    unlisted: Sequence[str] = ()
    """The paths that the last call of `files` skipped: links to folders, broken links, and anything unreadable."""
    broken: Sequence[str] = ()
    """Those of `unlisted` that are links to nothing."""

    def __str__(self) -> str:
        return self.uri

    @property
    def is_streamed(self) -> bool:
        """Whether to write here with `create`. Any other storage takes only finished files, through `put`."""
        return True

    @property
    def name(self) -> str:
        return self.uri.rstrip("/").rpartition("/")[2]

    @abstractmethod
    def child(self, path: str) -> "Location":
        """Return the location at the relative `path`, which must pass `safe_path`."""

    @abstractmethod
    def files(self) -> dict[str, int] | None:
        """The size of each file below this folder by relative path, or None if this is a file."""

    @abstractmethod
    def open(self) -> OpenFile: ...

    def beside(self, pattern: re.Pattern[str]) -> "list[Location] | None":
        """The files in this file's folder whose names match, or None if this storage cannot tell cheaply."""
        return None

    def create(self, size: int = 0) -> AbstractContextManager[Sink]:
        """Open this file for writing. It is durable once the `with` block ends, and is removed if the block fails.

        `size` is an upper bound on the bytes to write, not counting a checkpoint's structure. It sets the part size of
        an upload.
        """
        raise InputError(f"modelops cannot write to {self}.")

    def put(self, file: Path) -> None:
        """Make this a copy of a local file. It is durable once its folder's `sync` has been called."""
        with file.open("rb") as source, self.create(file.stat().st_size) as sink:
            shutil.copyfileobj(source, sink, CHUNK_BYTES)

    def sync(self) -> None:  # noqa: B027 (only a local disk needs it)
        """Wait until the files that were put below this folder are durable."""

    def abort_uploads(self) -> None:  # noqa: B027 (only object storage has any)
        """Cancel those unfinished uploads below this folder that the storage lets us see."""

    def upload_sizes(self) -> list[int]:
        """Return the bytes uploaded so far by each upload that `abort_uploads` would cancel."""
        return []

    def remove(self) -> None:
        """Delete this folder and everything in it."""
        raise InputError(f"modelops cannot delete {self}.")

    def read_bytes(self, limit: int) -> bytes:
        with closing(self.open()) as file:
            if file.size > limit:
                raise InputError(f"{self} has {file.size:,} bytes, and the limit for such a file is {limit:,}.")
            return b"".join(read_chunks(file))

    def write_bytes(self, content: bytes) -> None:
        with self.create(len(content)) as sink:
            sink.write(content)


def safe_path(path: str) -> str:
    """Refuse a relative path that could lead out of its folder."""
    if "\0" in path or any(part in ("", ".", "..") for part in path.replace("\\", "/").split("/")):
        raise InputError(f"{path!r} is not a plain path inside its folder.")
    return path
