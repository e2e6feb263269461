"""The bytes behind a tensor, which are read only when asked for."""

import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache

from modelops.base.errors import CheckError
from modelops.base.limits import CHUNK_BYTES, KIB
from modelops.base.step_errors import blaming, running_step
from modelops.tensors.dtypes import Chunk, DType

_WORTH_A_THREAD = 256 * KIB


@cache
def _hashers(process: int) -> ThreadPoolExecutor:
    """Return the hashing threads of one process. A forked child has none of its parent's threads."""
    return ThreadPoolExecutor(2, thread_name_prefix="modelops-hash")


@dataclass(frozen=True, slots=True)
class Facts:
    """What one complete read of a tensor shows: its hash, and how many elements are NaN or infinite."""

    sha256: str
    non_finite: int


class Data(ABC):
    """A tensor's bytes, in C order. Tensors that hold the same `Data` object are tied.

    Every complete read also hashes the bytes and counts non-finite values, so `facts` needs no second pass.
    """

    has_crc = False
    """Whether reading it checks a CRC that its file recorded."""

    def __init__(self, dtype: DType, size: int, position: int) -> None:
        self.dtype = dtype
        self.size = size
        self.position = position
        """The offset in the source file at which reading starts. Sorting by it reads the file front to back."""
        self.seen: Facts | None = None

    @abstractmethod
    def produce(self) -> Iterable[Chunk]:
        """The bytes, in pieces that each hold whole elements."""

    def between(self, start: int, stop: int) -> Iterable[Chunk] | None:
        """A range of the bytes, or None if it cannot be had without producing all that comes before it."""
        return None

    def chunks(self) -> Iterator[Chunk]:
        sha256, non_finite, size = hashlib.sha256(), 0, 0
        hashing: Future[None] | None = None
        for chunk in self.produce():
            if hashing is not None:
                hashing.result()
            if len(chunk) >= _WORTH_A_THREAD:
                hashing = _hashers(os.getpid()).submit(sha256.update, chunk)
            else:
                sha256.update(chunk)
            non_finite += self.dtype.count_non_finite(chunk)
            size += len(chunk)
            yield chunk
        if hashing is not None:
            hashing.result()
        if size != self.size:
            raise CheckError(f"a step computed {size:,} bytes for a tensor of {self.size:,} bytes.")
        facts = Facts(sha256.hexdigest(), non_finite)
        if self.seen not in (None, facts):
            raise CheckError(
                "a tensor gave different bytes when it was read again.",
                "either the source changed during the job, or a step is not repeatable.",
            )
        self.seen = facts

    def copy(self) -> "Data":
        """The same bytes, not tied to these."""
        return Computed(self.dtype, self.size, self.position, self.chunks)

    def facts(self) -> Facts:
        if self.seen is None:
            for _ in self.chunks():
                pass
        assert self.seen is not None
        return self.seen


class Computed(Data):
    """Bytes that a function computes again for each read, so that they never stay in memory."""

    def __init__(self, dtype: DType, size: int, position: int, make: Callable[[], Iterable[Chunk]]) -> None:
        super().__init__(dtype, size, position)
        self._make, self._step = make, running_step.get()

    def produce(self) -> Iterator[Chunk]:
        with blaming(self._step):
            for piece in self._make():
                view = memoryview(piece)
                for start in range(0, len(view), CHUNK_BYTES):
                    yield view[start : start + CHUNK_BYTES]
