"""A remote file read through range requests, fetching ahead once the reading is sequential."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from weakref import WeakSet

from modelops.base.limits import KIB, MIB
from modelops.tensors.dtypes import Chunk
from modelops.tensors.streams import require_range

_SMALLEST = 16 * KIB
_LARGEST = 8 * MIB
_AHEAD = 3
_HELD = _AHEAD + 2
"""The memory budget, in windows of the largest size."""
_PATIENCE = 256 * MIB
"""After reading this much, a window that was skipped is given up, and a streak counts as sequential again."""
_streaming: "WeakSet[RangedFile]" = WeakSet()
"""The files that are being read ahead. They share one memory budget, so that extra parents add little memory."""


@dataclass(eq=False)
class _Window:
    start: int
    stop: int
    content: Future[bytes]
    asked_at: int
    """The file's count of bytes read when this was asked for."""
    used: int = 0

    @property
    def size(self) -> int:
        return self.stop - self.start

    def overlap(self, start: int, stop: int) -> int:
        return max(min(stop, self.stop) - max(start, self.start), 0)


class RangedFile:
    """A remote file read through `fetch(start, stop)`, which must return bytes of one fixed version of it, or raise.

    What was fetched ahead outlasts a seek, since a join comes back for it.
    """

    def __init__(self, name: str, size: int, identity: str | None, fetch: Callable[[int, int], bytes]) -> None:
        self.name, self.size, self.identity = name, size, identity
        self._fetch = fetch
        self._pool = ThreadPoolExecutor(_AHEAD, thread_name_prefix="modelops-fetch")
        self._lock = threading.Lock()
        self._windows: list[_Window] = []
        """Oldest first. They do not overlap."""
        self._at = self._total = 0
        self._streak = 0
        """The bytes read since the last seek. Fetches grow with this count, so that indexing a file fetches little."""
        self._skips_about = False
        """Whether the reading is out of order, so that fetching past the end of a tensor would be wasted."""

    def read(self, offset: int, length: int) -> Chunk:
        return self.read_towards(self.size, offset, length)

    def read_towards(self, end: int, offset: int, length: int) -> Chunk:
        """Like `read`, for a caller that means to go on as far as `end`."""
        require_range(self, offset, length)
        if not length:
            return b""
        stop = offset + length
        with self._lock:
            since = self._move(offset, stop)
            self._fetch_ahead(offset, stop, end)
            for window in self._windows:
                window.used += window.overlap(since, stop)
            needed = sorted((it for it in self._windows if it.overlap(offset, stop)), key=lambda it: it.start)
            parts = [memoryview(it.content.result())[max(offset - it.start, 0) : stop - it.start] for it in needed]
            # A model has many shards, and one that has been read must not keep its last windows.
            if is_done := self.size - stop < MIB and self._total > _LARGEST:
                self._total = self._streak = 0
            self._keep(lambda it: not is_done and (it.start <= stop < it.stop or it.used < it.size - _SMALLEST))
        return parts[0] if len(parts) == 1 else b"".join(parts)

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
        self._windows = []
        _streaming.discard(self)

    def _move(self, offset: int, stop: int) -> int:
        """Note a read, and return where the bytes begin that it uses up. A header between two tensors is among them."""
        since, self._at = self._at, stop
        if not since <= offset <= since + _SMALLEST:
            self._skips_about |= offset < since and self in _streaming
            since, self._streak = offset, 0
        self._streak += stop - offset
        self._total += stop - offset
        self._skips_about &= self._streak < _PATIENCE
        return since

    def _fetch_ahead(self, offset: int, stop: int, end: int) -> None:
        largest = max(_LARGEST // (len(_streaming) + (self not in _streaming)), 256 * KIB)
        aside = [it for it in self._windows if not it.overlap(offset, stop + (_AHEAD + 1) * largest)]
        room = _HELD * largest - sum(it.size for it in aside)
        while aside and (room < largest or self._total - aside[0].asked_at > _PATIENCE):
            room += (oldest := aside.pop(0)).size
            self._windows.remove(oldest)
            oldest.content.cancel()
            self._skips_about = True
        if self._skips_about and end < self.size:
            last, span, ahead = end, max(room // _HELD, 256 * KIB), _AHEAD
        else:
            last, span = self.size, min(max(self._streak // 2, _SMALLEST), room // _HELD)
            ahead = _AHEAD if self._streak > stop - offset + MIB else 0
        start, horizon = offset, min(stop + ahead * span, last)
        while start < horizon:
            if not (window := next((it for it in self._windows if it.start <= start < it.stop), None)):
                wanted = max(start + span, min(stop, start + _LARGEST))
                until = min(wanted, last, *(it.start for it in self._windows if it.start > start))
                window = _Window(start, until, self._pool.submit(self._fetch, start, until), self._total)
                self._windows.append(window)
            start = window.stop

    def _keep(self, is_wanted: Callable[[_Window], bool]) -> None:
        for window in [it for it in self._windows if not is_wanted(it)]:
            self._windows.remove(window)
            window.content.cancel()
        if sum(window.size for window in self._windows) > MIB:
            _streaming.add(self)
        else:
            _streaming.discard(self)
