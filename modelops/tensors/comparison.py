"""Comparing tensors in constant memory: which were renamed, and where and by how much one changed."""

import math
import re
from collections import defaultdict, deque
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field

import numpy as np

from modelops.base.limits import CHUNK_BYTES
from modelops.tensors.dtypes import Array
from modelops.tensors.scanning import scan
from modelops.tensors.streams import Cursor, ahead
from modelops.tensors.tensor import Tensor

_ROWS_LISTED = 100
_BLOCK_ELEMENTS = 1 << 16
"""Few enough for a block and its differences to stay in the processor's cache."""


@dataclass(frozen=True)
class Change:
    """How the tensor at one path differs between two checkpoints."""

    path: str
    before: str
    """Type and shape, such as `float32[5, 256]`."""
    after: str
    elements: int | None = None
    """How many elements differ. This field and those below are None if the shapes or types cannot be compared."""
    row_count: int | None = None
    rows: Sequence[int] | None = None
    """The first hundred indices along the first axis at which the tensors differ."""
    max_abs_difference: float | None = None


def pair_renames(removed: Mapping[str, Tensor], added: Mapping[str, Tensor]) -> dict[str, str]:
    """Map the path of each added tensor to the path of a removed tensor with the same bytes, if there is one.

    Many tensors can be equal, such as zero biases, so those whose names end alike are paired first.
    """
    pairs: dict[str, str] = {}
    waiting = dict(removed)
    for same_entry, tail in [(True, count) for count in (6, 5, 4, 3, 2, 1, 0)] + [
        (False, count) for count in (4, 1, 0)
    ]:
        candidates: dict[object, deque[str]] = defaultdict(deque)
        for path, tensor in waiting.items():
            candidates[_likeness(path, tensor, same_entry, tail)].append(path)
        for path, tensor in added.items():
            if path not in pairs and (found := candidates.get(_likeness(path, tensor, same_entry, tail))):
                pairs[path] = found.popleft()
                del waiting[pairs[path]]
    return {path: pairs[path] for path in added if path in pairs}


def _likeness(path: str, tensor: Tensor, same_entry: bool, tail: int) -> object:
    entry = path.partition("/")[0] if same_entry else None
    return repr(tensor), tensor.sha256(), entry, tuple(re.split(r"[./]", path)[-tail:]) if tail else ()


def compare(path: str, old: Tensor, new: Tensor) -> Change | None:
    """Describe how two tensors differ, or return None if they are equal. Each is read once, without hashing."""
    same_type = old.dtype == new.dtype
    has_values = all(tensor.dtype.numpy or tensor.dtype.name == "bfloat16" for tensor in (old, new))
    if old.shape != new.shape or not (same_type or has_values):
        scan([old, new], "Reading")  # read them anyway, to check their CRCs
        return Change(path, repr(old), repr(new))
    tally, largest = _RowTally(math.prod(old.shape[1:])), 0.0
    word = f"u{math.gcd(old.dtype.size, 8)}"
    with closing(_blocks(old)) as old_blocks, closing(_blocks(new)) as new_blocks:
        for raw_before, raw_after in zip(old_blocks, new_blocks, strict=True):
            if has_values:
                before, after = old.dtype.decode(raw_before.data), new.dtype.decode(raw_after.data)
            if not same_type:
                differs = (before != after) & ((before == before) | (after == after))
            elif (differs := raw_before.view(word) != raw_after.view(word)).size * old.dtype.size > raw_before.size:
                differs = differs.reshape(raw_before.size // old.dtype.size, -1).any(axis=1)
            if tally.add(differs) and has_values:
                largest = max(largest, _largest_gap(before, after, differs))
    if same_type and not tally.elements:
        return None
    gap = largest if has_values else None
    return Change(path, repr(old), repr(new), tally.elements, tally.row_count, tally.rows, gap)


@dataclass
class _RowTally:
    """Which rows have differences, gathered from consecutive blocks of elements."""

    row_length: int
    elements: int = 0
    row_count: int = 0
    rows: list[int] = field(default_factory=list)
    _position: int = 0
    _last_row: int = -1

    def add(self, differs: Array) -> int:
        start, self._position = self._position, self._position + differs.size
        if count := int(np.count_nonzero(differs)):
            first = start // self.row_length
            cuts = np.arange(first * self.row_length - start, differs.size, self.row_length).clip(0)
            touched = first + np.flatnonzero(differs if self.row_length == 1 else np.logical_or.reduceat(differs, cuts))
            new = touched[1:] if touched[0] == self._last_row else touched
            self.rows += new[: _ROWS_LISTED - len(self.rows)].tolist()
            self.elements, self.row_count = self.elements + count, self.row_count + new.size
            self._last_row = int(touched[-1])
        return count


def _largest_gap(before: Array, after: Array, differs: Array) -> float:
    with np.errstate(invalid="ignore", over="ignore"):
        gaps = np.abs(np.subtract(after, before, dtype=np.result_type(before, after, np.float64)))
        # A NaN or an infinity that both have is no difference.
        largest = float(gaps.max())
        largest = float(gaps[differs].max()) if math.isnan(largest) else largest
    return math.inf if math.isnan(largest) else largest


def _blocks(tensor: Tensor) -> Generator[Array, None, None]:
    """Yield a tensor's bytes in blocks of a fixed number of elements, whatever its type and its file's chunks."""
    chunks = (chunk for chunk in tensor.data.produce())
    with closing(ahead(chunks) if tensor.nbytes > CHUNK_BYTES else chunks) as arriving:
        for block in Cursor(arriving, tensor.nbytes).pieces(_BLOCK_ELEMENTS * tensor.dtype.size):
            yield np.frombuffer(block, "u1")
