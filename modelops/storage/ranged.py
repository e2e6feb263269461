"""A remote file read through range requests, fetching ahead once the reading is sequential."""

import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple
from weakref import WeakSet

from modelops.base.limits import KIB, MIB
from modelops.tensors.dtypes import Chunk
from modelops.tensors.streams import require_range

_SMALLEST = 16 * KIB
_LARGEST = 8 * MIB
_AHEAD = 3
_streaming: "WeakSet[RangedFile]" = WeakSet()
"""The files that are being read ahead. They share one memory budget, so that extra parents add little memory."""


class _Window(NamedTuple):
    start: int
    stop: int
    content: Future[bytes]


class RangedFile:
    """A remote file read through `fetch(start, stop)`, which must return bytes of one fixed version of it, or raise."""

    def __init__(self, name: str, size: int, identity: str | None, fetch: Callable[[int, int], bytes]) -> None:
        self.name, self.size, self.identity = name, size, identity
        self._fetch = fetch
        self._pool = ThreadPoolExecutor(_AHEAD, thread_name_prefix="modelops-fetch")
        self._lock = threading.Lock()
        self._windows: deque[_Window] = deque()
        self._streak = 0
        """The bytes read since the last seek. Fetches grow with this count, so that indexing a file fetches little."""

    def read(self, offset: int, length: int) -> Chunk:
        require_range(self, offset, length)
        if not length:
            return b""
        stop = offset + length
        with self._lock:
            windows = self._windows
            if not (windows and windows[0].start <= offset <= windows[-1].stop + _SMALLEST):
                self._forget()
            while windows and windows[0].stop <= offset:
                windows.popleft().content.cancel()
            self._streak += length
            if self._streak > MIB:
                _streaming.add(self)
            span = min(max(self._streak // 2, _SMALLEST), max(_LARGEST // max(len(_streaming), 1), 256 * KIB))
            horizon = min(stop + (_AHEAD * span if self._streak > length + MIB else 0), self.size)
            while (start := windows[-1].stop if windows else offset) < horizon:
                end = min(max(start + span, min(stop, start + _LARGEST)), self.size)
                windows.append(_Window(start, end, self._pool.submit(self._fetch, start, end)))
            parts = [
                memoryview(window.content.result())[max(offset - window.start, 0) : stop - window.start]
                for window in windows
                if window.start < stop
            ]
            if self.size - stop < MIB and self._streak > _LARGEST:
                self._forget()  # a model has many shards, and one that has been read must not keep its last windows
        return parts[0] if len(parts) == 1 else b"".join(parts)

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        self._windows.clear()
        _streaming.discard(self)

    def _forget(self) -> None:
        while self._windows:
            self._windows.pop().content.cancel()
        self._streak = 0
        _streaming.discard(self)
