"""Computing a tensor from others a block at a time, so that none is ever whole in memory."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from modelops.base.limits import CHUNK_BYTES
from modelops.tensors.data import Computed
from modelops.tensors.dtypes import Array, Chunk
from modelops.tensors.streams import Cursor
from modelops.tensors.tensor import Tensor

BLOCK_VALUES = 1 << 17
"""Few enough for a block and its temporaries to stay in the processor's cache."""


def blocks(tensor: Tensor, length: int) -> Iterator[Array]:
    """Yield the tensor's values in flat, read-only arrays of `length`, whatever its chunks. The last may be shorter."""
    return map(tensor.dtype.decode, Cursor(tensor.chunks(), tensor.nbytes).pieces(length * tensor.dtype.size))


def row_blocks(tensor: Tensor) -> Iterator[tuple[slice, Array]]:
    """Yield blocks of whole rows, each as a slice of the first axis and a matrix with the other axes flattened."""
    width = max(math.prod(tensor.shape[1:]), 1)
    count = max(BLOCK_VALUES // width, 1)
    for number, values in enumerate(blocks(tensor, count * width)):
        rows = values.reshape(-1, width)
        yield slice(number * count, number * count + len(rows)), rows


def recomputed(tensor: Tensor, make: Callable[[], Iterable[Chunk]], others: Iterable[Tensor]) -> Tensor:
    """Return a lazy tensor like `tensor` whose bytes come from `make`. Its origins include those of the `others`."""
    origins = dict.fromkeys(origin for source in (tensor, *others) for origin in source.origins)
    data = Computed(tensor.dtype, tensor.nbytes, tensor.data.position, lambda: _joined(make()))
    return replace(tensor, data=data, origins=tuple(origins))


def _joined(pieces: Iterable[Chunk]) -> Iterator[Chunk]:
    """Join small blocks into chunks, since handing each one to the hashing and writing threads would cost too much."""
    batch, size = [], 0
    for piece in pieces:
        batch.append(piece)
        size += len(piece)
        if size + len(piece) > CHUNK_BYTES:
            yield b"".join(batch)
            batch, size = [], 0
    yield b"".join(batch)
