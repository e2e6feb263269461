"""Axis patterns, such as `(h (q+k+v) d) ...`, and the lengths that a tensor's shape gives their names."""

import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeAlias

from modelops.base import limits
from modelops.base.errors import InputError

REST = "..."
Factor: TypeAlias = tuple[str, ...]
"""One name, or the parts of a sum."""
Shape: TypeAlias = tuple[int, ...]
_NAME = r"[^\W\d]\w*"
_TOKEN = re.compile(rf"{_NAME}(?:\s*\+\s*{_NAME})*|\.\.\.|\w+|\S")
_NOTATION = "write names, (h d) for one axis, q+k+v for parts end to end, 1, and ... for the remaining axes."


@dataclass(frozen=True)
class Pattern:
    text: str
    axes: tuple[tuple[Factor, ...], ...]

    @classmethod
    def parse(cls, given: str) -> "Pattern":
        text, depth = " ".join(given.replace("…", REST).split()), 0
        axes: list[list[Factor]] = []

        def wrong(why: str, hint: str = _NOTATION) -> InputError:
            return InputError(f"the pattern '{text:.200}' {why}.", hint)

        for token in _TOKEN.findall(text):
            if not depth and token != ")":
                axes.append([])
            if token in "()":
                depth += 1 if token == "(" else -1
            elif re.match(_NAME, token) or (token == REST and not depth):
                axes[-1].append(tuple(part.strip() for part in token.split("+")))
            elif token.isdigit() and token != "1":
                raise wrong(f"has the number {token}", f"give it a name, and add `sizes: {{NAME: {token}}}`.")
            elif token != "1":
                raise wrong(f"cannot have '{token}' there")
            if depth < 0:
                break
        if depth:
            raise wrong("has brackets that do not pair up")
        pattern = cls(text, tuple(map(tuple, axes)))
        names = [name for factor in pattern.factors for name in set(factor)]
        if max(len(axes), len(pattern.factors)) > limits.MAX_DIMENSIONS:
            raise wrong(f"has over {limits.MAX_DIMENSIONS} axes, which is the limit")
        if sum(len(factor) > 1 for factor in pattern.factors) > 1:
            raise wrong("has more than one sum", "use one rule for each.")
        if len(set(names)) < len(names):
            raise wrong(f"has {max(names, key=names.count)} twice", "give each axis a name of its own.")
        return pattern

    @cached_property
    def factors(self) -> tuple[Factor, ...]:
        return tuple(factor for axis in self.axes for factor in axis)

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(name for factor in self.factors for name in factor)


@dataclass
class Lengths:
    """The lengths of one match's names. `...` counts as one axis, of all the elements in `rest`."""

    known: dict[str, int] = field(default_factory=dict)
    rest: Shape | None = None

    def __str__(self) -> str:
        return ", ".join(f"{name} = {list(self.rest or ()) if name == REST else n}" for name, n in self.known.items())

    def of(self, factors: Iterable[Factor]) -> Shape:
        return tuple(sum(self.known[name] for name in factor) for factor in factors)

    def shape(self, pattern: Pattern) -> Shape:
        axes = (self.rest or () if axis == ((REST,),) else (math.prod(self.of(axis)),) for axis in pattern.axes)
        return tuple(length for lengths in axes for length in lengths)

    def infer(self, tensors: Mapping[str, tuple[Pattern, Shape]]) -> None:
        """Work out the other lengths from the shapes of these tensors, by key."""
        pending = [(key, *axis) for key in tensors for axis in self._paired(key, *tensors[key])]
        while pending:
            unsolved = []
            for key, axis, length in pending:
                try:
                    if not self._solve(axis, length):
                        unsolved.append((key, axis, length))
                except InputError as error:
                    raise self._misfit(key, *tensors[key], error.message) from None
            if len(unsolved) == len(pending):
                key, axis, length = pending[0]
                unknown = " and ".join(dict.fromkeys(self._unknown(axis)))
                why = f"a length of {length} does not settle {unknown}"
                raise self._misfit(key, *tensors[key], why, "only one length of an axis is inferred: add to `sizes`.")
            pending = unsolved

    def _paired(self, key: str, pattern: Pattern, shape: Shape) -> Iterable[tuple[tuple[Factor, ...], int]]:
        axes, lengths, has_rest = list(pattern.axes), list(shape), REST in pattern.names
        spare = len(shape) - len(axes) + has_rest
        if spare < 0 or (spare and not has_rest):
            why = f"the number of axes is {len(shape)}, not {len(axes) - has_rest}"
            raise self._misfit(key, pattern, shape, why, "... stands for any number of axes.")
        if has_rest:
            at = axes.index(((REST,),))
            rest = shape[at : at + spare]
            if self.rest not in (None, rest):
                raise self._misfit(key, pattern, shape, f"... would be {list(rest)}")
            self.rest, self.known[REST] = rest, math.prod(rest)
            del axes[at], lengths[at : at + spare]
        return zip(axes, lengths, strict=True)

    def _unknown(self, axis: Iterable[Factor]) -> list[str]:
        return [name for factor in axis for name in factor if name not in self.known]

    def _solve(self, axis: tuple[Factor, ...], length: int) -> bool:
        if not (unknown := self._unknown(axis)):
            if (expected := math.prod(self.of(axis))) != length:
                raise InputError(f"an axis has length {length}, not {expected}")
            return True
        name = unknown[0]
        if len(set(unknown)) > 1 or not (others := math.prod(self.of(each for each in axis if name not in each))):
            return False
        if length % others:
            raise InputError(f"{length} is not a multiple of {others}")
        taken = sum(self.known.get(part, 0) for factor in axis if name in factor for part in factor)
        if (left := length // others - taken) < 0 or left % len(unknown):
            raise InputError(f"{name} would be {left / len(unknown):g}")
        self.known[name] = left // len(unknown)
        return True

    def _misfit(self, key: str, pattern: Pattern, shape: Shape, why: str, hint: str | None = None) -> InputError:
        sizes = f", with {self}" if self.known else ""
        return InputError(f"{key} is {list(shape)}, which does not fit '{pattern.text}': {why}{sizes}.", hint)
