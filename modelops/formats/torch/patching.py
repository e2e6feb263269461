"""Copying a pt2 archive or a torch zip file with new values in its storages.

The graph or the pickle is copied as it is, so the result loads as its source did, and is exactly as safe to load.
"""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from modelops.base.errors import InputError
from modelops.base.limits import CHUNK_BYTES
from modelops.base.path_patterns import grouped
from modelops.base.progress import Advance, track
from modelops.formats.blocks import Block, View
from modelops.formats.torch.archive import read_archive
from modelops.formats.torch.pt2 import NESTED_WEIGHTS, is_pt2
from modelops.formats.torch.zip_write import ALIGNMENT, MAX_ALIGNMENT, AlignedZip
from modelops.tensors.data import Data
from modelops.tensors.dtypes import Array, Chunk
from modelops.tensors.streams import ByteSource, Cursor, Sink
from modelops.tensors.tensor import Tensor

_COMPILED = re.compile(r"[^/]+/(data/(?!weights/|constants/|sample_inputs/)|xl_model_weights).*")
_CONSTANT = re.compile(r"[^/]+/data/constants/tensor_\d+")
_OVERLAP_WORK = 100_000
"""How many candidates NumPy may try before two views are assumed to overlap."""


class _NotPatchableError(Exception):
    """The file cannot be patched. The message gives the reason, and is shown to users."""


@dataclass(frozen=True)
class _Plan:
    entries: Mapping[str, Block]
    alignment: int
    changes: Mapping[View, Tensor]
    """The new values for each view that has any."""


@dataclass
class _Region:
    """A range of a storage's bytes, and the views within it. Views share a region only if their extents overlap."""

    start: int
    stop: int
    views: list[View]


def why_not_patchable(file: ByteSource, before: Mapping[str, Tensor], after: Mapping[str, Tensor]) -> str | None:
    """A short reason why no copy of `file` can hold the tensors `after`, or None. Reads no tensor data.

    Args:
        file: The checkpoint file.
        before: Its tensors by path, as `read_file` gave them.
        after: The tensors after some steps. One counts as changed unless it has the same `Data` as before.
    """
    try:
        _plan(file, before, after)
    except _NotPatchableError as reason:
        return str(reason)
    return None


def write_patched(file: ByteSource, before: Mapping[str, Tensor], after: Mapping[str, Tensor], sink: Sink) -> None:
    """Copy `file` to `sink`, with the values of `after` in the places of `before`.

    Each changed tensor is read once, and so hashed. The others are copied with their storages, and are not hashed.

    Raises:
        InputError: `why_not_patchable` has a reason. Nothing is written.
        CheckError: An entry of `file` fails its CRC check. What was written lacks a zip directory.
    """
    try:
        plan = _plan(file, before, after)
    except _NotPatchableError as reason:
        raise InputError(f"{file.name} cannot be copied with the new weights: {reason}.") from None
    changed = grouped((view for view in plan.changes if view.size), lambda view: _identity(view.block))
    for view, tensor in plan.changes.items():
        if not view.size:
            tensor.sha256()
    total = sum(entry.size for entry in plan.entries.values())
    with track("Writing", total) as advance, AlignedZip(sink, plan.alignment) as archive:
        for name, entry in plan.entries.items():
            views = changed.get(_identity(entry))
            chunks = _patched(views, plan.changes) if views else entry.chunks(0, entry.size)
            archive.add_as_torch(name, entry.size, _reporting(chunks, advance))


def _plan(file: ByteSource, before: Mapping[str, Tensor], after: Mapping[str, Tensor]) -> _Plan:
    _require_same_structure(before, after)
    if bytes(file.read(0, min(file.size, 4))) != b"PK\x03\x04":
        raise _NotPatchableError("the file is not in torch's zip format")
    entries = read_archive(file)
    constants = _pt2_constants(entries) if is_pt2(entries) else set()
    stored = {_identity(entry) for entry in entries.values()}
    names = {tensor.data: name for name, tensor in reversed(list(before.items()))}
    changes: dict[View, Tensor] = {}
    for name, tensor in before.items():
        view = tensor.data
        if after[name].data is view:
            continue
        if not isinstance(view, View) or _identity(view.block) not in stored:
            raise _NotPatchableError(f"{name} is not kept in one of the archive's storages")
        if view.size and _overlaps_itself(view):
            raise _NotPatchableError(f"elements of {name} share their memory, as in an expanded tensor")
        if view.size and (view.block.size, view.block.crc) in constants:
            raise _NotPatchableError(f"one of the program's constants may be a copy of {name}, and would not change")
        changes[view] = after[name]
    for block in dict.fromkeys(view.block for view in changes):
        _require_no_overlap(block, changes, names)
    return _Plan(entries, _alignment(entries), changes)


def _identity(block: Block) -> tuple[object, ...]:
    """Return a key that is the same for an entry's block each time that the archive is read."""
    return block.label, block.position, block.size, block.crc


def _require_same_structure(before: Mapping[str, Tensor], after: Mapping[str, Tensor]) -> None:
    first_before: dict[Data, str] = {}
    first_after: dict[Data, str] = {}
    for name, old in before.items():
        if (new := after.get(name)) is None:
            raise _NotPatchableError(f"{name} was dropped or renamed")
        if new.dtype != old.dtype:
            raise _NotPatchableError(f"{name} is now {new.dtype}")
        if new.shape != old.shape:
            raise _NotPatchableError(f"{name} now has the shape {list(new.shape)}")
        was_tied, is_tied = first_before.setdefault(old.data, name), first_after.setdefault(new.data, name)
        if was_tied not in (name, is_tied):
            raise _NotPatchableError(f"{name} is no longer tied to {was_tied}")
        if is_tied != was_tied:
            raise _NotPatchableError(f"{name} is now tied to {is_tied}")
    for name in after:
        if name not in before:
            raise _NotPatchableError(f"{name} was added")


def _pt2_constants(entries: Mapping[str, Block]) -> set[tuple[int, int | None]]:
    """Return the size and CRC of each constant's storage. Refuses an archive with nested or compiled weights.

    A constant that was a view of a weight is saved as a second copy of the whole storage, and the equal bytes are the
    only sign of that.
    """
    for name in entries:
        if NESTED_WEIGHTS.fullmatch(name):
            raise _NotPatchableError("the archive is from before torch 2.9, and has its weights in a nested file")
        if _COMPILED.fullmatch(name):
            raise _NotPatchableError(f"the archive also holds {name}, which may have its own copy of the weights")
    return {(entry.size, entry.crc) for name, entry in entries.items() if _CONSTANT.fullmatch(name)}


def _alignment(entries: Mapping[str, Block]) -> int:
    """The boundary that the file says its storages start on."""
    for name, entry in entries.items():
        if name.partition("/")[2] == ".storage_alignment":
            text = entry.content()
            if not re.fullmatch(rb"[1-9][0-9]{0,4}", text) or int(text) > MAX_ALIGNMENT:
                raise _NotPatchableError(f"the file's storage alignment is not a number from 1 to {MAX_ALIGNMENT:,}")
            return int(text)
    return ALIGNMENT


def _require_no_overlap(block: Block, changes: Mapping[View, Tensor], names: Mapping[Data, str]) -> None:
    """Refuse if a changed view overlaps another, even one outside the state dict such as a non-persistent buffer."""
    for region in _regions(view for view in block.views if view.size):
        for view in region.views:
            if view not in changes:
                continue
            for other in region.views:
                if other is not view and _overlap(view, other):
                    name = names.get(other, "a tensor outside the state dict")
                    raise _NotPatchableError(f"{names[view]} shares memory with {name}")


def _axes(view: View) -> list[tuple[int, int]]:
    """The stride and length of each axis that has more than one element."""
    return [(stride, length) for stride, length in zip(view.strides, view.shape, strict=True) if length != 1]


def _extent(view: View) -> tuple[int, int]:
    """The first byte of a view that is not empty, and the byte after its last."""
    last = view.offset + sum(stride * (length - 1) for stride, length in _axes(view))
    return view.offset * view.dtype.size, (last + 1) * view.dtype.size


def _regions(views: Iterable[View]) -> list[_Region]:
    regions: list[_Region] = []
    for view in sorted(views, key=_extent):
        start, stop = _extent(view)
        if not regions or start >= regions[-1].stop:
            regions.append(_Region(start, stop, []))
        regions[-1].stop = max(regions[-1].stop, stop)
        regions[-1].views.append(view)
    return regions


def _overlaps_itself(view: View) -> bool:
    """Whether a view's elements may share memory.

    The answer is no only if each stride exceeds the span of all the smaller ones, which slicing and permuting always
    preserve.
    """
    span = 1
    for stride, length in sorted(_axes(view)):
        if stride < span:
            return True
        span += stride * (length - 1)
    return False


def _overlap(first: View, second: View) -> bool:
    region, *others = _regions((first, second))
    if others:
        return False
    if first.is_contiguous and second.is_contiguous:
        return True
    try:
        # NumPy works from the addresses alone, so this memory is never touched.
        memory = np.empty(region.stop - region.start, "u1")
        arrays = _laid_over(memory, region.start, first), _laid_over(memory, region.start, second)
        return bool(np.shares_memory(*arrays, max_work=_OVERLAP_WORK))  # type: ignore[arg-type]
    except (RuntimeError, MemoryError):  # too hard to decide
        return True


def _laid_over(memory: Array, start: int, view: View) -> Array:
    """Return `view` as an array of raw bits over `memory`, which holds its storage from the byte `start` onwards."""
    size, axes = view.dtype.size, _axes(view)
    element = np.dtype(f"u{size}" if size <= 8 else f"V{size}")
    shape, strides = [length for _, length in axes], [stride * size for stride, _ in axes]
    return np.ndarray(shape, element, memory.data, view.offset * size - start, strides)


def _patched(views: Sequence[View], changes: Mapping[View, Tensor]) -> Iterator[Chunk]:
    """The bytes of the storage that `views` are in, with their new values."""
    block = views[0].block
    if views[0].size == block.size and views[0].is_contiguous:
        yield from changes[views[0]].chunks()
        block.verify()  # costs nothing if the new values were computed from the old
        return
    old = Cursor(block.chunks(0, block.size), block.size)
    for region in _regions(views):
        yield from old.until(region.start)
        if len(region.views) == 1 and region.views[0].is_contiguous:
            yield from changes[region.views[0]].chunks()
            old.skip_to(region.stop)
        else:
            yield from _scattered(region, old.take(region.stop - region.start), changes)
    yield from old.until(block.size)


def _scattered(region: _Region, memory: Array, changes: Mapping[View, Tensor]) -> Iterator[Chunk]:
    """Write the new values of a region's views over its old bytes in `memory`, and yield the result."""
    for view in region.views:
        target, filled = _laid_over(memory, region.start, view), 0
        for chunk in changes[view].chunks():
            values = np.frombuffer(chunk, target.dtype)
            target.flat[filled : filled + len(values)] = values
            filled += len(values)
    for start in range(0, len(memory), CHUNK_BYTES):
        yield memory[start : start + CHUNK_BYTES].tobytes()


def _reporting(chunks: Iterable[Chunk], advance: Advance) -> Iterator[Chunk]:
    for chunk in chunks:
        yield chunk
        advance(len(chunk))
