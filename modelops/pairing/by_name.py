"""Pairing layers of one shape by their names and their order.

Layers whose names differ only in numbers form a series, such as `blocks.#.attn.q`. Series are paired by their words,
and then their members by their numbers. Order never decides by itself: it only confirms what the names suggest.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from operator import attrgetter
from typing import Literal, TypeAlias

from modelops.base.path_patterns import grouped
from modelops.pairing.layers import Evidence, Group, Layer, Link
from modelops.pairing.names import Path, abbreviates, are_alike, named_parts, numbers_in, words_of

_MOST_COMPARISONS = 50_000
"""Beyond this many pairs of series, names are only looked up, since comparing their words takes quadratic time."""

Grade: TypeAlias = Literal["same", "clear", "remaining", "guess"]
"""How strong the evidence for a match is.

"same": the names are as good as equal. "clear": each name is the other's best match. "remaining": each is the other's
best once the better matches are set aside. "guess": only their order suggests the match.
"""


@dataclass(frozen=True, eq=False)
class _Series:
    template: Path
    layers: Sequence[Layer]
    """The series' layers, sorted by the numbers in their names."""

    @cached_property
    def parts(self) -> Path:
        return named_parts(self.template)

    @cached_property
    def words(self) -> frozenset[str]:
        # Treat all spellings of "norm" as one word, so that sharing a spelling does not favour one norm over another.
        words = (word for part in self.parts for word in words_of(part))
        return frozenset("norm" if word == "ln" or word.endswith("norm") else word for word in words)

    @cached_property
    def spelling(self) -> Path:
        """The name as a sequence of words, which is the same for `attn.q_proj`, `attn_q_proj` and `attn.qProj`."""
        return tuple(word for part in self.template for word in (*words_of(part), *"#" * part.count("#")))

    @cached_property
    def last_numbers(self) -> set[tuple[int, ...]]:
        """The numbers within its layers' own names, such as the 1 and 2 of `fc1` and `fc2`."""
        return {numbers_in(layer.name[-1:]) for layer in self.layers if layer.template[-1:] != ("#",)}

    @cached_property
    def position(self) -> int:
        return min(layer.position for layer in self.layers)

    @cached_property
    def storages(self) -> Hashable:
        """A key that is equal for two series if all their tensors are tied to each other's."""
        found = tuple(weight.storage for layer in self.layers for weight in layer.weights.values())
        return self if None in found else found

    @property
    def size(self) -> tuple[int, frozenset[str]]:
        return len(self.layers), self.layers[0].roles

    def found_in(self, other: "_Series") -> frozenset[tuple[str, str]]:
        """What the other series' name shares with this one's: its ending, whole parts, words and abbreviations."""
        shorter = min(len(self.parts), len(other.parts))
        return frozenset(
            [("whole", "")] * (shorter > 1 and self.parts[-shorter:] == other.parts[-shorter:])
            + [("part", part) for part in self.parts if part in other.parts]
            + [("word", word) for word in self.words & other.words]
            + [("like", word) for word in self.words if any(abbreviates(word, theirs) for theirs in other.words)]
        )


@dataclass(frozen=True)
class _Match:
    old: _Series
    new: _Series
    grade: Grade

    @property
    def has_like_name(self) -> bool:
        return self.grade == "same" or are_alike(self.old.layers[0].last_name, self.new.layers[0].last_name)

    @property
    def is_spelt_out(self) -> bool:
        """Whether one name's last part has every word of the other's, as `q_proj` has `query` (abbreviated)."""
        ours, theirs = ("".join(side.parts[-1:]) for side in (self.old, self.new))
        short, long = sorted((words_of(ours), words_of(theirs)), key=len)
        has_words = all(any(abbreviates(word, other) for other in long) for word in short)
        return self.grade == "clear" and has_words and ("#" in ours) == ("#" in theirs)

    @property
    def changes_its_one_number(self) -> bool:
        """Whether each series has a single number in its layers' own names, and the two differ.

        From `norm_in, norm2` to `norm1, norm_out`, it is only by chance that `norm2` and `norm1` look alike.
        """
        ours, theirs = self.old.last_numbers, self.new.last_numbers
        return len(ours) == len(theirs) == 1 and ours != theirs and all((*ours, *theirs))

    def crosses(self, other: "_Match") -> bool:
        return (self.old.position < other.old.position) != (self.new.position < other.new.position)


def link_by_name(group: Group, is_ordered: bool) -> list[Link]:
    """The pairs among layers of one kind that names and order agree on.

    `is_ordered` says whether both sides list their layers in the order that their code declares them.
    """
    if not (group.old and group.new):
        return []
    links = _link_series(_series(group.old), _series(group.new), is_ordered)
    if is_ordered and len(links) < len(group.old) == len(group.new):
        # `norm1` and `norm2` may be two names, rather than one name with a number.
        others = _link_series(_series(group.old, indexes_only=True), _series(group.new, indexes_only=True), True)
        if {(link.old, link.new) for link in links} < {(link.old, link.new) for link in others}:
            return others
    return links


def _link_series(old: list[_Series], new: list[_Series], is_ordered: bool) -> list[Link]:
    old, new = _without_spare_ties(old, new), _without_spare_ties(new, old)
    matches = _propose(old, new)
    if len(old) + len(new) > 2 and any(match.changes_its_one_number for match in matches):
        return []
    is_even = len(old) == len(new)
    if is_even and len(old) > 1 and all(len({series.storages for series in side}) == 1 for side in (old, new)):
        return [link for match in matches for link in _members(match, is_ordered, is_tied=True)]
    if len(old) == len(new) == 1:
        # Without rivals, any shared word makes a favourite, so it takes more than that to count as a like name.
        (only,) = matches
        accepted = [only if only.grade == "same" else replace(only, grade="clear" if only.has_like_name else "guess")]
    elif is_ordered:
        accepted = list(_confirmed_by_order(matches, is_even))
    else:
        # Nothing confirms a likeness here, so all the names must be accounted for, and all but one spelt out.
        vague = [match for match in matches if match.grade != "same" and not match.is_spelt_out]
        are_all_clear = is_even and [match.grade for match in vague] in ([], ["clear"])
        accepted = [match for match in matches if are_all_clear or match.grade == "same"]
    return [link for match in accepted for link in _members(match, is_ordered)]


def _series(layers: Sequence[Layer], indexes_only: bool = False) -> list[_Series]:
    def template(layer: Layer) -> Path:
        return tuple("#" if part.isdigit() else part for part in layer.name) if indexes_only else layer.template

    by_template = grouped(layers, template)
    return [_Series(key, sorted(members, key=lambda layer: layer.numbers)) for key, members in by_template.items()]


def _without_spare_ties(ours: list[_Series], theirs: list[_Series]) -> list[_Series]:
    """If `ours` has more series than `theirs`, drop the surplus from among tied series, worst-matching names first."""

    def merit(series: _Series) -> tuple[bool, int, int]:
        is_kept = any(series.template == other.template for other in theirs)
        return is_kept, max(len(series.found_in(other)) for other in theirs), -len(series.template)

    if len(ours) <= len(theirs) or _ties(theirs) or len(ours) * len(theirs) > _MOST_COMPARISONS:
        return ours
    spare = [series for tied in _ties(ours) for series in sorted(tied, key=merit, reverse=True)[1:]]
    left_out = sorted(spare, key=merit)[: len(ours) - len(theirs)]
    return [series for series in ours if series not in left_out]


def _ties(side: Sequence[_Series]) -> list[list[_Series]]:
    return [tied for tied in grouped(side, lambda series: series.storages).values() if len(tied) > 1]


def _propose(old: list[_Series], new: list[_Series]) -> list[_Match]:
    """A partner for as many series as possible, each with the grade of its evidence."""
    matches: list[_Match] = []

    def unmatched() -> tuple[list[_Series], list[_Series]]:
        taken = {series for match in matches for series in (match.old, match.new)}
        return [series for series in old if series not in taken], [series for series in new if series not in taken]

    for spelling in (attrgetter("template"), attrgetter("spelling")):
        ours_by, theirs_by = (grouped(side, spelling) for side in unmatched())
        namesakes = ((same, theirs_by.get(name, [])) for name, same in ours_by.items())
        matches += [
            _Match(first[0], second[0], "same") for first, second in namesakes if len(first) == len(second) == 1
        ]
    rest_old, rest_new = unmatched()
    if max(len(rest_old) * len(new), len(rest_new) * len(old)) <= _MOST_COMPARISONS:
        for ours, theirs in _mutual_favourites(rest_old, old, new):
            if theirs in rest_new:
                matches.append(_Match(ours, theirs, "same" if _end_alike(ours, theirs, old, new) else "clear"))
        rest_old, rest_new = unmatched()
        if len(rest_old) + len(rest_new) > 2:
            matches += [_Match(*pair, "remaining") for pair in _mutual_favourites(rest_old, rest_old, rest_new)]
    else:
        sources, targets = _by_place_among_siblings(rest_old), _by_place_among_siblings(rest_new)
        matches += [_Match(series, targets[place], "same") for place, series in sources.items() if place in targets]
    return matches + [_Match(ours, theirs, "guess") for ours, theirs in zip(*unmatched(), strict=False)]


def _by_place_among_siblings(side: Sequence[_Series]) -> dict[tuple[frozenset[Path], Path], _Series]:
    """Index series by their last name and their siblings' names, where that is unique.

    This finds a renamed ModuleDict.
    """
    places: dict[_Series, tuple[frozenset[Path], Path]] = {}
    for siblings in grouped(side, lambda series: series.template[:-1]).values():
        names = frozenset(series.template[-1:] for series in siblings)
        places |= {series: (names, series.template[-1:]) for series in siblings if len(names) > 1}
    return {place: same[0] for place, same in grouped(places, places.__getitem__).items() if len(same) == 1}


def _mutual_favourites(
    wanted: Sequence[_Series], old: Sequence[_Series], new: Sequence[_Series]
) -> Iterator[tuple[_Series, _Series]]:
    for ours in wanted:
        if (theirs := _favourite(ours, new)) and _favourite(theirs, old) is ours:
            yield ours, theirs


def _favourite(series: _Series, others: Sequence[_Series]) -> _Series | None:
    """The series in `others` whose name shares strictly more with this one's than each rival's does, or None."""
    shared = {other: series.found_in(other) for other in others}
    best = max(others, key=lambda other: len(shared[other]), default=None)
    if best is None or not shared[best]:
        return None
    return best if all(other is best or shared[other] < shared[best] for other in others) else None


def _end_alike(ours: _Series, theirs: _Series, old: Sequence[_Series], new: Sequence[_Series]) -> bool:
    """Whether two names agree in the trailing parts that tell each from its rivals, and differ only before those."""
    if ours.parts[-1] != theirs.parts[-1]:
        return False
    telling = max(_telling_length(ours, old), _telling_length(theirs, new))
    if telling == 1 and len(siblings := _siblings(ours, old)) > 1 and siblings == _siblings(theirs, new):
        return True
    length = max(telling, 2)  # a last part such as `fc` is too common to go by
    ends = ours.parts[-length:], theirs.parts[-length:]
    return len(ends[0]) == len(ends[1]) == length and all(map(are_alike, *ends))


def _telling_length(series: _Series, side: Sequence[_Series]) -> int:
    """How many trailing parts of its name are needed to tell a series from the others on its side."""
    length = 1
    while length <= len(series.parts) and sum(item.parts[-length:] == series.parts[-length:] for item in side) > 1:
        length += 1
    return length


def _siblings(series: _Series, side: Sequence[_Series]) -> set[Path]:
    return {other.parts[-1:] for other in side if other.parts[:-1] == series.parts[:-1]}


def _confirmed_by_order(matches: Sequence[_Match], is_even: bool) -> Iterator[_Match]:
    weak = [match for match in matches if match.grade in ("remaining", "guess")]
    guesses = [match for match in matches if match.grade == "guess"]
    sizes = Counter(series.size for match in guesses for series in (match.old, match.new))
    if len(matches) == 2 and len(guesses) == 1 and not any(match.has_like_name for match in matches):
        return  # from `pooler, head` to `classifier, aux_head`, one shared word and an order of two prove nothing
    crossing = _crossing(matches)
    for match in matches:
        if match.grade == "same":
            # From `proj, out` to `out, final`, the name `out` may well have passed to another layer.
            if match not in crossing or not any(map(match.crosses, weak)):
                yield match
        elif is_even and match not in crossing:
            is_alone_in_size = match.old.size == match.new.size and sizes[match.old.size] == 2
            if match.grade != "guess" or is_alone_in_size:
                yield match


def _crossing(matches: Sequence[_Match]) -> set[_Match]:
    """The matches whose order relative to some other match differs between the two sides."""
    by_old = sorted(matches, key=lambda match: match.old.position)
    ranks = {match: rank for rank, match in enumerate(sorted(matches, key=lambda match: match.new.position))}
    found, highest = set(), -1
    for rank, match in enumerate(by_old):
        if ranks[match] != rank or highest > rank:
            found.add(match)
        highest = max(highest, ranks[match])
    return found


def _members(match: _Match, is_ordered: bool, is_tied: bool = False) -> list[Link]:
    """Pair two series' layers in the order of their numbers, unless they could correspond in some other way."""
    old, new = match.old.layers, match.new.layers
    if len(old) != len(new) or not _are_nested_alike(match.old, match.new):
        return []
    pairs = list(zip(old, new, strict=True))
    keeps_numbers = all(ours.numbers == theirs.numbers for ours, theirs in pairs)
    evidence: Evidence
    if match.grade == "same" and keeps_numbers:
        evidence = "name"
    elif is_ordered and not _are_declared_alike(old, new):
        return []
    elif is_tied:
        evidence = "tie"
    elif match.grade == "guess":
        evidence = "shape"
    else:
        evidence = "similar name" if keeps_numbers or len(pairs) == 1 else "sequence"
    return [Link(ours, theirs, evidence, len(pairs) > 1) for ours, theirs in pairs]


def _are_declared_alike(old: Sequence[Layer], new: Sequence[Layer]) -> bool:
    ours, theirs = (sorted(range(len(side)), key=lambda index: side[index].position) for side in (old, new))
    return ours == theirs


def _are_nested_alike(old: _Series, new: _Series) -> bool:
    """False if the numbers may have changed roles, as from `heads.#.layers.#` to `layers.#.heads.#`."""
    (old_steps, old_labels), (new_steps, new_labels) = _nesting(old), _nesting(new)
    if len(old.layers[0].numbers) == len(new.layers[0].numbers) and old_steps != new_steps:
        return False
    if len(old_labels) != len(new_labels):
        # Flattening `blocks.#.#` keeps its order, while `convs1.#` and `convs2.#` are as likely to be interleaved.
        shallow, deep = sorted((old_labels, new_labels), key=len)
        return len(shallow) == 1 and "#" not in deep[0]
    has_moved_label = any(
        not are_alike(ours, theirs) and any(are_alike(ours, label) for label in others)
        for labels, others in ((old_labels, new_labels), (new_labels, old_labels))
        for ours, theirs in zip(labels, others, strict=True)
    )
    return _ranks(old_steps) == _ranks(new_steps) and not has_moved_label


def _nesting(series: _Series) -> tuple[list[int], list[str]]:
    """Describe how a series' numbers nest.

    Returns the index of the number that goes up from each layer to the next, and the name that comes before each number
    that ever goes up.
    """
    labels, label = [], ""
    for part in series.template:
        label = label if part == "#" else part
        labels += [label] * part.count("#")
    slots = [
        next((slot for slot, (a, b) in enumerate(zip(first.numbers, second.numbers, strict=False)) if a != b), 0)
        for first, second in pairwise(series.layers)
    ]
    return slots, ["".join(labels[slot : slot + 1]) for slot in sorted(set(slots))]


def _ranks(slots: Sequence[int]) -> list[int]:
    return list(map(sorted(set(slots)).index, slots))
