"""One rule as a value: how it is written, what must hold of it before any checkpoint is seen, and its reverse."""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from pydantic_core import core_schema

from modelops.base.errors import InputError
from modelops.base.forms import raise_all, several
from modelops.base.yaml_text import YamlMap, parsed
from modelops.general_steps.remap.axes import REST, Pattern
from modelops.general_steps.remap.expressions import Expression
from modelops.general_steps.remap.templates import Template
from modelops.tensors.views import Filler

_FIELDS = ("from", "to", "sizes", "for", "fill", "discard", "filled")


@dataclass(frozen=True, eq=False)
class Term:
    """One entry of `from` or `to`."""

    template: Template
    pattern: Pattern


@dataclass(frozen=True)
class Piece:
    """A term's whole tensor, or one part of its sum. Pieces with the same `names` hold the same values."""

    term: Term
    part: int
    axes: tuple[str, ...]
    """One name for each of the pattern's factors."""
    names: frozenset[str]
    """The `axes`, and the placeholders that stand for an axis."""


@dataclass(frozen=True, eq=False)
class Rule:
    sources: tuple[Term, ...]
    targets: tuple[Term, ...]
    sizes: Mapping[str, Expression]
    loops: Mapping[str, tuple[str, ...] | Expression]
    fill: Mapping[str, Filler]
    discard: tuple[str, ...]
    filled: Mapping[str, Filler]
    """What discarded parts must hold. It is what `fill` becomes in reverse."""
    where: str = field(default="", repr=False)

    @classmethod
    def from_yaml(cls, given: Any) -> "Rule":
        """Read a rule from a recipe, a flag or a record."""
        if isinstance(given, Rule):
            return given
        if not isinstance(given, dict):
            raise InputError(f"{given!r:.80} is not a rule.", "write it as `{from: old.<rest*>, to: new.<rest*>}`.")
        problems: list[InputError] = []
        written = (given if isinstance(given, YamlMap) else YamlMap(given)).with_known_keys(_FIELDS, problems)
        raise_all("the rule is not valid", (InputError(p.message.removeprefix(": "), p.hint) for p in problems))
        try:
            return cls(
                _terms(written, "from"),
                _terms(written, "to"),
                {name: Expression.parse(size) for name, size in _entries(written, "sizes")},
                {name: _loop(values) for name, values in _entries(written, "for")},
                {name: _filler(value) for name, value in _entries(written, "fill")},
                tuple(map(str, several(written.get("discard")))),
                {name: _filler(value) for name, value in _entries(written, "filled")},
                written.where(),
            ).checked()
        except InputError as error:
            raise written.locate(error) from None

    def as_json(self) -> dict[str, Any]:
        """The rule without its line. Job keys sort a mapping's keys, so entries whose order matters form a list."""
        is_plain = self.is_keys_only
        sides = {
            side: terms[0].template.text if is_plain and terms else [{t.template.text: t.pattern.text} for t in terms]
            for side, terms in (("from", self.sources), ("to", self.targets))
        }
        loops = [{name: v.text if isinstance(v, Expression) else list(v)} for name, v in self.loops.items()]
        others = {"sizes": [{name: size.text} for name, size in self.sizes.items()], "for": loops}
        fills = {"fill": dict(self.fill), "discard": sorted(self.discard), "filled": dict(self.filled)}
        return sides | {name: value for name, value in (others | fills).items() if value}

    def __str__(self) -> str:
        """The text by which a hook rule's key knows it, which must never change."""
        return json.dumps(self.as_json(), sort_keys=True)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> core_schema.CoreSchema:
        return core_schema.no_info_plain_validator_function(
            cls.from_yaml,
            json_schema_input_schema=core_schema.dict_schema(),
            serialization=core_schema.plain_serializer_function_ser_schema(cls.as_json),
        )

    def reverse(self) -> "Rule":
        fill = {**{name: self.fill[name] for name in self.fill if name not in self._own(self.targets)}, **self.filled}
        made = {name: value for name, value in self.fill.items() if name not in fill}
        try:
            if lost := [piece for piece in self.discarded if piece.names.isdisjoint(fill)]:
                what = f"discards {' '.join(sorted(lost[0].names & set(self.discard)))} of" if self.targets else "drops"
                hint = "give the rule a `fill` for it, and the `sizes` that making it takes."
                raise InputError(f"it {what} {lost[0].term.template.text}, which cannot come back.", hint)
            swapped = replace(self, sources=self.targets, targets=self.sources)
            return replace(swapped, fill=fill, discard=tuple(made), filled=made).checked()
        except InputError as error:
            raise self.locate(InputError(f"there is no reverse: {error.message}", error.hint)) from None

    def locate(self, error: InputError) -> InputError:
        where = self.where or f"the rule for {(*self.sources, *self.targets)[0].template.text}"
        return type(error)(f"{where}: {error.message}", error.hint)

    @cached_property
    def is_keys_only(self) -> bool:
        terms = (*self.sources, *self.targets)
        is_single = len(self.sources) == 1 >= len(self.targets)
        return is_single and all(term.pattern.text == REST and not self.varying(term) for term in terms)

    @cached_property
    def shared(self) -> tuple[str, ...]:
        """The placeholders that have one value in a match, and so tell the matches apart."""
        first, others = (self.sources, self.targets) if self.sources else (self.targets, ())
        axes = {name for term in others for name in term.pattern.names}
        return tuple(
            name
            for name in first[0].template.names
            if all(name in term.template.names for term in first)
            and (all(name in term.template.names for term in others) or not (name in axes or name in self.loops))
        )

    def varying(self, term: Term) -> tuple[str, ...]:
        """The placeholders by which a term stands for several tensors of one match: a stack, or else copies."""
        return tuple(name for name in term.template.names if name not in self.shared)

    @cached_property
    def stacked(self) -> frozenset[str]:
        before, after = (
            {name for term in side for name in self.varying(term)} for side in (self.sources, self.targets)
        )
        axes = {name for term in (*self.sources, *self.targets) for name in term.pattern.names}
        return frozenset(name for name in before | after if name in axes | (before & after) or name not in self.loops)

    @cached_property
    def pieces(self) -> dict[Term, list[Piece]]:
        found: dict[Term, list[Piece]] = {}
        for term in (*self.sources, *self.targets):
            factors, keyed = term.pattern.factors, self.stacked.intersection(self.varying(term))
            for part in range(max(map(len, factors), default=1)):
                axes = tuple(factor[part if len(factor) > 1 else 0] for factor in factors)
                found.setdefault(term, []).append(Piece(term, part, axes, keyed.union(axes)))
        return found

    @cached_property
    def suppliers(self) -> dict[frozenset[str], Piece]:
        """The first piece in `from` with each set of names. Any other is a copy of it."""
        return {piece.names: piece for term in reversed(self.sources) for piece in reversed(self.pieces[term])}

    @cached_property
    def discarded(self) -> list[Piece]:
        kept = {piece.names for term in self.targets for piece in self.pieces[term]}
        return [piece for names, piece in reversed(self.suppliers.items()) if names not in kept]

    def checked(self) -> "Rule":
        if not (self.sources or self.targets):
            raise InputError("`from` and `to` are both empty.")
        self._check_placeholders()
        self._check_pieces()
        return self

    def _own(self, side: tuple[Term, ...]) -> set[str]:
        """The names of the axes and parts that only this side has."""
        other = self.sources if side is self.targets else self.targets
        names, others = ({n for term in s for piece in self.pieces[term] for n in piece.names} for s in (side, other))
        return names - others

    def _check_placeholders(self) -> None:
        known = {*self.loops, *(name for term in self.sources for name in (*term.template.names, *term.pattern.names))}
        used = set[str]()
        for term in (*self.sources, *self.targets):
            template = term.template
            used.update(template.names)
            computed = {name for each in template.placeholders if each.arithmetic for name in each.names}
            if names := computed - self.loops.keys():
                raise InputError(f"{template.text} computes with {min(names)}.", "list its values in `for`.")
            if names := set(template.names) - known:
                hint = "use it in `from`, or list its values in `for`."
                raise InputError(f"nothing gives <{min(names)}> in {template.text} a value.", hint)
            if names := set(self.varying(term)) & set(term.pattern.names):
                raise InputError(f"{min(names)} is both a placeholder and an axis of {template.text}.", "rename one.")
        if names := self.loops.keys() - used:
            raise InputError(f"`for` lists {min(names)}, but no key has <{min(names)}>.")

    def _check_pieces(self) -> None:
        old, new = self._own(self.sources), self._own(self.targets)
        made = [piece for term in self.targets for piece in self.pieces[term] if piece.names not in self.suppliers]
        for pieces, own, allowed, side, way_out in (
            (self.discarded if self.targets else [], old, self.discard, "to", "to leave it out, list it in `discard`"),
            (made, new, self.fill, "from", "to make it, give it a `fill`"),
        ):
            for piece in pieces:
                if piece.names.isdisjoint(own.intersection(allowed)):
                    what = " ".join(sorted(piece.names & own) or piece.axes) or "the tensor"
                    hint = f"both sides must give it the same axes and placeholders; {way_out}."
                    term = f"{piece.term.template.text}: {piece.term.pattern.text}"
                    raise InputError(f"`{side}` has no place for {what} in `{term}`.", hint)
        lost = {name for piece in self.discarded for name in piece.names} & old
        fillable = lost | ({name for piece in made for name in piece.names} & new)
        for word, names, valid in (("fill", self.fill, fillable), ("discard", (*self.discard, *self.filled), lost)):
            if odd := set(names) - valid:
                raise InputError(f"`{word}` names {min(odd)}, which is not a part that the other side lacks.")


def _entries(written: YamlMap, name: str) -> list[tuple[str, Any]]:
    """The entries of a mapping, which may also be written as a list of mappings."""
    items = several(written.get(name))
    if not all(isinstance(item, dict) for item in items):
        raise InputError(f"`{name}` must be a mapping, such as {{name: value}}.")
    return [(str(key), value) for item in items for key, value in item.items()]


def _terms(written: YamlMap, side: str) -> tuple[Term, ...]:
    if (given := written.get(side)) is None:
        raise InputError(f"the rule has no `{side}`.", f"give it a key template, or write `{side}: {{}}` for none.")
    entries = [(str(given), REST)] if isinstance(given, str) else _entries(written, side)
    if odd := [key for key, pattern in entries if not isinstance(pattern, str | int)]:
        raise InputError(f"{odd[0]} has no axis pattern.", 'write ... for any axes, or "" for a scalar.')
    return tuple(Term(Template.parse(key), Pattern.parse(str(pattern))) for key, pattern in entries)


def _loop(values: Any) -> tuple[str, ...] | Expression:
    if not isinstance(values, list | tuple):
        return Expression.parse(values)
    if not values or len(set(map(str, values))) < len(values) or not all(isinstance(v, str | int) for v in values):
        raise InputError(f"{values!r:.80} in `for` is not a list of different words or numbers.")
    return tuple(map(str, values))


def _filler(given: Any) -> Filler:
    if str(value := parsed(given)).strip().lower() == "mean":
        return "mean"
    with suppress(TypeError, ValueError, OverflowError):
        if math.isfinite(float(value)):
            return int(value) if isinstance(value, int) else float(value)
    raise InputError(f"{given!r:.80} cannot fill a part.", "give a finite number, or `mean`.")
