"""Finding a rule's matches among a network's keys, and the values of its `sizes` and `for`."""

import itertools
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from modelops.base import limits
from modelops.base.errors import InputError
from modelops.base.text import suggest
from modelops.checkpoint.network import Network
from modelops.general_steps.remap.expressions import Expression
from modelops.general_steps.remap.rule import Rule, Term
from modelops.general_steps.remap.templates import Matcher, Values


@dataclass
class Match:
    values: Values
    """The values of the rule's shared placeholders."""
    members: dict[Term, dict[tuple[int, ...], str]] = field(default_factory=dict)
    """Each term's keys, by the indices of its varying placeholders."""

    @property
    def keys(self) -> list[str]:
        return [key for keys in self.members.values() for key in keys.values()]


@dataclass(frozen=True)
class Setting:
    """A rule in one network. Its config is asked only for what a match needs."""

    rule: Rule
    network: Network
    _sizes: dict[str, int] = field(default_factory=dict)

    def size(self, name: str) -> int:
        if name not in self._sizes:
            names = list(self.rule.sizes)
            self._sizes[name] = self._count(name, self.rule.sizes[name], names[: names.index(name)])
        return self._sizes[name]

    @cached_property
    def loops(self) -> dict[str, list[str]]:
        rule = self.rule
        loops = {
            name: range(self._count(name, given, rule.sizes)) if isinstance(given, Expression) else given
            for name, given in rule.loops.items()
        }
        if (count := math.prod(max(len(values), 1) for values in loops.values())) > limits.MAX_REPEATS:
            raise InputError(f"`for` has {count:,} combinations, and the limit is {limits.MAX_REPEATS:,}.")
        return {name: list(map(str, values)) for name, values in loops.items()}

    def key(self, term: Term, match: Match, indices: Mapping[str, int]) -> str:
        own = {name: self.loops[name][at] if name in self.loops else str(at) for name, at in indices.items()}
        return term.template.key({**match.values, **own})

    def matches(self, keys: Collection[str]) -> list[Match]:
        rule = self.rule
        if not rule.sources:
            return list(map(Match, self._combinations(rule.shared)))
        # A network that the rule is not meant for may lack the field that `for` counts by.
        if not any(_candidates(term, keys) for term in rule.sources):
            return []
        found: dict[tuple[str, ...], Match] = {}
        taken: set[str] = set()
        ranks = {name: {text: at for at, text in enumerate(texts)} for name, texts in self.loops.items()}
        for term in rule.sources:
            matcher, varying = (
                Matcher(term.template, self._combinations(term.template.names), rule.stacked),
                rule.varying(term),
            )
            for key in _candidates(term, keys):
                for values in (readings := matcher.readings(key)):
                    if key in taken:
                        ways = " or ".join(", ".join(f"<{n}> = {v}" for n, v in each.items()) for each in readings[:2])
                        raise InputError(f"{key} matches `from` in more than one way ({ways}).", "be more specific.")
                    taken.add(key)
                    shared = {name: values[name] for name in rule.shared}
                    indices = tuple(ranks[n][values[n]] if n in ranks else int(values[n]) for n in varying)
                    match = found.setdefault(tuple(shared.values()), Match(shared))
                    match.members.setdefault(term, {})[indices] = key
        return list(found.values())

    def _combinations(self, names: Collection[str]) -> list[Values]:
        loops = {name: values for name, values in self.loops.items() if name in names}
        return [dict(zip(loops, values, strict=True)) for values in itertools.product(*loops.values())]

    def _count(self, name: str, expression: Expression, sizes: Collection[str]) -> int:
        if (count := expression.value(lambda word: self.size(word) if word in sizes else self._field(word))) < 0:
            raise InputError(f"{name} = {expression.text} is {count}, which is negative.")
        return count

    def _field(self, name: str) -> int:
        if not (config := self.network.config):
            hint = "write the number, or give the config with --with config.json."
            raise InputError(f"'{name}' is not an earlier size, and the network has no config.json.", hint)
        fields = dict(_fields(config))
        if name not in fields:
            numbers = [key for key, value in fields.items() if type(value) is int]
            raise InputError(f"'{name}' is neither an earlier size nor a field of the config.", suggest(name, numbers))
        if type(value := fields[name]) is not int:
            raise InputError(f"the config's {name} is {value!r:.80}, not a whole number.", "write the number instead.")
        return value


def _candidates(term: Term, keys: Collection[str]) -> list[str]:
    """The keys that have the template's fixed text, which is a quick test that rules out most."""
    if not term.template.placeholders:
        return [term.template.text] if term.template.text in keys else []
    found = list(keys)
    for literal in filter(None, (literal.removeprefix(".") for literal in term.template.literals)):
        found = [key for key in found if literal in key]
    return found


def _fields(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in config.items():
        yield from _fields(value, f"{prefix}{name}.") if isinstance(value, Mapping) else [(prefix + name, value)]
