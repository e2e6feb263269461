"""Views: tensors that are cut, joined or permuted from others, and that share one read of each source."""

import math
import threading
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, TypeAlias
from weakref import WeakSet

import numpy as np

from modelops.base.limits import MIB
from modelops.tensors.data import Data
from modelops.tensors.dtypes import Array, Chunk, DType
from modelops.tensors.streams import Cursor
from modelops.tensors.strides import dense_strides, is_dense, slabs

Filler: TypeAlias = int | float | Literal["mean"]
_TILE = 32
"""How many columns of a transposition are copied at a time, so that the rows they come from stay in the cache."""
_GROUPS_KEPT = 4


@dataclass(frozen=True)
class Move:
    """A box of the result, and where its elements lie in the source with the number `source`."""

    starts: tuple[int, ...]
    shape: tuple[int, ...]
    source: int
    offset: int
    strides: tuple[int, ...]


@dataclass(frozen=True)
class Fill:
    """A box of the result that holds a number, or the mean along `axis` of what was moved."""

    starts: tuple[int, ...]
    shape: tuple[int, ...]
    value: Filler
    axis: int


@dataclass(frozen=True)
class Tiling:
    """How a result is made. Its elements in C order form an array of the shape `grid`, which the boxes cover."""

    grid: tuple[int, ...]
    moves: tuple[Move, ...]
    fills: tuple[Fill, ...] = ()

    @cached_property
    def runs(self) -> list[Move] | None:
        """The moves in the result's order, if the result is only runs of consecutive elements laid end to end."""
        steps = dense_strides(self.grid)
        if self.fills or not all(is_dense(m.shape, m.strides) and is_dense(m.shape, steps) for m in self.moves):
            return None
        return sorted(self.moves, key=lambda move: move.starts)


@dataclass(frozen=True)
class Demand:
    """What the views of one source need of it."""

    views: int
    end: int | None
    """Where the last of their runs ends, in elements, or None if the source has to be held whole."""


class SharedRead:
    """One pass over a source, which its views take in turns. The source is hashed and its CRC checked on the way."""

    def __init__(self, source: Data, demand: Demand) -> None:
        self.source, self.demand = source, demand
        self._cursor: Cursor | None = None
        self._held: Array | None = None
        self._served = 0
        self._lock = threading.Lock()

    def run(self, offset: int, count: int) -> Iterator[Chunk]:
        source = self.source
        start, stop = offset * source.dtype.size, (offset + count) * source.dtype.size
        with self._lock:
            cursor, self._cursor = self._cursor, None
        if cursor is None or cursor.at > start:
            # A view that is read out of turn, or once more, need not go through all that comes before it.
            if (cursor or source.seen) and (direct := source.between(start, stop)) is not None:
                self._cursor = cursor
                yield from direct
                return
            cursor = self._open()
        cursor.skip_to(start)
        yield from cursor.until(stop)
        if offset + count == self.demand.end:
            cursor.skip_to(source.size)
        else:
            self._cursor = cursor

    def whole(self) -> Array:
        if (held := self._held) is None:
            held = self._held = self._open().take(self.source.size)
        return held

    def finish_view(self) -> bool:
        """Note that a view has been read, and return whether memory is kept for others that have not."""
        self._served = (self._served + 1) % self.demand.views
        if not self._served:
            self._held = None
        return self._held is not None or self._cursor is not None

    def release(self) -> None:
        self._cursor = self._held = None

    def _open(self) -> Cursor:
        # Nothing asks for the hash of a view that only leads to another.
        source = self.source
        return Cursor(source.produce() if isinstance(source, Arranged) else source.chunks(), source.size)


_waiting: deque[WeakSet[SharedRead]] = deque()
_waiting_lock = threading.Lock()


def _keep(readers: Sequence[SharedRead]) -> None:
    """Let only the latest readers wait for their other views, since a later step may have dropped those."""
    with _waiting_lock:
        for group in _waiting:
            group.difference_update(readers)
        groups = [*filter(None, _waiting), WeakSet(reader for reader in readers if reader.finish_view())]
        _waiting.clear()
        _waiting.extend(filter(None, groups))
        while len(_waiting) > _GROUPS_KEPT:
            for reader in _waiting.popleft():
                reader.release()


class Arranged(Data):
    def __init__(self, dtype: DType, tiling: Tiling, readers: Sequence[SharedRead]) -> None:
        self._tiling, self._readers = tiling, readers
        self._runs = tiling.runs if all(reader.demand.end is not None for reader in readers) else None
        starts = [readers[run.source].source.position + run.offset * dtype.size for run in self._runs or ()]
        position = min(starts or [reader.source.position for reader in readers], default=0)
        super().__init__(dtype, math.prod(tiling.grid) * dtype.size, position)

    def produce(self) -> Iterator[Chunk]:
        if self._runs is not None:
            for run in self._runs:
                yield from self._readers[run.source].run(run.offset, math.prod(run.shape))
        elif self.size:
            yield from self._gathered()
        _keep(self._readers)

    def _gathered(self) -> Iterator[Chunk]:
        plan, size = self._tiling, self.dtype.size
        element = np.dtype(f"<u{size}" if size <= 8 else "<c16")
        boxes: list[tuple[tuple[int, ...], Array]] = []
        for move in plan.moves:
            raw, steps = self._readers[move.source].whole().data, [stride * size for stride in move.strides]
            boxes.append((move.starts, np.ndarray(move.shape, element, raw, move.offset * size, steps)))
        boxes += [(fill.starts, self._filler(fill, boxes, element)) for fill in plan.fills]
        starts = np.array([start for start, _ in boxes])
        stops = starts + np.array([values.shape for _, values in boxes])
        for slab in slabs(plan.grid, size):
            first, last = np.array([(axis.start, axis.stop) for axis in slab]).T
            result = np.empty(last - first, element)
            lows, highs = np.maximum(starts, first), np.minimum(stops, last)
            for index in np.flatnonzero((lows < highs).all(axis=1)):
                low, high, start = lows[index], highs[index], starts[index]
                _copy(boxes[index][1][_box(low - start, high - start)], result[_box(low - first, high - first)])
            yield result.reshape(-1).view("u1").data

    def _filler(self, fill: Fill, moved: Sequence[tuple[tuple[int, ...], Array]], element: np.dtype) -> Array:
        if fill.value != "mean":
            return np.broadcast_to(np.frombuffer(constant(self.dtype, fill.value), element), fill.shape)
        shape = [1 if axis == fill.axis else length for axis, length in enumerate(self._tiling.grid)]
        total, count = np.zeros(shape), np.zeros(shape)
        for starts, values in moved:
            for slab in slabs(values.shape, 8, 4 * MIB):  # another size would round the sum otherwise
                part = self.dtype.decode(values[slab].tobytes()).reshape(values[slab].shape)
                place = [slice(start + at.start, start + at.stop) for start, at in zip(starts, slab, strict=True)]
                place[fill.axis] = slice(1)
                with np.errstate(invalid="ignore", over="ignore"):
                    total[tuple(place)] += part.sum(fill.axis, np.float64, keepdims=True)
                count[tuple(place)] += part.shape[fill.axis]
        return np.broadcast_to(np.frombuffer(self.dtype.encode(total / count), element).reshape(shape), fill.shape)


def constant(dtype: DType, value: float) -> Chunk:
    """The bytes of one element. Zero is known even for the types that NumPy lacks."""
    if value == 0 and not dtype.name.startswith(("float8_e8m0", "q")):
        return bytes(dtype.size)
    return dtype.encode(np.array([value]))


def _box(starts: Array, stops: Array) -> tuple[slice, ...]:
    return tuple(map(slice, starts, stops))


def _copy(source: Array, target: Array) -> None:
    source, target = source.squeeze(), target.squeeze()
    if source.ndim < 2 or source.strides[-1] <= source.itemsize:
        target[...] = source
        return
    for column in range(0, source.shape[-1], _TILE):
        target[..., column : column + _TILE] = source[..., column : column + _TILE]
