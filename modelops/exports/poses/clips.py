"""The pairs of pose sequences in a file, in whichever containers they were saved."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np

from modelops.core import limits
from modelops.core.dtypes import Array
from modelops.core.errors import InputError, listed
from modelops.core.findings import notes_in
from modelops.core.streams import ByteSource
from modelops.core.tensor import Tensor
from modelops.core.text import counted, some
from modelops.formats.detection import read_checkpoint

MAX_CLIPS = 1_000_000
_KEYS = ("outputs", "reference")
_NUMBERS = (int, float, np.integer, np.floating)


@dataclass(frozen=True)
class Clip:
    index: int
    id: str | int | None
    text: str | int | None
    generated_shape: tuple[int, ...]
    reference_shape: tuple[int, ...]

    def __str__(self) -> str:
        return _clip_name(self.index, self.id)

    @property
    def paired_frames(self) -> int:
        return min(self.generated_shape[0], self.reference_shape[0])

    @property
    def frame_shape(self) -> tuple[int, ...]:
        """`[joints, coords]` if either side says so, and otherwise `[width]`."""
        return max(self.generated_shape[1:], self.reference_shape[1:], key=len)

    @property
    def width(self) -> int:
        return math.prod(self.frame_shape)


class Clips:
    """Every shape is checked when this is made, and values are read one pair at a time."""

    def __init__(self, file: ByteSource, name: str, drop_unknown: bool) -> None:
        self.name = name
        checkpoint = read_checkpoint(file, drop_unknown=drop_unknown)[0].without_unknown()
        self.warnings = notes_in(checkpoint.findings, warnings=True)
        self._sides, keys = self._paired(checkpoint.tree)
        count = _length(self._sides[0])
        ids = keys or self._names(checkpoint.tree, "ids", count)
        texts = self._names(checkpoint.tree, "texts", count)
        shapes = [self._shapes(side, key, ids) for side, key in zip(self._sides, _KEYS, strict=True)]
        self.all = [Clip(index, *facts) for index, facts in enumerate(zip(ids, texts, *shapes, strict=True))]
        if problems := [problem for clip in self.all if (problem := _mismatch(clip, self.all[0]))]:
            raise InputError(listed(f"the shapes in {name} do not fit", problems))
        # One tensor can stand at any number of places in a list.
        if 4 * sum(map(math.prod, chain(*shapes))) > limits.expanded_bytes(file.size):
            raise InputError(f"the sequences in {name} expand past the limit for a file of its size.")

    def __iter__(self) -> Iterator[tuple[Clip, Array, Array]]:
        """Each clip with its generated and its reference frames, flat and float32."""
        for clip, generated, reference in zip(self.all, *map(_arrays, self._sides), strict=True):
            yield clip, generated.reshape(-1, clip.width), reference.reshape(-1, clip.width)

    def _paired(self, tree: Any) -> tuple[list[Any], list[Any] | None]:
        """The two sides, and the clips' ids if they are keyed by those."""
        hint = "it must be a dict with the generated sequences under 'outputs' and the true ones under 'reference'."
        if not isinstance(tree, Mapping):
            raise InputError(f"{self.name} does not hold a dict.", hint)
        if missing := [repr(key) for key in _KEYS if key not in tree]:
            present = some(map(repr, tree), 12) or "none"
            raise InputError(f"{self.name} has no {' and no '.join(missing)}; its keys are {present}.", hint)
        sides, ids = [tree[key] for key in _KEYS], None
        if all(isinstance(side, Mapping) for side in sides):
            if lone := [repr(key) for key in chain(*sides) if not all(key in side for side in sides)]:
                raise InputError(f"{self.name} has only one side, 'outputs' or 'reference', of clip {some(lone)}.")
            ids = [_plain_name(key) for key in sides[0]]
            sides = [[side[key] for key in sides[0]] for side in sides]
        for key, side in zip(_KEYS, sides, strict=True):
            if not (side.shape if isinstance(side, Tensor) else isinstance(side, list | tuple)):
                raise InputError(f"'{key}' in {self.name} is not a list of sequences or one stacked tensor.")
        generated, reference = map(_length, sides)
        if generated != reference:
            raise InputError(
                f"{self.name} has {counted(generated, 'generated sequence')} ('outputs') but "
                f"{counted(reference, 'reference')}, so clip {min(generated, reference)} has no partner.",
                "the two lists must be parallel.",
            )
        if not generated:
            raise InputError(f"{self.name} holds no sequences, so the export would be empty.")
        if generated > MAX_CLIPS:
            raise InputError(f"{self.name} holds {generated:,} sequences, and the limit is {MAX_CLIPS:,}.")
        return sides, ids

    def _names(self, tree: Mapping[Any, Any], key: str, count: int) -> Sequence[Any]:
        names = tree.get(key)
        if isinstance(names, Tensor) and names.shape == (count,):
            names = names.numpy().tolist()
        if isinstance(names, list | tuple) and len(names) == count:
            return [_plain_name(name) for name in names]
        if names is not None:
            self.warnings.append(f"'{key}' in {self.name} is not a list with one item per clip, so it was ignored.")
        return [None] * count

    def _shapes(self, side: Any, key: str, ids: Sequence[Any]) -> list[tuple[int, ...]]:
        shapes = []
        for index, clip_id in enumerate(ids):
            try:
                shape = _unnested(side)[0][1:] if isinstance(side, Tensor) else _unnested(side[index])[0]
                if len(shape) < 2 or 0 in shape[1:] or 4 * math.prod(shape[1:]) > limits.GIB:
                    raise ValueError(f"has the shape {list(shape)}")
            except ValueError as error:
                raise InputError(
                    f"{self.name}: {_clip_name(index, clip_id)} of '{key}' {error}.",
                    "a sequence is numbers of shape [frames, joints, coords] or [frames, width].",
                ) from None
            shapes.append(shape)
        return shapes


def _clip_name(index: int, clip_id: object) -> str:
    return f"clip {index}" if clip_id is None else f"clip {index} ({clip_id!r:.100})"


def _plain_name(name: Any) -> str | int | None:
    if isinstance(name, Tensor) and name.numel == 1:
        name = name.numpy().item()
    if isinstance(name, bytes):
        return name.decode(errors="backslashreplace")
    if isinstance(name, int | np.integer):
        return int(name) if abs(int(name)) < 1 << 63 else hex(name)
    if isinstance(name, list | tuple) and all(isinstance(word, str) for word in name):
        return " ".join(name)
    return name if isinstance(name, str) else None


def _length(side: Any) -> int:
    return side.shape[0] if isinstance(side, Tensor) else len(side)


def _mismatch(clip: Clip, first: Clip) -> str | None:
    if not _agree(clip.generated_shape[1:], clip.reference_shape[1:]):
        generated, reference = list(clip.generated_shape), list(clip.reference_shape)
        return f"{clip} has the shape {generated} in 'outputs' but {reference} in 'reference'."
    if not _agree(clip.frame_shape, first.frame_shape):
        return f"{clip} has frames of shape {list(clip.frame_shape)}, but {first} has {list(first.frame_shape)}."
    return None


def _agree(one: tuple[int, ...], other: tuple[int, ...]) -> bool:
    """Whether two frames' shapes are the same, or one is the other laid flat."""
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
    size, pending, chunks = side.nbytes // side.shape[0], bytearray(), side.chunks()
    for _ in range(side.shape[0]):
        while len(pending) < size:
            pending += next(chunks)
        yield _float32(side.dtype.decode(bytes(pending[:size])))
        del pending[:size]
    for _ in chunks:  # its CRC is checked at the very end
        pass


def _float32(values: Any) -> Array:
    with np.errstate(over="ignore", invalid="ignore"):
        return np.asarray(values, "<f4")
