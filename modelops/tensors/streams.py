"""Byte sources and sinks, cutting a stream of chunks anew, and reading ahead on a background thread."""

import queue
import threading
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Protocol, TypeVar

import numpy as np

from modelops.base.errors import InputError
from modelops.base.limits import CHUNK_BYTES
from modelops.tensors.dtypes import Array, Chunk

T = TypeVar("T")


class ByteSource(Protocol):
    """A file that can be read at any position, from any thread."""

    @property
    def name(self) -> str:
        """The file's name for messages. It never contains credentials."""

    @property
    def size(self) -> int: ...

    def read(self, offset: int, length: int) -> Chunk:
        """Return exactly `length` bytes, starting at `offset`.

        Raises:
            InputError: The range reaches past the end of the file.
            StoreError: The storage failed.
        """


class Sink(Protocol):
    """A destination for a file's bytes. `write(chunk)` is called with each piece, in order."""

    def write(self, chunk: Chunk, /) -> object: ...


@dataclass(frozen=True)
class MemorySource:
    name: str
    content: Chunk

    @property
    def size(self) -> int:
        return len(self.content)

    def read(self, offset: int, length: int) -> Chunk:
        require_range(self, offset, length)
        return memoryview(self.content)[offset : offset + length]


def require_range(source: ByteSource, offset: int, length: int) -> None:
    if offset < 0 or length < 0 or offset + length > source.size:
        raise InputError(
            f"{source.name} is truncated or damaged: it has {source.size:,} bytes, "
            f"but its contents reach to byte {offset + length:,}.",
            "copy or download the file again.",
        )


def read_chunks(source: ByteSource, offset: int = 0, length: int | None = None) -> Iterator[Chunk]:
    stop = source.size if length is None else offset + length
    # A remote file fetches ahead, so it gains by knowing where the reading will end.
    read = partial(source.read_towards, stop) if hasattr(source, "read_towards") else source.read
    for start in range(offset, stop, CHUNK_BYTES):
        yield read(start, min(CHUNK_BYTES, stop - start))


class Cursor:
    """Hands out `chunks`, which hold `size` bytes in all, up to chosen positions."""

    def __init__(self, chunks: Iterator[Chunk], size: int) -> None:
        self._chunks, self._size = chunks, size
        self._held, self.at = memoryview(b""), 0

    def until(self, stop: int) -> Iterator[Chunk]:
        """Yield the bytes from the current position to `stop`, without copying them."""
        while self.at < stop:
            held = self._held or memoryview(next(self._chunks))
            piece, self._held = held[: stop - self.at], held[stop - self.at :]
            self.at += len(piece)
            yield piece
        if self.at == self._size:
            self._held = memoryview(b"")  # even an empty slice keeps its whole chunk in memory
            for _ in self._chunks:  # a block checks its CRC only when it is asked for more
                pass

    def skip_to(self, stop: int) -> None:
        for _ in self.until(stop):
            pass

    def pieces(self, size: int) -> Iterator[Chunk]:
        """Yield the rest in pieces of `size`, of which the last may be shorter. One within a chunk is not copied."""
        while parts := list(self.until(min(self.at + size, self._size))):
            yield parts[0] if len(parts) == 1 else b"".join(parts)

    def take(self, count: int) -> Array:
        """Return the next `count` bytes as a new array."""
        taken, filled = np.empty(count, "u1"), 0
        for piece in self.until(self.at + count):
            taken.data[filled : filled + len(piece)] = piece
            filled += len(piece)
        return taken


def ahead(items: Iterable[T], depth: int = 2) -> Generator[T, None, None]:
    """Yield `items`, producing them on a background thread up to `depth` items in advance."""
    ready: queue.Queue[tuple[T] | BaseException | None] = queue.Queue(depth)
    stopped = threading.Event()

    def produce() -> None:
        try:
            for item in items:
                ready.put((item,))
                if stopped.is_set():
                    return
            ready.put(None)
        except BaseException as error:  # raised again in the consumer
            ready.put(error)

    producer = threading.Thread(target=produce, name="modelops-ahead", daemon=True)
    producer.start()
    try:
        while (message := ready.get()) is not None:
            if isinstance(message, BaseException):
                raise message
            yield message[0]
    finally:
        stopped.set()
        while not ready.empty():
            ready.get_nowait()
        producer.join()
