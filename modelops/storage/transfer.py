"""Copying a file, and uploading a folder."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

from modelops.base.errors import MissingError, StoreError, listed
from modelops.base.limits import MIB
from modelops.base.progress import track
from modelops.base.text import ended
from modelops.records.file_table import StoredFile, size_problems
from modelops.storage.local import LocalLocation
from modelops.storage.location import Location
from modelops.storage.names import EscapedNames
from modelops.storage.scratch import scratch_folder
from modelops.tensors.dtypes import Chunk
from modelops.tensors.streams import ByteSource, Sink, ahead, read_chunks

_SMALL_BYTES = 8 * MIB


def sha256_of(file: ByteSource, label: str = "Hashing") -> str:
    sha256 = hashlib.sha256()
    with track(label, file.size) as advance, closing(ahead(read_chunks(file))) as chunks:
        for chunk in chunks:
            sha256.update(chunk)
            advance(len(chunk))
    return sha256.hexdigest()


def copy_in_spans(
    file: ByteSource, sink: Sink, spans: Sequence[tuple[int, int]], label: str = "Copying"
) -> tuple[StoredFile, list[str]]:
    """Pass a file's bytes to `sink`, hashing each once. Returns its entry for a file table, and each span's SHA-256."""
    around, within = hashlib.sha256(), [hashlib.sha256() for _ in spans]

    def hashed() -> Iterator[Chunk]:
        start = 0
        for (offset, length), own in zip((*spans, (file.size, 0)), (*within, around), strict=True):
            for sha256, begin, end in ((around, start, offset), (own, offset, offset + length)):
                for chunk in read_chunks(file, begin, end - begin):
                    sha256.update(chunk)
                    yield chunk
            start = offset + length

    # Two threads share the work: one reads and hashes, and the other writes.
    with track(label, file.size) as advance, closing(ahead(hashed())) as chunks:
        for chunk in chunks:
            sink.write(chunk)
            advance(len(chunk))
    return StoredFile(file.size, around.hexdigest(), tuple(spans)), [sha256.hexdigest() for sha256 in within]


@contextmanager
def staging(target: Location) -> Iterator[Location]:
    """Yield a folder to write into and read back from: `target` if it can be streamed to, or else a scratch folder.

    Pass the folder to `upload_folder` when it is complete.
    """
    if target.is_streamed:
        yield target
    else:
        with scratch_folder() as folder:
            yield LocalLocation(folder)


def upload_files(files: Mapping[str, bytes], target: Location) -> None:
    """Store small files, such as a run's report. A name that MLflow cannot carry is escaped."""
    target = EscapedNames(target)
    with staging(target) as folder:
        for path, content in files.items():
            folder.child(path).write_bytes(content)
        upload_folder(folder, target, {path: len(content) for path, content in files.items()})


def upload_folder(folder: Location, target: Location, sizes: Mapping[str, int]) -> None:
    """Copy these files of `folder` to `target`, unless they were written there, and check that they all arrived."""
    if folder is not target:
        assert isinstance(folder, LocalLocation)
        _send(folder, target, sizes)
    try:
        found = target.files() or {}
    except MissingError:
        found = {}
    if problems := size_problems(sizes, found):
        raise StoreError(
            listed(f"the upload to {target} did not arrive whole", map(ended, problems)),
            "run it again.",
        )


def _send(folder: LocalLocation, target: Location, sizes: Mapping[str, int]) -> None:
    def send(path: str) -> int:
        target.child(path).put(folder.path / path)
        return sizes[path]

    # A large file is uploaded in several parts at once, each held in memory, so fewer files go in parallel.
    pool = ThreadPoolExecutor(8 if max(sizes.values(), default=0) < _SMALL_BYTES else 4)
    try:
        with track("Uploading", sum(sizes.values())) as advance:
            for size in pool.map(send, sizes):
                advance(size)
    finally:
        pool.shutdown(cancel_futures=True)
    target.sync()
