"""Storages within a file, and tensors as views of them."""

import math
from collections.abc import Iterator, Sequence

import numpy as np
from zlib_ng import zlib_ng

from modelops.base import limits
from modelops.base.errors import CheckError, InputError, UnsupportedError
from modelops.tensors.data import Data
from modelops.tensors.dtypes import Chunk, DType
from modelops.tensors.streams import ByteSource, Cursor, read_chunks, require_range
from modelops.tensors.strides import dense_strides, is_dense
from modelops.tensors.tensor import PLAIN, Form, Tensor


def damaged(source: ByteSource, reason: str) -> InputError:
    return InputError(f"{source.name} is truncated or damaged: {reason}.", "copy or download the file again.")


def starts_a_checkpoint(head: bytes) -> bool:
    """Whether these are the first bytes of a zip file or of a pickle."""
    return head.startswith((b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05", b"L119"))


def end_to_end(source: ByteSource) -> UnsupportedError:
    return UnsupportedError(
        f"{source.name} is not one checkpoint, but several archives or pickles end to end.",
        "save their contents as one dict. If it is a .distcp file of a distributed checkpoint, give modelops the "
        "folder that holds the .metadata and every rank's .distcp files, under their original names.",
    )


class Block:
    """A run of bytes in a file, with the CRC-32 that the container recorded for it, if any."""

    def __init__(self, source: ByteSource, position: int, size: int, label: str = "", crc: int | None = None) -> None:
        self.source = source
        self.position = position
        self.size = size
        self.label = label
        self.crc = crc
        self.views: list[View] = []
        """Every view that the reader made of this block, including those that are not in the checkpoint's tree."""
        self._verified = crc is None

    def read(self, start: int, length: int) -> Iterator[Chunk]:
        """Yield a range of the block's bytes without checking its CRC.

        Formats that compress blocks, or put a header before each, override this.
        """
        return read_chunks(self.source, self.position + start, length)

    def chunks(self, start: int, length: int) -> Iterator[Chunk]:
        if self.crc is None or length < self.size:
            self.verify()
            yield from self.read(start, length)
            return
        crc = 0
        for chunk in self.read(0, self.size):
            crc = zlib_ng.crc32(chunk, crc)
            yield chunk
        if crc != self.crc:
            raise CheckError(
                f"{self.source.name} is corrupt: {self.label} fails its CRC check.",
                "restore the file from a good copy.",
            )
        self._verified = True

    def verify(self) -> None:
        if not self._verified:
            for _ in self.chunks(0, self.size):
                pass

    def content(self) -> bytes:
        if self.size > limits.MAX_STRUCTURE_BYTES:
            raise InputError(f"{self.label} in {self.source.name} has {self.size:,} bytes, which is over the limit.")
        return b"".join(self.chunks(0, self.size))


def block_at(source: ByteSource, position: int, size: int) -> Block:
    require_range(source, position, size)
    return Block(source, position, size)


def _span(shape: Sequence[int], strides: Sequence[int]) -> int:
    return 0 if 0 in shape else 1 + sum((length - 1) * stride for length, stride in zip(shape, strides, strict=True))


class View(Data):
    def __init__(
        self, block: Block, dtype: DType, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]
    ) -> None:
        super().__init__(dtype, math.prod(shape) * dtype.size, block.position + offset * dtype.size)
        self.block, self.offset, self.shape, self.strides = block, offset, shape, strides
        self.has_crc = block.crc is not None
        block.views.append(self)

    @property
    def is_contiguous(self) -> bool:
        return is_dense(self.shape, self.strides)

    def between(self, start: int, stop: int) -> Iterator[Chunk] | None:
        return self.block.chunks(self.offset * self.dtype.size + start, stop - start) if self.is_contiguous else None

    def produce(self) -> Iterator[Chunk]:
        if not self.size:
            return
        if self.is_contiguous:
            yield from self.block.chunks(self.offset * self.dtype.size, self.size)
        else:
            axes = [axis for axis in zip(self.shape, self.strides, strict=True) if axis[0] != 1]
            shape, strides = tuple(axis[0] for axis in axes), tuple(axis[1] for axis in axes)
            yield from self._gather(self.offset, shape, strides)

    def _gather(self, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Iterator[Chunk]:
        size, span = self.dtype.size, _span(shape, strides)
        if span * size > limits.CHUNK_BYTES and strides[0] >= _span(shape[1:], strides[1:]):
            # The rows do not interleave, so a slice of a large storage can be read a few rows at a time.
            rows = limits.CHUNK_BYTES // (strides[0] * size)
            for row in range(0, shape[0], max(rows, 1)):
                start = offset + row * strides[0]
                if rows:
                    yield from self._gather(start, (min(rows, shape[0] - row), *shape[1:]), strides)
                else:
                    yield from self._gather(start, shape[1:], strides[1:])
            return
        raw = Cursor(self.block.chunks(offset * size, span * size), span * size).take(span * size).data
        element = np.dtype(f"<u{size}" if size <= 8 else "<c16")
        view = np.ndarray(shape, element, raw, strides=[stride * size for stride in strides])
        for piece in np.nditer(view, ["external_loop", "buffered"], order="C", buffersize=limits.CHUNK_BYTES // size):
            yield np.asarray(piece).tobytes()


class Views:
    """Makes one file's tensors: checks their bounds, and gives identical views one `Data` so that they stay tied."""

    def __init__(self, source: ByteSource) -> None:
        self._source = source
        self._made: dict[tuple[object, ...], View] = {}
        self._allowance = limits.expanded_bytes(source.size)

    def tensor(
        self, block: Block, dtype: DType, shape: object, strides: object = None, offset: object = 0, form: Form = PLAIN
    ) -> Tensor:
        """Make a tensor that is a view of `block`.

        `shape`, `strides` and `offset` count elements, and come straight from the file, so they are validated here.
        Without `strides`, the tensor is in C order.
        """
        shape = self._counts(shape)
        strides = dense_strides(shape) if strides is None else self._counts(strides)
        (offset,) = self._counts((offset,))
        if len(shape) != len(strides):
            raise damaged(self._source, "a tensor's shape and strides disagree")
        if 0 in shape:
            if not limits.is_possible_shape(shape, dtype.size):
                raise damaged(self._source, f"an empty tensor has the impossible shape {list(shape)}")
        elif (offset + _span(shape, strides)) * dtype.size > block.size:
            raise damaged(self._source, f"a tensor of shape {list(shape)} reaches past the end of its storage")
        key = (block, dtype.name, offset, shape, strides)
        if key not in self._made:
            self._made[key] = view = View(block, dtype, offset, shape, strides)
            self._allowance -= view.size
            if self._allowance < 0:
                raise InputError(
                    f"the tensors of {self._source.name} expand to more than "
                    f"{limits.expanded_bytes(self._source.size):,} bytes, the limit for a file of its size."
                )
        return Tensor(shape, self._made[key], form)

    def _counts(self, values: object) -> tuple[int, ...]:
        if not isinstance(values, tuple | list) or not all(type(n) is int and limits.is_count(n) for n in values):
            raise damaged(self._source, "a tensor has an impossible shape, stride or offset")
        if len(values) > limits.MAX_DIMENSIONS:
            raise UnsupportedError(
                f"a tensor in {self._source.name} has more than {limits.MAX_DIMENSIONS} dimensions, which is the limit."
            )
        return tuple(values)
