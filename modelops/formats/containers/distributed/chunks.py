"""The data files of a torch distributed checkpoint: its values, and its tensors assembled from their chunks."""

import itertools
import math
import struct
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import IO

import numpy as np

from modelops.base.errors import InputError, UnsupportedError
from modelops.base.limits import CHUNK_BYTES, KIB
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.reading import STRICT, ClassPolicy
from modelops.formats.blocks import Block, View, damaged
from modelops.formats.pickles.parse import Mentions, parse
from modelops.formats.torch.archive import read_archive
from modelops.formats.torch.read import read_zip, zip_root
from modelops.storage.files import Files
from modelops.storage.local import os_errors
from modelops.tensors.data import Data
from modelops.tensors.dtypes import Chunk, DType
from modelops.tensors.streams import Cursor, MemorySource, require_range
from modelops.tensors.strides import slabs
from modelops.tensors.tensor import Tensor

_BUFFER_BYTES = 4 * CHUNK_BYTES
"""The total buffer size for all the chunks of one tensor that are being read at the same time."""


@dataclass(frozen=True)
class Extent:
    """The bytes of one chunk or value within a data file, which are a whole `torch.save` file."""

    files: Files
    path: str
    start: int
    size: int
    entry: str

    @property
    def name(self) -> str:
        return f"{self.entry!r} in {self.files.location(self.path)}"

    def read(self, offset: int, length: int) -> Chunk:
        require_range(self, offset, length)
        return self.files.open(self.path).read(self.start + offset, length)

    def load(self, keys: Sequence[str | int] = (), policy: ClassPolicy = STRICT) -> Checkpoint:
        """Read the value that is saved in this extent. `keys` is its place in the whole checkpoint."""
        if bytes(self.read(0, min(self.size, 2))) != b"PK":
            raise InputError(
                f"{self.name} is not in torch.save's format.",
                "copy the file again; if it was saved with another serialization_format, save it with the default.",
            )
        entries = read_archive(self)
        if (root := zip_root(entries)) is None:
            raise damaged(self, "its zip does not hold exactly one data.pkl")
        if keys:
            entries[f"{root}data.pkl"] = self._placed(entries[f"{root}data.pkl"].content(), keys)
        checkpoint = read_zip(self, entries, root, policy)
        for key in keys:
            if not isinstance(checkpoint.tree, dict) or list(checkpoint.tree) != [key]:
                raise damaged(self, "its pickle does not give exactly one value")
            checkpoint = checkpoint.with_tree(checkpoint.tree[key])
        return checkpoint

    def _placed(self, pickled: bytes, keys: Sequence[str | int]) -> Block:
        """Wrap a value's pickle so that it gives `{keys[0]: {keys[1]: ... value}}`.

        Messages then give the value's real path. An unknown value can also be dropped, which is not possible at the top
        level of a file.
        """
        _, end = parse(MemorySource(self.name, pickled), Mentions())
        content = b""
        for key in keys:
            if isinstance(key, int):
                content += b"}J" + struct.pack("<i", key)  # EMPTY_DICT, BININT
            else:
                text = key.encode("utf-8", "surrogatepass")
                content += b"}X" + struct.pack("<I", len(text)) + text  # EMPTY_DICT, BINUNICODE
        content += pickled[: end - 1] + b"s" * len(keys) + b"."  # SETITEM, STOP
        return Block(MemorySource(self.name, content), 0, len(content), "entry data.pkl")


@dataclass(frozen=True)
class Box:
    """A chunk that is not empty: the part of its tensor that it holds, and where it is stored."""

    starts: tuple[int, ...]
    shape: tuple[int, ...]
    extent: Extent

    @property
    def stops(self) -> tuple[int, ...]:
        return tuple(start + length for start, length in zip(self.starts, self.shape, strict=True))


def miscovered(shape: tuple[int, ...], boxes: Iterable[Box]) -> tuple[tuple[int, ...], int] | None:
    """Find the first element that is not in exactly one box, and return its index and how many boxes it is in.

    Returns None if the boxes, which must lie within `shape`, cover the tensor exactly.

    Give each corner of a box a sign, which flips for each axis on which it is at the far side. The signs of all corners
    at or before an element then add up to the number of boxes that hold it. That is 1 everywhere only if all corners
    but the origin cancel, so no two boxes need be compared.
    """
    signs: Counter[tuple[int, ...]] = Counter({(0,) * len(shape): 0 if 0 in shape else -1})
    for box in boxes:
        sides = [(a, b) if b < length else (a,) for a, b, length in zip(box.starts, box.stops, shape, strict=True)]
        for corner in itertools.product(*sides):
            signs[corner] += (-1) ** sum(at != start for at, start in zip(corner, box.starts, strict=True))
    first = min((corner for corner, sign in signs.items() if sign), default=None)
    return None if first is None else (first, 1 + signs[first])


class Assembled(Data):
    """The data of a tensor whose `boxes` fill it exactly.

    Reading the tensor in C order also visits each box in C order, so each box is read once, from front to back.
    """

    has_crc = True
    """This becomes false when a read meets a chunk that was saved without a CRC."""

    def __init__(self, dtype: DType, shape: tuple[int, ...], boxes: Iterable[Box], position: int) -> None:
        super().__init__(dtype, math.prod(shape) * dtype.size, position)
        self._shape, self._boxes = shape, sorted(boxes, key=lambda box: box.starts)

    def produce(self) -> Iterator[Chunk]:
        abreast = _most_abreast(self._boxes)
        if abreast <= 1:
            for box in self._boxes:
                yield from self._read(box, CHUNK_BYTES, None)
            return
        piece = min(max(_BUFFER_BYTES // abreast // KIB, 1) * KIB, CHUNK_BYTES)
        element = np.dtype(f"V{self.dtype.size}")
        starts, stops = np.array([box.starts for box in self._boxes]), np.array([box.stops for box in self._boxes])
        with ExitStack() as stack:
            spill = _Spill(stack) if self.size > _BUFFER_BYTES else None
            cursors = [
                Cursor(self._read(box, piece, spill), math.prod(box.shape) * self.dtype.size) for box in self._boxes
            ]
            for slab in slabs(self._shape, self.dtype.size):
                first, last = np.array([(axis.start, axis.stop) for axis in slab]).T
                values = np.empty(last - first, element)
                lows, highs = np.maximum(starts, first) - first, np.minimum(stops, last) - first
                for index in np.flatnonzero((lows < highs).all(axis=1)):
                    part = values[tuple(map(slice, lows[index], highs[index]))]
                    part[...] = cursors[index].take(part.nbytes).view(element).reshape(part.shape)
                yield values.reshape(-1).view("u1").data

    def _read(self, box: Box, piece: int, spill: "_Spill | None") -> Iterator[Chunk]:
        """Yield a box's bytes in C order. Its CRC has been checked by the time the iterator ends."""
        view = self._open(box)
        self.has_crc &= view.has_crc
        if view.is_contiguous:
            block = view.block if piece == CHUNK_BYTES else _InPieces(view.block, piece)
            yield from block.chunks(view.offset * self.dtype.size, view.size)
        else:
            yield from view.produce() if spill is None else spill.through(view.produce(), piece)

    def _open(self, box: Box) -> View:
        """Load a box's extent, and return its tensor's view of the storage there."""
        tensor = box.extent.load().tree
        if not (isinstance(tensor, Tensor) and isinstance(view := tensor.data, View)):
            raise UnsupportedError(
                f"{box.extent.name} is not a plain tensor.",
                "modelops does not assemble sparse, quantized or conjugated chunks; use torch's dcp_to_torch_save.",
            )
        if (tensor.dtype, tensor.shape) != (self.dtype, box.shape):
            raise InputError(
                f"{box.extent.name} is {tensor!r}, but .metadata says that it is {self.dtype}{list(box.shape)}.",
                "the files may come from different saves; copy the whole folder again.",
            )
        return view


def _most_abreast(boxes: Sequence[Box]) -> int:
    """Return the most boxes that are partly read at the same time, when the tensor is read in C order."""
    events = [(box.starts, False) for box in boxes] + [(tuple(stop - 1 for stop in box.stops), True) for box in boxes]
    return max(itertools.accumulate(-1 if is_end else 1 for _, is_end in sorted(events)), default=0)


class _InPieces(Block):
    """A block that is read in smaller pieces than usual."""

    def __init__(self, whole: Block, piece: int) -> None:
        super().__init__(whole.source, whole.position, whole.size, whole.label, whole.crc)
        self._whole, self._piece = whole, piece

    def read(self, start: int, length: int) -> Iterator[Chunk]:
        for at in range(start, start + length, self._piece):
            yield from self._whole.read(at, min(self._piece, start + length - at))


class _Spill:
    """A temporary file for transposed chunks that are read at the same time, so that only one is ever in memory."""

    def __init__(self, stack: ExitStack) -> None:
        self._stack = stack
        self._file: IO[bytes] | None = None

    def through(self, pieces: Iterable[Chunk], piece: int) -> Iterator[Chunk]:
        with os_errors("use a temporary file in", tempfile.gettempdir()):
            file = self._file = self._file or self._stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            start = file.seek(0, 2)
            file.writelines(pieces)
            stop = file.tell()
            for at in range(start, stop, piece):
                file.seek(at)
                yield file.read(min(piece, stop - at))
