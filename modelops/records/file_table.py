"""The file table: a hash for every byte that a version stores."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from modelops.tensors.dtypes import Chunk
from modelops.tensors.streams import ByteSource, Sink, read_chunks


@dataclass(frozen=True)
class StoredFile:
    size: int
    sha256: str
    """The SHA-256 of all of the file's bytes outside `tensor_spans`."""
    tensor_spans: tuple[tuple[int, int], ...] = ()
    """The offset and length of each run of tensor data. The manifest's hashes of the tensors cover those bytes."""

    @classmethod
    def of(cls, content: bytes) -> "StoredFile":
        return cls(len(content), hashlib.sha256(content).hexdigest())

    def matches(self, file: ByteSource) -> bool:
        """Whether `file` has this size and, outside the tensor spans, these bytes."""
        if file.size != self.size:
            return False
        sha256, start = hashlib.sha256(), 0
        for offset, length in (*self.tensor_spans, (self.size, 0)):
            for chunk in read_chunks(file, start, offset - start):
                sha256.update(chunk)
            start = offset + length
        return sha256.hexdigest() == self.sha256


def size_problems(expected: Mapping[str, int | None], found: Mapping[str, int]) -> list[str]:
    """Describe each expected file that is missing from `found` or has the wrong size. None allows any size."""
    return [
        f"file {path} has {found[path]:,} bytes, not {size:,}" if path in found else f"file {path} is missing"
        for path, size in expected.items()
        if path not in found or size not in (None, found[path])
    ]


class TallyingSink:
    """A sink that forwards a file's bytes and builds its `StoredFile`, without hashing tensor data a second time."""

    def __init__(self, sink: Sink) -> None:
        self.size = 0
        self._sink, self._sha256 = sink, hashlib.sha256()
        self._spans: list[tuple[int, int]] = []
        self._is_in_tensor = False

    def write(self, chunk: Chunk) -> int | None:
        self._sink.write(chunk)
        if not self._is_in_tensor:
            self._sha256.update(chunk)
        self.size += len(chunk)
        return None

    @contextmanager
    def tensor_data(self) -> Iterator[None]:
        """Mark the bytes written inside the `with` block as one tensor's data."""
        start, self._is_in_tensor = self.size, True
        yield
        self._spans.append((start, self.size - start))
        self._is_in_tensor = False

    def entry(self) -> StoredFile:
        return StoredFile(self.size, self._sha256.hexdigest(), tuple(self._spans))
