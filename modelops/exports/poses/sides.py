"""Which generated sequence goes with which reference, in one file or across two."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, TypeAlias

import numpy as np

from modelops.base.errors import InputError
from modelops.base.text import counted, some
from modelops.tensors.tensor import Tensor

MAX_CLIPS = 1_000_000
_OUTPUTS, _REFERENCE, _WRAPPER = "outputs", "reference", "poses_3d"

Name: TypeAlias = str | int | None


@dataclass(frozen=True)
class Side:
    """The generated sequences, or the references."""

    sequences: Any
    """The sequences, as a list or as one stacked tensor."""
    file: str
    label: str
    """The side's name within its file, for messages, such as `'outputs'`."""
    ids: Sequence[Name]
    texts: Sequence[Name]

    def __len__(self) -> int:
        return len(self.ids)


@dataclass(frozen=True)
class Pairs:
    """The generated sequences and their references, in the same order."""

    generated: Side
    reference: Side
    warnings: Sequence[str]
    unused_references: Sequence[Name] = ()
    """The ids of a second file's clips for which nothing was generated."""


def pair_within(tree: Any, file: str) -> Pairs:
    """Pair the `outputs` and `reference` of one file: by id if both are keyed by it, and otherwise by position."""
    hint = (
        f"it must be a dict with the generated sequences under '{_OUTPUTS}' and the true ones under '{_REFERENCE}'. "
        "For references in a second file, keyed by clip id, add --reference."
    )
    if not isinstance(tree, Mapping):
        raise InputError(f"{file} does not hold a dict.", hint)
    if missing := [repr(key) for key in (_OUTPUTS, _REFERENCE) if key not in tree]:
        present = some(map(repr, tree), 12) or "none"
        raise InputError(f"{file} has no {' and no '.join(missing)}; its keys are {present}.", hint)
    outputs, references = tree[_OUTPUTS], tree[_REFERENCE]
    if isinstance(outputs, Mapping) and isinstance(references, Mapping):
        if lone := [repr(key) for key in chain(outputs, references) if key not in outputs or key not in references]:
            raise InputError(f"{file} has only one side, 'outputs' or 'reference', of clip {some(lone)}.")
        references = {key: references[key] for key in outputs}
    elif isinstance(outputs, Mapping) or isinstance(references, Mapping):
        raise _not_sequences(file, _OUTPUTS if isinstance(outputs, Mapping) else _REFERENCE)
    generated, reference = _side(outputs, file, _OUTPUTS), _side(references, file, _REFERENCE)
    if len(generated) != len(reference):
        raise InputError(
            f"{file} has {counted(len(generated), 'generated sequence')} ('outputs') but "
            f"{counted(len(reference), 'reference')}, so clip {min(len(generated), len(reference))} has no partner.",
            "the two lists must be parallel.",
        )
    _require_some(generated)
    warnings: list[str] = []
    return Pairs(_with_names(generated, tree, warnings), reference, warnings)


def pair_across(tree: Any, file: str, reference_tree: Any, reference_file: str) -> Pairs:
    """Give each generated sequence the reference that has its id in a second file."""
    warnings: list[str] = []
    generated = _identified(tree, file, _OUTPUTS, warnings)
    reference = _identified(reference_tree, reference_file, _REFERENCE, warnings)
    if (file, generated.label) == (reference_file, reference.label):
        raise InputError(
            f"{file} is both the source and the reference, so each clip would be compared with itself.",
            "the source is the file of generated sequences, and the reference that of the true ones.",
        )
    if _OUTPUTS in tree and _REFERENCE in tree and file != reference_file:
        warnings.append(f"The references are those of {reference_file}, so '{_REFERENCE}' in {file} was not used.")
    if repeated := [repr(clip) for clip, count in Counter(reference.ids).items() if count > 1]:
        raise InputError(f"{reference_file} has several references for clip {some(repeated)}.", "keep one of each.")
    places = {clip: place for place, clip in enumerate(reference.ids)}
    if missing := [repr(clip) for clip in generated.ids if clip not in places]:
        raise InputError(
            f"{reference_file} has no reference for {counted(len(missing), 'clip')} of {file}: {some(missing)}.",
            f"ids must match exactly, and its own are {some(map(repr, reference.ids))}.",
        )
    wanted = set(generated.ids)
    if unused := [clip for clip in reference.ids if clip not in wanted]:
        warnings.append(
            f"{file} has no sequence for {len(unused):,} of the {counted(len(reference), 'clip')} in {reference_file}, "
            f"so the chunks and metrics leave out {some(map(repr, unused))}."
        )
    return Pairs(generated, _in_order(reference, [places[clip] for clip in generated.ids]), warnings, unused)


def _identified(tree: Any, file: str, key: str, warnings: list[str]) -> Side:
    """Read one side from its own file, with an id for every clip.

    The file is either a dict keyed by clip id, or has its sequences under `key`.
    """
    hint = f"save a dict from clip id to sequence, or one with the parallel lists '{key}' and 'ids'."
    if not isinstance(tree, Mapping):
        raise InputError(f"{file} does not hold a dict, so its sequences have no clip ids to be paired by.", hint)
    if (entry := next((name for name in (key, _WRAPPER) if name in tree), None)) is None:
        side = _side(tree, file, None)
    else:
        side = _with_names(_side(tree[entry], file, entry), tree, warnings)
    _require_some(side)
    if None in side.ids:
        raise InputError(f"clip {side.ids.index(None)} of {file} has no id to be paired by.", hint)
    return side


def _side(held: Any, file: str, key: str | None) -> Side:
    label = "the file" if key is None else repr(key)
    if isinstance(held, Mapping):
        clips = [item if isinstance(item, Mapping) else {_WRAPPER: item} for item in held.values()]
        for clip_id, clip in zip(held, clips, strict=True):
            if _WRAPPER not in clip:
                raise InputError(
                    f"{file}: clip {clip_id!r:.100} is a dict without '{_WRAPPER}'; "
                    f"its keys are {some(map(repr, clip), 12) or 'none'}.",
                    f"a clip is a sequence, or a dict with the sequence under '{_WRAPPER}'.",
                )
        ids, texts = [_plain_name(name) for name in held], [_plain_name(clip.get("text")) for clip in clips]
        return Side([clip[_WRAPPER] for clip in clips], file, label, ids, texts)
    if not (held.shape if isinstance(held, Tensor) else isinstance(held, list | tuple)):
        raise _not_sequences(file, key)
    count = held.shape[0] if isinstance(held, Tensor) else len(held)
    _require_few(count, file)
    return Side(held, file, label, [None] * count, [None] * count)


def _with_names(side: Side, tree: Mapping[Any, Any], warnings: list[str]) -> Side:
    """Fill in ids and texts from the file's `ids` and `texts` lists, where the clips have none of their own."""

    def names(key: str, own: Sequence[Name]) -> Sequence[Name]:
        if any(name is not None for name in own) or (listed := tree.get(key)) is None:
            return own
        if isinstance(listed, Tensor) and listed.shape == (len(side),):
            listed = listed.numpy().tolist()
        if isinstance(listed, list | tuple) and len(listed) == len(side):
            return [_plain_name(name) for name in listed]
        warnings.append(f"'{key}' in {side.file} is not a list with one item per clip, so it was ignored.")
        return own

    return replace(side, ids=names("ids", side.ids), texts=names("texts", side.texts))


def _in_order(side: Side, places: Sequence[int]) -> Side:
    if places == list(range(len(side))):
        return side
    if isinstance(side.sequences, Tensor):
        raise InputError(
            f"{side.label} in {side.file} is one stacked tensor, whose clips are not the generated ones in order.",
            "save the references as a dict from clip id to sequence.",
        )
    sequences, ids, texts = ([items[place] for place in places] for items in (side.sequences, side.ids, side.texts))
    return replace(side, sequences=sequences, ids=ids, texts=texts)


def _require_some(side: Side) -> None:
    if not side:
        raise InputError(f"{side.file} holds no sequences, so the export would be empty.")
    _require_few(len(side), side.file)


def _require_few(count: int, file: str) -> None:
    if count > MAX_CLIPS:
        raise InputError(f"{file} holds {count:,} sequences, and the limit is {MAX_CLIPS:,}.")


def _not_sequences(file: str, key: str | None) -> InputError:
    return InputError(f"'{key}' in {file} is not a list of sequences or one stacked tensor.")


def _plain_name(name: Any) -> Name:
    if isinstance(name, Tensor) and name.numel == 1:
        name = name.numpy().item()
    if isinstance(name, bytes):
        return name.decode(errors="backslashreplace")
    if isinstance(name, int | np.integer):
        return int(name) if abs(int(name)) < 1 << 63 else hex(name)
    if isinstance(name, list | tuple) and all(isinstance(word, str) for word in name):
        return " ".join(name)
    return name if isinstance(name, str) else None
