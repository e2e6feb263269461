"""Arithmetic on shapes and strides, which count elements."""

import itertools
import math
from collections.abc import Iterator, Sequence

from modelops.base.limits import CHUNK_BYTES


def dense_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides, step = [], 1
    for length in reversed(shape):
        strides.append(step)
        step *= max(length, 1)
    return tuple(reversed(strides))


def is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    """Whether the elements follow one another in C order. The stride of an axis of length 1 does not matter."""
    axes = zip(shape, strides, dense_strides(shape), strict=True)
    return all(length == 1 or stride == dense for length, stride, dense in axes)


def slabs(shape: tuple[int, ...], size: int, most: int | None = None) -> Iterator[tuple[slice, ...]]:
    """Cut a tensor into slices that follow one another in C order, of at `most` so many bytes, or else a chunk."""
    most = most or CHUNK_BYTES
    axis = next(axis for axis in range(len(shape)) if math.prod(shape[axis + 1 :]) * size <= most)
    rows = most // (math.prod(shape[axis + 1 :]) * size)
    inner = [slice(0, length) for length in shape[axis + 1 :]]
    for outer in itertools.product(*map(range, shape[:axis])):
        for row in range(0, shape[axis], rows):
            yield (*(slice(at, at + 1) for at in outer), slice(row, min(row + rows, shape[axis])), *inner)
