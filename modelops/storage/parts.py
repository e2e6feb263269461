"""Sending a stream to object storage in parts of one size, a few at a time."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

from modelops.base.errors import ModelopsError
from modelops.base.limits import MAX_STRUCTURE_BYTES, MIB
from modelops.tensors.dtypes import Chunk
from modelops.tensors.streams import Sink

_SMALLEST_PART = 16 * MIB
_MOST_PARTS = 10_000
_BYTES_IN_FLIGHT = 96 * MIB


class PartUpload(ABC):
    """An upload that uses one request for a small file, and multipart otherwise. `size` is as for `Location.create`."""

    def __init__(self, size: int) -> None:
        most_bytes = size + MAX_STRUCTURE_BYTES
        # Some stores refuse parts of different sizes, so the size is fixed before the first is sent.
        self.part_bytes = max(_SMALLEST_PART, -(-most_bytes // (_MOST_PARTS * MIB)) * MIB)
        self.most_parts = -(-most_bytes // self.part_bytes)
        self.receipts: list[dict[str, Any]] = []
        """The receipts of the parts that are known to have arrived, in order from the first."""
        self.is_begun = False
        self._at_once = min(max(_BYTES_IN_FLIGHT // self.part_bytes, 2), 6)
        self._pool = ThreadPoolExecutor(self._at_once, thread_name_prefix="modelops-upload")
        self._in_flight: deque[tuple[bytes, Future[dict[str, Any]]]] = deque()
        self._pending: deque[memoryview] = deque()
        self._pending_bytes = 0

    @abstractmethod
    def send_whole(self, body: bytes) -> None: ...

    @abstractmethod
    def begin(self) -> None: ...

    @abstractmethod
    def send_part(self, number: int, body: bytes) -> dict[str, Any]:
        """Returns the part's receipt. Called from several threads at once."""

    @abstractmethod
    def complete(self) -> None:
        """Make the file out of the parts in `receipts`."""

    @abstractmethod
    def cancel(self) -> None: ...

    @contextmanager
    def sink(self) -> Iterator[Sink]:
        """Yield a sink for the file's bytes. The upload is completed when the block ends, or cancelled if it fails."""
        try:
            yield self
            self.finish()
        except BaseException:
            self.stop()
            if self.is_begun:
                with suppress(ModelopsError):
                    self.cancel()
            raise

    def write(self, chunk: Chunk) -> None:
        self._pending.append(memoryview(chunk))
        self._pending_bytes += len(chunk)
        while self._pending_bytes >= self.part_bytes:
            self._start_part()

    def finish(self) -> None:
        if not self.is_begun:
            self.send_whole(b"".join(self._pending))
            return
        if self._pending_bytes:
            self._start_part()
        while self._in_flight:
            self._await_part()
        self._pool.shutdown()
        self.complete()

    def stop(self) -> list[Chunk]:
        """Stop sending, and return the bytes that were written after the parts in `receipts`."""
        self._pool.shutdown(cancel_futures=True)
        rest: list[Chunk] = [*(body for body, _ in self._in_flight), *self._pending]
        self._in_flight.clear()
        self._pending.clear()
        return rest

    def _start_part(self) -> None:
        if not self.is_begun:
            self.begin()
            self.is_begun = True
        if len(self._in_flight) == self._at_once:
            self._await_part()
        body, number = self._take(self.part_bytes), len(self.receipts) + len(self._in_flight) + 1
        self._in_flight.append((body, self._pool.submit(self.send_part, number, body)))

    def _await_part(self) -> None:
        self.receipts.append(self._in_flight[0][1].result())
        self._in_flight.popleft()

    def _take(self, count: int) -> bytes:
        pieces = []
        while count and self._pending:
            piece = self._pending.popleft()
            if len(piece) > count:
                self._pending.appendleft(piece[count:])
            pieces.append(piece := piece[:count])
            count -= len(piece)
            self._pending_bytes -= len(piece)
        return b"".join(pieces)
