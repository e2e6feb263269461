"""The pairs of pose sequences, in whichever containers they were saved."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from modelops.base import limits
from modelops.base.errors import InputError, listed
from modelops.checkpoint.findings import notes_in
from modelops.checkpoint.reading import ClassPolicy
from modelops.exports.poses.sides import Name, Side, pair_across, pair_within
from modelops.formats.detection import read_file
from modelops.tensors.dtypes import Array
from modelops.tensors.streams import ByteSource, Cursor
from modelops.tensors.tensor import Tensor

_NUMBERS = (int, float, np.integer, np.floating)


@dataclass(frozen=True)
class Clip:
    index: int
    id: Name
    text: Name
    generated_shape: tuple[int, ...]
    reference_shape: tuple[int, ...]

    def __str__(self) -> str:
        return _clip_name(self.index, self.id)

    @property
    def paired_frames(self) -> int:
        return min(self.generated_shape[0], self.reference_shape[0])

    @property
    def frame_shape(self) -> tuple[int, ...]:
        """The shape of one frame: `[joints, coords]` if either side has a joint axis, and otherwise `[width]`."""
        return max(self.generated_shape[1:], self.reference_shape[1:], key=len)

    @property
    def width(self) -> int:
        return math.prod(self.frame_shape)


class Clips:
    """The clips of a pose file. All shapes are checked up front, and values are read one pair at a time.

    `reference` is a second file, with its name, that the references are taken from.
    """

    def __init__(
        self, file: ByteSource, name: str, policy: ClassPolicy, reference: tuple[ByteSource, str] | None = None
    ) -> None:
        self.name = name if reference is None else f"{name} and {reference[1]}"
        self.warnings: list[str] = []
        tree = self._read(file, policy)
        if reference is None:
            pairs = pair_within(tree, name)
        else:
            pairs = pair_across(tree, name, self._read(reference[0], policy), reference[1])
        self.warnings += pairs.warnings
        self.unused_references = pairs.unused_references
        self._sides = sides = (pairs.generated, pairs.reference)
        ids = pairs.generated.ids
        texts = [other if own is None else own for own, other in zip(*(side.texts for side in sides), strict=True)]
        shapes = [_shapes(side, ids) for side in sides]
        self.all = [Clip(index, *facts) for index, facts in enumerate(zip(ids, texts, *shapes, strict=True))]
        places = [side.label if reference is None else side.file for side in sides]
        if problems := [problem for clip in self.all if (problem := _mismatch(clip, self.all[0], places))]:
            raise InputError(listed(f"the shapes in {self.name} do not fit", problems))
        # A list can refer to one tensor any number of times, so a small file could expand without limit.
        size = file.size + (0 if reference is None else reference[0].size)
        if 4 * sum(map(math.prod, chain(*shapes))) > limits.expanded_bytes(size):
            raise InputError(f"the sequences in {self.name} expand past the limit for a file of its size.")

    def __iter__(self) -> Iterator[tuple[Clip, Array, Array]]:
        """Each clip with its generated and its reference frames, flat and float32."""
        arrays = (_arrays(side.sequences) for side in self._sides)
        for clip, generated, reference in zip(self.all, *arrays, strict=True):
            yield clip, generated.reshape(-1, clip.width), reference.reshape(-1, clip.width)

    def _read(self, file: ByteSource, policy: ClassPolicy) -> Any:
        checkpoint = read_file(file, (), policy)[0].without_unknown()
        self.warnings += notes_in(checkpoint.findings, warnings=True)
        return checkpoint.tree


def _shapes(side: Side, ids: Sequence[Name]) -> list[tuple[int, ...]]:
    shapes, held = [], side.sequences
    for index, clip_id in enumerate(ids):
        try:
            shape = _unnested(held)[0][1:] if isinstance(held, Tensor) else _unnested(held[index])[0]
            if len(shape) < 2 or 0 in shape[1:] or 4 * math.prod(shape[1:]) > limits.GIB:
                raise ValueError(f"has the shape {list(shape)}")
        except ValueError as error:
            raise InputError(
                f"{side.file}: {_clip_name(index, clip_id)} of {side.label} {error}.",
                "a sequence is numbers of shape [frames, joints, coords] or [frames, width].",
            ) from None
        shapes.append(shape)
    return shapes


def _clip_name(index: int, clip_id: object) -> str:
    return f"clip {index}" if clip_id is None else f"clip {index} ({clip_id!r:.100})"


def _mismatch(clip: Clip, first: Clip, places: Sequence[str]) -> str | None:
    if not _agree(clip.generated_shape[1:], clip.reference_shape[1:]):
        generated, reference = list(clip.generated_shape), list(clip.reference_shape)
        return f"{clip} has the shape {generated} in {places[0]} but {reference} in {places[1]}."
    if not _agree(clip.frame_shape, first.frame_shape):
        return f"{clip} has frames of shape {list(clip.frame_shape)}, but {first} has {list(first.frame_shape)}."
    return None


def _agree(one: tuple[int, ...], other: tuple[int, ...]) -> bool:
    """Whether two frame shapes are equal, or one is the other flattened."""
    return one == other or (1 in (len(one), len(other)) and math.prod(one) == math.prod(other))


def _unnested(node: Any) -> tuple[tuple[int, ...], list[Any]]:
    """The shape of a tensor or of nested lists, and the numbers or tensors at the bottom."""
    shape: tuple[int, ...] = ()
    level = [node]
    while level and all(isinstance(item, list | tuple) for item in level):
        if len(set(map(len, level))) > 1:
            raise ValueError("has rows of different lengths")
        shape, level = (*shape, len(level[0])), list(chain.from_iterable(level))
    kinds = set(map(type, level))
    if kinds == {Tensor}:
        if len({tensor.shape for tensor in level}) > 1:
            raise ValueError("has frames of different shapes")
        for dtype in {tensor.dtype for tensor in level}:
            if "complex" in dtype.name or (dtype.numpy is None and dtype.name != "bfloat16"):
                raise ValueError(f"is of type {dtype}")
        return shape + level[0].shape, level
    if not all(issubclass(kind, _NUMBERS) for kind in kinds):
        raise ValueError("holds values that are not plain numbers")
    if int in kinds and any(type(item) is int and item.bit_length() > 1000 for item in level):
        raise ValueError("holds a number that is too large")
    return shape, level


def _arrays(side: Any) -> Iterator[Array]:
    if not isinstance(side, Tensor):
        for node in side:
            leaves = _unnested(node)[1]
            yield _float32([leaf.numpy() for leaf in leaves] if leaves and isinstance(leaves[0], Tensor) else leaves)
        return
    # A stacked tensor is cut up as it is read, so that it is never in memory as a whole.
    cursor = Cursor(side.chunks(), side.nbytes)
    for _ in range(side.shape[0]):
        yield _float32(side.dtype.decode(cursor.take(side.nbytes // side.shape[0]).data))


def _float32(values: Any) -> Array:
    with np.errstate(over="ignore", invalid="ignore"):
        return np.asarray(values, "<f4")
