"""From one match of a rule to its results: which elements go where. Only shapes are needed."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

from modelops.base import limits
from modelops.base.errors import InputError
from modelops.base.text import size_text, some
from modelops.general_steps.remap.axes import REST, Lengths, Shape
from modelops.general_steps.remap.drafts import Draft
from modelops.general_steps.remap.matching import Match, Setting
from modelops.general_steps.remap.rule import Piece, Term
from modelops.tensors.dtypes import DTYPES, FLOATS, DType
from modelops.tensors.parts import Bands, Trace
from modelops.tensors.strides import dense_strides
from modelops.tensors.views import Demand, Fill, Filler, Move, Tiling, constant

Indices: TypeAlias = Mapping[str, int]
"""The position in each stack, or among the copies, that a key stands for."""


class Mover:
    def __init__(self, setting: Setting, match: Match, state: Mapping[str, Draft]) -> None:
        self._setting, self._rule, self._match, self._state = setting, setting.rule, match, state
        self._lengths = Lengths()
        self._measure()

    def results(self) -> list[tuple[str, Draft]]:
        """The new keys and their drafts, in the rule's order. An unstacked layer's tensors stand together."""
        rule = self._rule
        wanted = [(term, indices) for term in rule.targets for indices in self._each(rule.varying(term))]
        wanted.sort(key=lambda each: [each[1].get(name, math.inf) for name in self._counted(rule.targets)])
        drafts = [self._draft(*each, lambda piece: rule.suppliers.get(piece.names), rule.fill) for each in wanted]
        keys = [self._setting.key(term, self._match, indices) for term, indices in wanted]
        return list(zip(keys, _sharing(drafts), strict=True))

    @property
    def discarded(self) -> int:
        return sum(math.prod(self._lengths.known[name] for name in piece.names) for piece in self._rule.discarded)

    def as_filled(self) -> Iterator[tuple[str, Draft]]:
        """Each source of which a part must hold its fill, as it would be if it did."""
        filled = self._rule.filled
        for term, indices, key in self._members():
            if any(piece.names & filled.keys() for piece in self._rule.pieces[term]):
                draft = self._draft(term, indices, lambda piece: None if piece.names & filled.keys() else piece, filled)
                yield key, _sharing([draft])[0]

    def as_copied(self) -> Iterator[tuple[str, Draft]]:
        """Each source that repeats a part or a tensor, as it would be if the copies were equal."""
        rule = self._rule
        for term, indices, key in self._members() if rule.targets else ():
            first = {name: at if name in rule.stacked else 0 for name, at in indices.items()}
            if first != indices or any(rule.suppliers[piece.names] is not piece for piece in rule.pieces[term]):
                yield key, _sharing([self._draft(term, first, lambda piece: rule.suppliers[piece.names], {})])[0]

    def _members(self) -> Iterator[tuple[Term, Indices, str]]:
        for term, keys in self._match.members.items():
            for indices, key in keys.items():
                yield term, dict(zip(self._rule.varying(term), indices, strict=True)), key

    def _counted(self, side: Sequence[Term]) -> list[str]:
        return list(dict.fromkeys(name for term in side for name in self._rule.varying(term)))

    def _each(self, names: Sequence[str]) -> Iterator[dict[str, int]]:
        lengths = [self._lengths.known[name] for name in names]
        if (count := math.prod(max(length, 1) for length in lengths)) > limits.MAX_REPEATS:
            raise InputError(f"{self._subject} stands for {count:,} tensors, and the limit is {limits.MAX_REPEATS:,}.")
        return (dict(zip(names, indices, strict=True)) for indices in itertools.product(*map(range, lengths)))

    @property
    def _subject(self) -> str:
        return next((f"{key} {list(self._state[key].shape)}" for key in self._match.keys), "the new tensor")

    def _measure(self) -> None:
        rule, setting, match, known = self._rule, self._setting, self._match, self._lengths.known
        terms = (*rule.sources, *rule.targets)
        names = dict.fromkeys(name for term in terms for name in (*term.pattern.names, *rule.varying(term)))
        known |= {name: setting.size(name) for name in rule.sizes if name in names}
        counts = {name: len(setting.loops[name]) for name in self._counted(terms) if name in setting.loops}
        for _, indices, _ in self._members():
            counts |= {name: max(counts.get(name, 0), at + 1) for name, at in indices.items()}
        for name, count in counts.items():
            if known.setdefault(name, count) < count:
                raise InputError(f"<{name}> has {count} values for {self._subject}, but `sizes` says {known[name]}.")
        for term in rule.sources:
            if term not in match.members:
                missing = setting.key(term, match, dict.fromkeys(rule.varying(term), 0))
                raise InputError(f"{self._subject} is there, but {missing} is not.", "a match needs all of `from`.")
            for indices in self._each(rule.varying(term)):
                if tuple(indices.values()) not in match.members[term]:
                    missing = setting.key(term, match, indices)
                    raise InputError(f"{missing} is missing.", "a stack is numbered from 0, with no gap.")
        if rule.targets and (others := [key for key in match.keys if self._state[key].dtype is None]):
            raise InputError(f"{others[0]} is not a plain tensor.", "it can only be renamed or dropped.")
        self._lengths.infer({key: (term.pattern, self._state[key].shape) for term, _, key in self._members()})
        if unknown := [name for name in names if name not in known]:
            raise InputError(f"nothing gives the length of {some(unknown)} for {self._subject}.", "add it to `sizes`.")

    def _draft(
        self, term: Term, indices: Indices, supplier: Callable[[Piece], Piece | None], fillers: Mapping[str, Filler]
    ) -> Draft:
        """One tensor of `term`. Each piece is taken from the one that `supplier` gives, or else is filled."""
        rule, factors = self._rule, term.pattern.factors
        inputs: dict[str, int] = {}
        moves, fills, moved, filled = [], [], [], []
        for piece in rule.pieces[term]:
            if (source := supplier(piece)) is None:
                value = next(value for name, value in fillers.items() if name in piece.names)
                axis = max(range(len(factors)), key=lambda axis: len(factors[axis]), default=0)
                fills.append(Fill(*self._box(piece, {}), value, axis))
                filled.append(Trace("", "", self._rows(piece, {}), f"filled with {value}", (), self._bands(piece, {})))
                continue
            varying = rule.varying(source.term)
            steps = dense_strides(self._lengths.of(source.term.pattern.factors))
            strides = tuple(dict(zip(source.axes, steps, strict=True)).get(name, 0) for name in piece.axes) or (0,)
            for more in self._each([name for name in varying if name in rule.stacked and name not in indices]):
                at = {**indices, **more}
                key = self._match.members[source.term][tuple(at.get(name, 0) for name in varying)]
                offset = sum(start * step for start, step in zip(self._box(source, at)[0], steps, strict=False))
                moves.append(Move(*self._box(piece, at), inputs.setdefault(key, len(inputs)), offset, strides))
                moved.append(self._part(source, piece, at))
        shape = self._lengths.shape(term.pattern)
        if len(shape) > limits.MAX_DIMENSIONS or not limits.is_possible_shape(shape, 16):
            raise InputError(f"{self._subject} cannot become {list(shape)}, with {self._lengths}.")
        boxes: list[Move | Fill] = [*moves, *fills]
        parts = tuple(part for box, part in zip(boxes, moved + filled, strict=True) if 0 not in box.shape)
        plan = Tiling(
            self._lengths.of(factors) or (1,),
            tuple(move for move in moves if 0 not in move.shape),
            tuple(fill for fill in fills if 0 not in fill.shape),
        )
        drafts = {key: self._state[key] for key in inputs}
        return Draft(shape, self._dtype(drafts, plan, shape), None, plan, tuple(drafts.values()), parts=parts)

    def _box(self, piece: Piece, at: Indices) -> tuple[Shape, Shape]:
        """Where a piece starts in its tensor, and its shape, with one axis for each factor of the pattern."""
        known, starts = self._lengths.known, []
        for name, factor in zip(piece.axes, piece.term.pattern.factors, strict=True):
            before = factor[: piece.part] if len(factor) > 1 else ()
            starts.append(sum(known[part] for part in before) + at.get(name, 0))
        return tuple(starts) or (0,), tuple(1 if name in at else known[name] for name in piece.axes) or (1,)

    def _part(self, source: Piece, target: Piece, at: Indices) -> Trace:
        before, after = ([name for name in piece.axes if name not in at] for piece in (source, target))
        taken, placed, old, new = self._rows(source, at), self._rows(target, at), source.term, target.term
        is_reshaped = not (taken or placed) and self._lengths.shape(old.pattern) != self._lengths.shape(new.pattern)
        how = f"{old.pattern.text} -> {new.pattern.text}" if before != after or is_reshaped else ""
        return Trace("", taken, placed, how, self._bands(source, at), self._bands(target, at))

    def _bands(self, piece: Piece, at: Indices) -> Bands:
        grid = self._lengths.of(piece.term.pattern.factors)
        axes = zip(grid, dense_strides(grid), *self._box(piece, at), strict=False)
        return tuple((whole * step, start * step, (start + n) * step) for whole, step, start, n in axes if n < whole)

    def _rows(self, piece: Piece, at: Indices) -> str:
        """Say where a piece lies in its tensor, such as `rows 0:64`."""
        texts, boxes, axis = [], zip(*self._box(piece, at), strict=True), 0
        for factors in piece.term.pattern.axes:
            lengths = self._lengths.of(factors)
            for number, (whole, (start, length)) in enumerate(zip(lengths, boxes, strict=False)):
                if length != whole:
                    step = math.prod(lengths[number + 1 :])
                    every = f" of every {whole * step}" if math.prod(lengths[:number]) > 1 else ""
                    texts.append(
                        f"{f'axis {axis} at' if axis else 'rows'} {start * step}:{(start + length) * step}{every}"
                    )
            axis += len(self._lengths.rest or ()) if factors == ((REST,),) else 1
        return ", ".join(texts)

    def _dtype(self, inputs: Mapping[str, Draft], plan: Tiling, shape: Shape) -> DType:
        dtypes = {draft.dtype for draft in inputs.values()} or {self._state[key].dtype for key in self._match.keys[:1]}
        if len(dtypes) > 1:
            found = some({draft.dtype: f"{key} is {draft.dtype}" for key, draft in inputs.items()}.values())
            raise InputError(f"tensors of different types cannot be joined: {found}.", "cast them first.")
        dtype = next(filter(None, dtypes), None) or self._usual_dtype()
        if dtype.packed_bits and (
            any(draft.shape[-1:] != shape[-1:] for draft in inputs.values())
            or any(move.strides[-1] != 1 or move.shape[-1] % shape[-1] for move in plan.moves)
        ):
            raise InputError(f"{self._subject} is {dtype}, whose last axis is packed, so that axis must stay as it is.")
        if (size := sum(math.prod(fill.shape) for fill in plan.fills) * dtype.size) > limits.MAX_FILLED_BYTES:
            limit = size_text(limits.MAX_FILLED_BYTES)
            raise InputError(f"{size_text(size)} would be filled, with {self._lengths}, and the limit is {limit}.")
        for fill in plan.fills:
            if fill.value == "mean" and not plan.moves:
                raise InputError(f"{self._subject} has no other part to take the mean of.", "fill it with a number.")
            if not _can_hold(dtype, fill.value):
                raise InputError(f"{self._subject} is {dtype}, which cannot be filled with {fill.value}.")
        return dtype

    def _usual_dtype(self) -> DType:
        tally = Counter(tensor.dtype for tensor in self._setting.network.tensors.values() if tensor.dtype.is_floating)
        return tally.most_common(1)[0][0] if tally else DTYPES["float32"]


def _can_hold(dtype: DType, value: Filler) -> bool:
    if value == "mean":
        return dtype.name in FLOATS
    try:
        raw = constant(dtype, value)
    except (InputError, OverflowError):
        return False
    return not dtype.count_non_finite(raw) if dtype.exponent or not value else bool(dtype.decode(raw)[0] == value)


def _sharing(drafts: Sequence[Draft]) -> list[Draft]:
    """Settle how the results of one match share their sources. One that is its source unchanged becomes that."""
    seen: Counter[object] = Counter()
    numbered = []
    for draft in drafts:
        identity = draft.inputs if (is_whole := _is_unchanged(draft)) else (draft.tiling, draft.inputs)
        numbered.append(draft.inputs[0] if is_whole and not seen[identity] else replace(draft, copy=seen[identity]))
        seen[identity] += 1
    sources = {source for draft in drafts for source in draft.inputs}
    views = [draft for draft in numbered if draft not in sources]
    counts, ends = Counter(source for draft in views for source in draft.inputs), _ends(views)
    return [
        draft
        if draft in sources
        else replace(draft, demands=tuple(Demand(counts[each], ends.get(each)) for each in draft.inputs))
        for draft in numbered
    ]


def _is_unchanged(draft: Draft) -> bool:
    if len(draft.inputs) != 1 or draft.shape != draft.inputs[0].shape:
        return False
    runs, at = draft.tiling.runs, 0
    for run in runs or ():
        if run.offset != at:
            return False
        at += math.prod(run.shape)
    return runs is not None


def _ends(views: Sequence[Draft]) -> dict[Draft, int]:
    """Where the last run of each source ends, if the views can take their runs from one pass over each, in order."""
    if any(view.tiling.runs is None for view in views):
        return {}
    ends: dict[Draft, int] = {}
    for view in sorted(views, key=lambda view: [run.offset for run in view.tiling.runs or ()]):
        for run in view.tiling.runs or ():
            if run.offset < ends.get(source := view.inputs[run.source], 0):
                return {}
            ends[source] = run.offset + math.prod(run.shape)
    return ends
