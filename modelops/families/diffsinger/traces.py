"""Searching a result for leftover copies of the dropped rows. It reports where one is, and never its values."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from modelops.base.text import counted, size_text
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.findings import Check, Finding, StreamCheck, Watcher
from modelops.checkpoint.inert import Object
from modelops.checkpoint.tree import leaves
from modelops.families.diffsinger.tables import Table
from modelops.tensors.data import Data
from modelops.tensors.dtypes import DTYPES, FLOATS, Array, Chunk, DType
from modelops.tensors.tensor import Tensor

_IN_TENSORS = "no dropped row survives in any tensor"
_ELSEWHERE = "no dropped row survives in other values or sidecars"
_BYTES = DTYPES["uint8"]
_WORTH_SAMPLING = 64


@dataclass(frozen=True)
class Removal:
    """A table before the edit, and the rows that are dropped from it."""

    table: Table
    dropped: Sequence[int]
    harmless: Array
    """Rows of values that may stay in the result, such as the kept ones."""


class _Rows:
    """Row numbers keyed by the rows' bytes, with a search that costs about the same for one row as for hundreds."""

    def __init__(self, numbers: Mapping[bytes, int]) -> None:
        self.numbers = numbers
        self._stride = min(map(len, numbers), default=0) - 7
        self._words = np.unique(np.concatenate([_words(row, 1) for row in (b"", *numbers)]))

    def found_in(self, raw: bytes) -> set[int]:
        # Any row in `raw` must cover one of the 8-byte words at this stride, so if none is from a row, stop early.
        if self._stride >= _WORTH_SAMPLING:
            samples = _words(raw, self._stride)
            if not (self._words.take(self._words.searchsorted(samples), mode="clip") == samples).any():
                return set()
        return {number for row, number in self.numbers.items() if row in raw}


def _words(raw: bytes, stride: int) -> Array:
    """The eight bytes at every multiple of `stride`, each as a number."""
    return np.ndarray((len(range(0, len(raw) - 7, stride)),), "<u8", raw, strides=(stride,))


class _Wanted:
    """The dropped rows as bytes, in each precision that they could have been stored in."""

    def __init__(self, removals: Sequence[Removal]) -> None:
        self.table_dtypes = list(dict.fromkeys(removal.table.dtype for removal in removals))
        self.rows: dict[DType, _Rows] = {}
        for dtype in (DTYPES[name] for name in FLOATS):
            harmless = {bytes(dtype.encode(row)) for removal in removals for row in removal.harmless}
            numbers = {
                raw: number
                for removal in removals
                for number, row in zip(removal.dropped, removal.table.values()[list(removal.dropped)], strict=True)
                if (raw := bytes(dtype.encode(row))) not in harmless and dtype.decode(raw).any()
            }
            self.rows[dtype] = _Rows(numbers)
        self.longest = max(removal.table.values().shape[1] for removal in removals)

    def found_in(self, raw: bytes, dtype: DType) -> set[int]:
        """Return the dropped rows that occur in `raw`.

        Floats are compared in their own precision and in any coarser one that a table has, so that a cast hides
        nothing.
        """
        if dtype in self.rows:
            coarser = [other for other in self.table_dtypes if other != dtype and other.size <= dtype.size]
            searches = [(dtype, raw), *((other, bytes(other.encode(dtype.decode(raw)))) for other in coarser)]
        else:
            searches = [(other, raw) for other in self.table_dtypes]
        return {number for other, content in searches for number in self.rows[other].found_in(content)}


class _Search:
    def __init__(self, wanted: _Wanted, tensors: Mapping[str, Tensor]) -> None:
        self._wanted = wanted
        self._paths = {tensor.data: path for path, tensor in reversed(list(tensors.items()))}
        self._current: Data | None = None
        self._tail = b""
        self._searched = 0
        self._found: dict[str, set[int]] = {}
        self.watcher = Watcher(self._verdict, self._see)

    def _see(self, tensor: Tensor, chunk: Chunk, /) -> None:
        # A row may straddle two chunks.
        raw = (self._tail if tensor.data is self._current else b"") + chunk
        self._current, self._tail = tensor.data, raw[-16 * self._wanted.longest :]
        self._searched += len(chunk)
        if rows := self._wanted.found_in(raw, tensor.dtype):
            self._found.setdefault(self._paths.get(tensor.data, "a tensor's attribute"), set()).update(rows)

    def _verdict(self) -> Check:
        rows = {number for dtype in self._wanted.table_dtypes for number in self._wanted.rows[dtype].numbers.values()}
        if not rows and not self._found:
            return Check(_IN_TENSORS, "not run", "every dropped row is zero, or equals a row that stays")
        detail = f"searched {size_text(self._searched)} for {counted(len(rows), 'row')}"
        return _outcome(_IN_TENSORS, self._found.items(), detail)


def trace_checks(result: Checkpoint, removals: Sequence[Removal]) -> list[Finding]:
    """Return two checks for dropped rows: one searches tensors as they are written, and one searches the rest now."""
    wanted = _Wanted(removals)
    turned = {removal.table.values().shape[::-1] for removal in removals}
    found = [(name, wanted.found_in(content, _BYTES)) for name, content in result.sidecars.items()]
    for path, leaf in leaves(result.tree):
        found += [(path, wanted.found_in(raw, dtype)) for raw, dtype in _unstreamed(leaf, turned)]
    return [
        _outcome(_ELSEWHERE, found, "searched lists of numbers, byte strings, transposed tables and sidecars"),
        StreamCheck(_IN_TENSORS, lambda tensors: _Search(wanted, tensors).watcher),
    ]


def _unstreamed(leaf: Any, turned: set[tuple[int, ...]]) -> Iterator[tuple[bytes, DType]]:
    """Yield the bytes in `leaf` that the search of written tensors would miss, with their dtype.

    These are transposed tables, byte strings and lists of numbers.
    """
    if isinstance(leaf, Tensor):
        if leaf.shape in turned and leaf.dtype.name in FLOATS:
            yield bytes(leaf.dtype.encode(leaf.numpy().T)), leaf.dtype
        return
    numbers: list[float] = []
    pending, visited = [leaf], set()
    while pending:
        value = pending.pop()
        if isinstance(value, bytes | bytearray):
            yield bytes(value), _BYTES
        elif isinstance(value, float | np.floating) or (type(value) is int and abs(value) < 2**53):
            numbers.append(float(value))
        elif isinstance(value, list | tuple | dict | Object) and id(value) not in visited:
            visited.add(id(value))
            entries = value.parts() if isinstance(value, Object) else value
            pending += reversed(entries.values() if isinstance(entries, dict) else entries)
    if len(numbers) > 1:
        yield np.array(numbers, "<f8").tobytes(), DTYPES["float64"]


def _outcome(name: str, found: Iterable[tuple[str, set[int]]], detail: str) -> Check:
    problems = [f"row {row} is in {place}" for place, rows in found for row in sorted(rows)]
    return Check.of(name, problems, detail, hint="Remove that first, with drop-keys if it is in the checkpoint.")
