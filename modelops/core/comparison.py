"""Comparing tensors: which were renamed, and where and how much one changed. Memory stays flat."""

import math
import re
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from modelops.core.dtypes import Array
from modelops.core.tensor import Tensor

_ROWS_LISTED = 100
_BLOCK_ELEMENTS = 1 << 18


@dataclass(frozen=True)
class Change:
    path: str
    before: str
    """Type and shape, such as `float32[5, 256]`."""
    after: str
    elements: int | None = None
    """How many differ. This and the rest are None when the shapes differ, or the types cannot be compared."""
    row_count: int | None = None
    rows: Sequence[int] | None = None
    """Indices along the first axis, up to the first hundred."""
    max_abs_difference: float | None = None


def pair_renames(removed: Mapping[str, Tensor], added: Mapping[str, Tensor]) -> dict[str, str]:
    """The old path of each added tensor that has the bytes of a removed one.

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


def compare(path: str, old: Tensor, new: Tensor) -> Change:
    same_type = old.dtype == new.dtype
    has_values = all(tensor.dtype.numpy or tensor.dtype.name == "bfloat16" for tensor in (old, new))
    if old.shape != new.shape or not (same_type or has_values):
        return Change(path, repr(old), repr(new))
    row_length = math.prod(old.shape[1:])
    rows: list[int] = []
    start = elements = row_count = 0
    last_row, largest = -1, 0.0
    for raw_before, raw_after in zip(_blocks(old), _blocks(new), strict=True):
        if has_values:
            before, after = old.dtype.decode(raw_before.data), new.dtype.decode(raw_after.data)
        if same_type:
            differs = (raw_before != raw_after).reshape(-1, old.dtype.size).any(axis=1)
        else:
            differs = (before != after) & ((before == before) | (after == after))
        if (places := np.flatnonzero(differs)).size:
            touched = np.unique((start + places) // row_length)
            touched = touched[touched > last_row]
            rows += touched[: _ROWS_LISTED - len(rows)].tolist()
            elements, row_count = elements + places.size, row_count + touched.size
            last_row = (start + int(places[-1])) // row_length
            if has_values:
                largest = max(largest, _largest_gap(before[places], after[places]))
        start += differs.size
    return Change(path, repr(old), repr(new), elements, row_count, rows, largest if has_values else None)


def _largest_gap(before: Array, after: Array) -> float:
    wide = np.result_type(before, after, np.float64)
    with np.errstate(invalid="ignore", over="ignore"):
        largest = float(np.abs(after.astype(wide) - before.astype(wide)).max())
    return math.inf if math.isnan(largest) else largest


def _blocks(tensor: Tensor) -> Iterator[Array]:
    """Its bytes, the same number of elements at a time whatever its type and however its file delivers them."""
    size, pending = _BLOCK_ELEMENTS * tensor.dtype.size, bytearray()
    for chunk in tensor.chunks():
        pending += chunk
        while len(pending) >= size:
            yield np.frombuffer(pending[:size], "u1")
            del pending[:size]
    if pending:
        yield np.frombuffer(pending, "u1")
