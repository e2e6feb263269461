"""Computing the merged weights a few rows at a time, with the same order of operations and rounding as PEFT."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from modelops.checkpoint.findings import Metric, Note, StreamCheck, Watcher
from modelops.general_steps.blockwise import recomputed, row_blocks
from modelops.general_steps.lora.adapter import Layer
from modelops.tensors.dtypes import Array, Chunk
from modelops.tensors.tensor import Tensor

_ONE_THREAD_PRODUCTS = 1 << 18
"""The largest matrix product, in multiplications, that OpenBLAS computes without extra threads."""


class Merged:
    """A weight with a LoRA layer merged in. The change is measured while it is written, which saves a second read."""

    def __init__(self, weight: Tensor, layer: Layer, *, is_transposed: bool, rounds_change: bool) -> None:
        """With `rounds_change`, the change is rounded to the weight's type before it is added."""
        self._weight, self._layer, self._is_transposed = weight, layer, is_transposed
        self._wide: type[np.floating[Any]] = np.float64 if weight.dtype.name == "float64" else np.float32
        self._rounds_change, self._squares = rounds_change, (0.0, 0.0)
        self.tensor = recomputed(weight, self._make, filter(None, [layer.down, layer.up, layer.magnitude]))

    def squares(self) -> tuple[float, float]:
        """The squared norms of the change, as rounded, and of the weight before it."""
        self.tensor.data.facts()  # forces a read, in case a later step dropped the tensor before it was written
        return self._squares

    def _make(self) -> Iterator[Chunk]:
        dtype, layer = self._weight.dtype, self._layer
        lengths = None if layer.magnitude is None else layer.magnitude.numpy().astype(self._wide).reshape(-1)
        # No block has a whole column, so their norms take a pass of their own.
        column_norms = self._column_norms() if lengths is not None and self._is_transposed else None
        change = size = 0.0
        for rows, old, new in self._sums():
            with np.errstate(all="ignore"):  # the runner reports a new NaN or infinity
                if lengths is not None and column_norms is not None:
                    new *= lengths / column_norms
                elif lengths is not None:
                    new *= (lengths[rows] / np.linalg.norm(new, axis=1))[:, None]
                raw = dtype.encode(new)
                difference = dtype.decode(raw).reshape(old.shape) - old
                change += _squared_norm(difference)
                size += _squared_norm(old)
            yield raw
        self._squares = (change, size)

    def _sums(self) -> Iterator[tuple[slice, Array, Array]]:
        """Yield each block's row slice, the weight's values there, and those values plus the low-rank change."""
        dtype, layer = self._weight.dtype, self._layer
        down, up = (factor.numpy().astype(self._wide).reshape(factor.shape[0], -1) for factor in (layer.down, layer.up))
        left, right = (down.T, up.T) if self._is_transposed else (up, down)
        for rows, stored in row_blocks(self._weight):
            old = stored.astype(self._wide, copy=False)
            with np.errstate(all="ignore"):
                new = _product(left[rows], right)
                new *= layer.scale
                if self._rounds_change:
                    new = dtype.decode(dtype.encode(new)).astype(self._wide).reshape(old.shape)
                new += old
            yield rows, old, new

    def _column_norms(self) -> Array:
        squares = np.zeros(self._weight.shape[1])
        for _, _, new in self._sums():
            squares += np.square(new, dtype=np.float64).sum(axis=0)
        return np.sqrt(squares).astype(self._wide)


def _product(left: Array, right: Array) -> Array:
    """Multiply two matrices in tiles that are too small for BLAS to use threads.

    Its threads busy-wait, which makes a merge on a loaded machine much slower.
    """
    (height, rank), width = left.shape, right.shape[1]
    area = max(_ONE_THREAD_PRODUCTS // rank, 1)
    rows = min(height, math.isqrt(area))
    columns, product = area // rows, np.empty((height, width), left.dtype)
    for top, start in itertools.product(range(0, height, rows), range(0, width, columns)):
        down, across = slice(top, top + rows), slice(start, start + columns)
        np.matmul(left[down], right[:, across], out=product[down, across])
    return product


def _squared_norm(matrix: Array) -> float:
    return float(np.einsum("ij,ij->i", matrix, matrix).sum(dtype=np.float64))


def with_bias(bias: Tensor, change: Tensor, scale: float) -> Tensor:
    wide = np.float64 if bias.dtype.name == "float64" else np.float32
    return bias.map(lambda old, added: old.astype(wide) + added.astype(wide) * scale, change)


def with_rows(weight: Tensor, indices: Sequence[int], values: Tensor) -> Tensor:
    def make() -> Iterator[Chunk]:
        wanted, new = np.array(indices), values.numpy()
        for rows, old in row_blocks(weight):
            block, is_here = old.copy(), (rows.start <= wanted) & (wanted < rows.stop)
            with np.errstate(over="ignore"):
                block[wanted[is_here] - rows.start] = new[is_here]
            yield weight.dtype.encode(block)

    return recomputed(weight, make, [values])


def change_measure(weights: Sequence[Merged]) -> StreamCheck:
    """Logs the norm of the change to all the `weights`, divided by their norm before it."""

    def verdict() -> Metric | Note:
        change, size = map(sum, zip(*(weight.squares() for weight in weights), strict=True))
        if not (size and math.isfinite(change + size)):
            return Note("The adapter's change has no relative size, since the weights are zero or not finite.")
        return Metric("adapter.relative_change", math.sqrt(change / size))

    return StreamCheck("the size of the adapter's change", lambda _: Watcher(verdict))
