"""Turning a list of renames and drops into a few regular expressions that do exactly that, and nothing else."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from itertools import count, product

from modelops.pairing.names import NUMBER, WRAPPERS, Path, common_start


@dataclass(frozen=True)
class Rewrite:
    """One `re.sub`, with the old keys that it acts on."""

    pattern: str
    replacement: str
    keys: Sequence[str]


def drop_patterns(dropped: Sequence[str], kept: Collection[str]) -> dict[str, list[str]]:
    """Patterns that together match every dropped key and no kept one, each with the keys that it is there for."""
    found, waiting = {}, list(dropped)
    while waiting:
        path = tuple(waiting[0].split("."))
        starts = [(0, end) for end in range(1, len(path) + 1)]
        ends = [(start, len(path)) for start in range(len(path) - 1, 0, -1)]
        options = {}
        for spans, any_number in product((starts, ends), (False, True)):
            patterns = (_pattern(path, *span, r"\d+" if any_number else None) for span in spans)
            if pattern := next((text for text in patterns if not any(map(re.compile(text).search, kept))), None):
                options[pattern] = list(filter(re.compile(pattern).search, waiting))
        best = max(options, key=lambda pattern: len(options[pattern]))
        found[best], matched = options[best], set(options[best])
        waiting = [key for key in waiting if key not in matched]
    return found


def rewrites(targets: Mapping[str, str]) -> list[Rewrite]:
    """Substitutions that, run in order, take every key to its target. A key that is its own target is never touched."""
    return _Search(targets).run()


class _Search:
    """A greedy search for rename rules.

    It takes the first key that has not reached its target, and applies the broadest rule that helps that key and harms
    no other.
    """

    def __init__(self, targets: Mapping[str, str]) -> None:
        self._goals = dict(targets)
        """Each key's target, keyed by the name that the key has after the rules found so far."""
        self._keys = {key: [key] for key in targets}
        self._names = {key: key for key in targets}
        self._found: list[Rewrite] = []
        self._by_part: defaultdict[str, dict[str, None]] = defaultdict(dict)
        """The names that have each part, so that a rule is tried only on those that it could match."""
        for name in targets:
            self._index(name)
        names = [*targets, *targets.values()]
        options = (f"swapped{number or ''}." for number in count())
        self._aside = next(prefix for prefix in options if not any(name.startswith(prefix) for name in names))

    def run(self) -> list[Rewrite]:
        for key in self._names:
            while (name := self._names[key]) != self._goals[name]:
                self._advance(name)
        if aside := [key for name, keys in self._keys.items() if name.startswith(self._aside) for key in keys]:
            self._found.append(Rewrite(f"^{re.escape(self._aside)}", "", aside))
        return self._found

    def _advance(self, name: str) -> None:
        # A name must be freed before another key can take it. In a cycle, one key first moves to a temporary name.
        seen = set()
        while self._goals.get(goal := self._goals[name], goal) != goal and name not in seen:
            seen.add(name)
            name = goal
        prefix = self._aside if name in seen else ""
        old, new = tuple(name.split(".")), tuple(self._goals[name].split("."))
        options = [
            next(filter(None, (self._tried(name, *rule, prefix) for rule in _rules(old, *edit, any_number))), None)
            for edit in _edits(old, (prefix[:-1], *new) if prefix else new, whole_only=bool(prefix))
            for any_number in (False, True)
        ]
        # The last rule for the whole difference matches this name alone, so there is always an option.
        pattern, replacement, moves, _ = max(filter(None, options), key=lambda option: (len(option[2]), option[3]))
        self._found.append(Rewrite(pattern, replacement, [key for source in moves for key in self._keys[source]]))
        moved = {source: (self._goals.pop(source), self._keys.pop(source)) for source in moves}
        for source in moves:
            for part in {"", *source.split(".")}:
                del self._by_part[part][source]
        for source, (goal, keys) in moved.items():
            target = moves[source]
            self._goals[target], self._keys[target] = prefix + goal, self._keys.get(target, []) + keys
            self._names |= dict.fromkeys(keys, target)
            self._index(target)

    def _index(self, name: str) -> None:
        for part in ("", *name.split(".")):
            self._by_part[part][name] = None

    def _tried(
        self, name: str, pattern: str, replacement: str, parts: Sequence[str], prefix: str
    ) -> tuple[str, str, dict[str, str], int] | None:
        """The rule, the names that it changes and how many of them it finishes, or None if it harms any."""
        compiled, goals = re.compile(pattern), self._goals
        moves, arrivals, finished = {}, dict[str, str](), 0
        rarest = min(("", *parts), key=lambda part: len(self._by_part[part]))
        for source in filter(compiled.search, self._by_part[rarest]):
            goal = goals[source]
            if source == goal:
                return None
            target = moves[source] = compiled.sub(replacement, source)
            if target == prefix + goal:
                finished += 1
            elif prefix or not _is_on_the_way(source, target, goal):
                return None
            if arrivals.setdefault(target, goal) != goal:
                return None
        if name not in moves or any(at not in moves and goals.get(at, goal) != goal for at, goal in arrivals.items()):
            return None
        return pattern, replacement, moves, finished


def _edits(old: Path, new: Path, whole_only: bool) -> list[tuple[int, int, Path]]:
    """Spans of `old`, with what replaces each: the whole difference, its first piece, and a leading wrapper."""
    start = common_start([old, new])
    end = common_start([old[start:][::-1], new[start:][::-1]])
    edits = [(start, len(old) - end, new[start : len(new) - end])]
    if not whole_only:
        pieces = SequenceMatcher(None, old, new, autojunk=False).get_opcodes()
        edits += [(a, b, new[c:d]) for tag, a, b, c, d in pieces if tag != "equal"][:1]
        edits += [(0, 1, ())] if old[0] in WRAPPERS and len(old) > 1 else []
    return list(dict.fromkeys(edits))


def _rules(old: Path, start: int, end: int, middle: Path, any_number: bool) -> Iterator[tuple[str, str, Path]]:
    """Rules that make one edit, with more and more of the name around it, each with the parts that it spells out."""
    spans = sorted(product(range(start, -1, -1), range(end, len(old) + 1)), key=lambda span: span[1] - span[0])
    for first, last in spans:
        before, after = old[first:last], (*old[first:start], *middle, *old[end:last])
        # A rule that starts at a bare number, or at nothing, would not say which layers it means.
        if first and (not before or before[0].isdigit()):
            continue
        if last == len(old) and not (before and after):
            continue
        numbers = NUMBER.findall(".".join(before))
        text = "." * bool(first) + "".join(f"{part}." for part in after)
        text = text[:-1] if last == len(old) else text
        if not any_number:
            yield _pattern(old, first, last, None), _replacement(text, {}), before
        elif groups := _carried(numbers, NUMBER.findall(text)):
            words = tuple(part for part in before if not NUMBER.search(part))
            yield _pattern(old, first, last, r"(\d+)", set(groups.values())), _replacement(text, groups), words


def _carried(old: Sequence[str], new: Sequence[str]) -> dict[int, int]:
    """For each new number that repeats an old one, the index of that one."""
    found: dict[int, int] = {}
    for index, number in enumerate(new):
        sources = (source for source, known in enumerate(old) if known == number and source not in found.values())
        if (source := next(sources, None)) is not None:
            found[index] = source
    return found


def _pattern(path: Path, start: int, end: int, wildcard: str | None, only: Collection[int] | None = None) -> str:
    """Matches whole parts of a name, with `wildcard` for its numbers, or for those with an index in `only`."""
    text = ".".join(path[start:end])
    pieces, numbers = NUMBER.split(text), NUMBER.findall(text)
    numbers = [wildcard if wildcard and (only is None or at in only) else item for at, item in enumerate(numbers)]
    body = "".join(_escaped(piece) + number for piece, number in zip(pieces, [*numbers, ""], strict=True))
    return (r"\." if start else "^") + body + ("$" if end == len(path) else r"\." if end > start else "")


def _escaped(text: str) -> str:
    """A rule is split at its arrow and stripped, so neither `->` nor a space may appear as it is."""
    return "".join(rf"\x{ord(char):02x}" if char in "> \t\n\r" else re.escape(char) for char in text)


def _replacement(text: str, groups: Mapping[int, int]) -> str:
    order = sorted(groups.values())
    pieces, numbers = NUMBER.split(text), NUMBER.findall(text)
    numbers = [rf"\{order.index(groups[at]) + 1}" if at in groups else item for at, item in enumerate(numbers)]
    pieces = [re.sub(r"[\\>$ \t\n\r]", lambda found: rf"\{ord(found[0]):03o}", piece) for piece in pieces]
    return "".join(piece + number for piece, number in zip(pieces, [*numbers, ""], strict=True))


def _is_on_the_way(name: str, step: str, goal: str) -> bool:
    """Whether a step makes some of the changes that a name needs, and none that must be undone."""
    return step != name and _distance(name, step) + _distance(step, goal) == _distance(name, goal)


def _distance(name: str, goal: str) -> int:
    """How many parts must be removed and added to get from one name to the other."""
    ours, theirs = name.split("."), goal.split(".")
    shared = [0] * (len(theirs) + 1)
    for part in ours:
        row = [0]
        for index, other in enumerate(theirs):
            row.append(shared[index] + 1 if part == other else max(row[-1], shared[index + 1]))
        shared = row
    return len(ours) + len(theirs) - 2 * shared[-1]
