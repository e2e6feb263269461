"""Writing an export's files, and hashing them, while the next ones are being made."""

import hashlib
import os
from collections import deque
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TypeAlias

from modelops.base.limits import MIB
from modelops.storage.local import os_errors
from modelops.tensors.dtypes import Chunk

Piece: TypeAlias = Chunk | int
"""Bytes to write, or a count of zero bytes. Zeros become a hole in the file, so padding costs no memory or writes."""

_THREADS = 2
_ZEROS = memoryview(bytes(MIB))


class FileWriter:
    """Fills a new folder. Nothing is durable until `sync_disk` has been called."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._pool = ThreadPoolExecutor(_THREADS, thread_name_prefix="modelops-export")
        self._pending: deque[tuple[str, Future[str]]] = deque()
        self._digests: dict[str, str] = {}
        self._parents: set[Path] = set()

    def add(self, path: str, pieces: Sequence[Piece]) -> None:
        target = self._folder / path
        if target.parent not in self._parents:
            with os_errors("write", target):
                target.parent.mkdir(parents=True, exist_ok=True)
            self._parents.add(target.parent)
        self._collect(leave=_THREADS)
        self._pending.append((path, self._pool.submit(_write, target, pieces)))

    def digests(self) -> dict[str, str]:
        """Wait for the files so far, and give the SHA-256 of each."""
        self._collect(leave=0)
        return dict(self._digests)

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)

    def _collect(self, leave: int) -> None:
        while len(self._pending) > leave:
            path, writing = self._pending.popleft()
            self._digests[path] = writing.result()


def _write(path: Path, pieces: Sequence[Piece]) -> str:
    sha256 = hashlib.sha256()
    with os_errors("write", path), path.open("xb") as file:
        for piece in pieces:
            if isinstance(piece, int):
                file.seek(piece, os.SEEK_CUR)
                for start in range(0, piece, MIB):
                    sha256.update(_ZEROS[: piece - start])
            else:
                file.write(piece)
                sha256.update(piece)
        if file.tell() and isinstance(pieces[-1], int):
            file.truncate()
    return sha256.hexdigest()
