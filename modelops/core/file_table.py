"""The file table: a hash for every byte that a version stores."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass

from modelops.core.dtypes import Chunk
from modelops.core.streams import ByteSource, Sink, read_chunks


@dataclass(frozen=True)
class StoredFile:
    size: int
    sha256: str
    """Of every byte outside `tensor_spans`."""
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
    """The expected files that a listing lacks, or has with another size. None stands for any size."""
    return [
        f"file {path} has {found[path]:,} bytes, not {size:,}" if path in found else f"file {path} is missing"
        for path, size in expected.items()
        if path not in found or size not in (None, found[path])
    ]


class TallyingSink:
    """Passes a file's bytes on, and works out its entry in the table without hashing any tensor a second time."""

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
        """What is written within the block is one tensor's bytes."""
        start, self._is_in_tensor = self.size, True
        yield
        self._spans.append((start, self.size - start))
        self._is_in_tensor = False

    def entry(self) -> StoredFile:
        return StoredFile(self.size, self._sha256.hexdigest(), tuple(self._spans))
