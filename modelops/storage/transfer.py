"""Copying a file, and uploading a folder."""

import hashlib
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

from modelops.base.errors import MissingError, StoreError, listed
from modelops.base.limits import MIB
from modelops.base.progress import track
from modelops.base.text import ended
from modelops.records.file_table import size_problems
from modelops.storage.local import LocalLocation
from modelops.storage.location import Location
from modelops.storage.names import EscapedNames
from modelops.storage.scratch import scratch_folder
from modelops.tensors.dtypes import Chunk
from modelops.tensors.streams import ByteSource, Sink, ahead, read_chunks

_SMALL_BYTES = 8 * MIB


def copy_file(file: ByteSource, sink: Sink | None, label: str) -> str:
    """Pass a file's bytes to `sink`, and return their SHA-256."""
    sha256 = hashlib.sha256()

    def hashed() -> Iterator[Chunk]:
        for chunk in read_chunks(file):
            sha256.update(chunk)
            yield chunk

    # Two threads share the work. When there is writing to do, the one that reads also hashes.
    source, consume = (read_chunks(file), sha256.update) if sink is None else (hashed(), sink.write)
    with track(label, file.size) as advance, closing(ahead(source)) as chunks:
        for chunk in chunks:
            consume(chunk)
            advance(len(chunk))
    return sha256.hexdigest()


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
