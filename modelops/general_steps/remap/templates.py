"""Key templates, such as `<m*>.layers.<2*i>.<p>`."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from modelops.base import limits
from modelops.base.errors import InputError
from modelops.general_steps.remap.expressions import Expression

Values: TypeAlias = Mapping[str, str]
"""The text of each placeholder, by name."""
_PLAIN = re.compile(r"\s*([^\W\d]\w*)\s*(\*?)\s*")


@dataclass(frozen=True)
class Placeholder:
    names: tuple[str, ...]
    spans_dots: bool = False
    arithmetic: Expression | None = None

    def text(self, values: Values) -> str:
        if self.arithmetic is None:
            return values[self.names[0]]
        if odd := [name for name in self.names if not re.fullmatch(r"[0-9]{1,18}", values[name])]:
            raise InputError(f"<{self.arithmetic.text}> needs a number, but {odd[0]} is '{values[odd[0]]}'.")
        return str(self.arithmetic.value(lambda name: int(values[name])))


@dataclass(frozen=True)
class Template:
    text: str
    literals: tuple[str, ...]
    """The text before, between and after the placeholders."""
    placeholders: tuple[Placeholder, ...]

    @classmethod
    def parse(cls, text: str) -> "Template":
        pieces = re.split(r"<([^<>]*)>", text)
        if not text or any(char in literal for literal in pieces[::2] for char in "<>*"):
            raise InputError(f"'{text}' is not a key template.", "write <x> for text without a dot, and <x*> for any.")
        placeholders = tuple(
            Placeholder((plain[1],), bool(plain[2]))
            if (plain := _PLAIN.fullmatch(inner))
            else Placeholder((arithmetic := Expression.parse(inner)).names, False, arithmetic)
            for inner in pieces[1::2]
        )
        if len(placeholders) > limits.MAX_PLACEHOLDERS or sum(p.spans_dots for p in placeholders) > limits.MAX_STARS:
            limit = f"{limits.MAX_PLACEHOLDERS} placeholders, {limits.MAX_STARS} of them with a star"
            raise InputError(f"'{text}' is over the limit of {limit}.")
        return cls(text, tuple(pieces[::2]), placeholders)

    @cached_property
    def names(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for placeholder in self.placeholders for name in placeholder.names))

    def key(self, values: Values) -> str:
        key = self.literals[0]
        for placeholder, after in zip(self.placeholders, self.literals[1:], strict=True):
            text = placeholder.text(values)
            if placeholder.arithmetic and int(text) < 0:
                raise InputError(f"<{placeholder.arithmetic.text}> in {self.text} would be {text}.", "narrow `for`.")
            key += text + after if text or key[-1:] not in ("", ".") else after.removeprefix(".")
        return key


class Matcher:
    """Reads keys by a template. `listed` has every combination of the values that `for` gives its names."""

    def __init__(self, template: Template, listed: Collection[Values] = ({},), numbers: Collection[str] = ()) -> None:
        self._template = template
        known = next(iter(listed), {}).keys()
        self._fixed = [known >= set(placeholder.names) for placeholder in template.placeholders]
        fixed = [each for each, is_fixed in zip(template.placeholders, self._fixed, strict=True) if is_fixed]
        self._listed: dict[tuple[str, ...], list[Values]] = {}
        for values in listed:
            self._listed.setdefault(tuple(each.text(values) for each in fixed), []).append(values)
        # The two differ only if a key can be read in more than one way.
        self._expressions = [self._compile(numbers, is_lazy) for is_lazy in (False, True)]

    @classmethod
    def of(cls, text: str) -> "Matcher":
        """A matcher for a template outside any rule, where no `for` gives values to compute with."""
        template = Template.parse(text)
        if any(placeholder.arithmetic for placeholder in template.placeholders):
            raise InputError(f"'{text}' computes, which a template outside a rule cannot.", "write <i>.")
        return cls(template)

    def readings(self, key: str) -> list[Values]:
        """The placeholders' values for each way in which the template gives `key`."""
        found: list[Values] = []
        for expression in self._expressions:
            if not (match := expression.fullmatch(key)):
                break
            texts = list(zip(self._template.placeholders, self._fixed, match.groups(""), strict=True))
            free = {each.names[0]: text for each, is_fixed, text in texts if not is_fixed}
            listed = self._listed.get(tuple(text for _, is_fixed, text in texts if is_fixed), ())
            found += [reading for values in listed if (reading := {**free, **values}) not in found]
        return found

    def _compile(self, numbers: Collection[str], is_lazy: bool) -> re.Pattern[str]:
        template, lazy, columns = self._template, "?" * is_lazy, zip(*self._listed, strict=True)
        source, groups = re.escape(template.literals[0]), dict[str, int]()
        for number, (each, after) in enumerate(zip(template.placeholders, template.literals[1:], strict=True), 1):
            if self._fixed[number - 1]:
                body = "|".join(map(re.escape, sorted(set(next(columns, ())), key=len, reverse=not is_lazy)))
            elif (first := groups.setdefault(each.names[0], number)) != number:
                body = f"\\{first}"
            elif each.names[0] in numbers:
                body = "0|[1-9][0-9]{0,17}"
            elif each.spans_dots and not source and after.startswith("."):
                source = rf"(?:(.+{lazy})\.)?{lazy}{re.escape(after[1:])}"
                continue
            else:
                body = f".*{lazy}" if each.spans_dots else f"[^.]+{lazy}"
            source += f"({body}){re.escape(after)}"
        return re.compile(source, re.DOTALL)
