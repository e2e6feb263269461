"""Moving a finished export, which may be thousands of small files, to a run's artifacts."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from modelops.core.limits import MIB
from modelops.core.progress import track
from modelops.core.streams import read_chunks
from modelops.exports.files import sync_disk
from modelops.registry.artifacts import RepositoryLocation
from modelops.storage.local import LocalFile, LocalLocation, os_errors
from modelops.storage.location import Location

_SMALL_BYTES = 8 * MIB


def upload(folder: Path, target: Location) -> None:
    if isinstance(target, RepositoryLocation):
        target.upload(folder)
        return
    sizes = LocalLocation(folder).files() or {}

    def send(path: str) -> int:
        place = target.child(path)
        if isinstance(place, LocalLocation):
            with os_errors("write", place):
                place.path.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(folder / path, place.path)
        else:
            with closing(LocalFile(folder / path)) as file, place.create() as sink:
                for chunk in read_chunks(file):
                    sink.write(chunk)
        return sizes[path]

    # Storage sends a large file in several parts at once, and holds each in memory.
    pool = ThreadPoolExecutor(16 if max(sizes.values()) < _SMALL_BYTES else 4)
    try:
        with track("Uploading", sum(sizes.values())) as advance:
            for size in pool.map(send, sizes):
                advance(size)
    finally:
        pool.shutdown(cancel_futures=True)
    if isinstance(target, LocalLocation):
        sync_disk(target.path)
