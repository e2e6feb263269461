"""What must happen to each key for a checkpoint to fit another, given that a rule acts on all its state dicts."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import TypeAlias

from modelops.checkpoint.places import Place, keys_of, name_of
from modelops.checkpoint.weights import State
from modelops.pairing.keys import Doubt, Pair, Pairing, pair_keys
from modelops.pairing.names import WRAPPERS
from modelops.pairing.weights import read_weights, shape_of

States: TypeAlias = Mapping[Place, State]
_Fates: TypeAlias = dict[str, Pair | None]
"""The pair of each key that has one, and None for a key that is dropped. Any other key stays as it is."""

_WRAPPED = re.compile(rf"(?:(?:{'|'.join(sorted(WRAPPERS))})\.)*")


@dataclass(frozen=True)
class Comparison:
    """A state dict of the old checkpoint, the one of the new that it must fit, and how their keys correspond."""

    old: Place
    new: Place
    pairing: Pairing


@dataclass(frozen=True)
class Migration:
    comparisons: Sequence[Comparison]
    pairs: Mapping[str, Pair]
    """The pairs of all the state dicts, keyed by old key."""
    dropped: Sequence[str]
    doubts: Sequence[Doubt]
    untouched: Sequence[Place]
    """The old state dicts that are neither compared nor copies of one that is."""

    def target(self, key: str) -> str:
        return self.pairs[key].new if key in self.pairs else key


def find_migration(old: States, new: States, may_be_ordered: bool) -> Migration:
    """Compare the state dicts that correspond. A copy of one, such as its EMA, follows it. Others stay as they are."""
    comparisons = [
        Comparison(ours, theirs, pair_keys(*read_weights(old[ours], new[theirs]), may_be_ordered))
        for ours, theirs in _corresponding(old, new)
    ]
    leaders = {item.old: item.old for item in comparisons}
    for place, item in product(old, comparisons):
        if place not in leaders and _is_copy(old[place], old[item.old]):
            leaders[place] = item.old

    own: dict[Place, _Fates] = {
        item.old: {**{pair.old: pair for pair in item.pairing.pairs}, **dict.fromkeys(item.pairing.dropped)}
        for item in comparisons
    }
    blocked = []
    while True:
        fates = {place: _followed(old[place], own[leaders[place]]) if place in leaders else {} for place in old}
        if not (conflicts := dict(_conflicts(old, fates))):
            break
        for place, reason in {(place, reason): None for (place, _), reason in conflicts.items()}:
            bare = {_bare(key) for (at, key), why in conflicts.items() if (at, why) == (place, reason)}
            leading = own[leaders[place]]
            if lost := {key: leading.pop(key) for key in list(leading) if _bare(key) in bare}:
                blocked.append(Doubt("blocked", reason, list(lost), [pair.new for pair in lost.values() if pair]))

    merged = {key: fate for found in fates.values() for key, fate in found.items()}
    compared = [item.new for item in comparisons]
    unmatched = [
        Doubt("no source", f"the old checkpoint has no state dict for {name_of(place)}", new=list(state))
        for place, state in new.items()
        if not any(_is_copy(state, new[other]) or place == other for other in compared)
    ]
    doubts = [
        replace(doubt, reason=f"in {name_of(item.old)}, {doubt.reason}") if len(comparisons) > 1 else doubt
        for item in comparisons
        for doubt in item.pairing.doubts
    ]
    return Migration(
        comparisons,
        {key: fate for key, fate in merged.items() if fate},
        [key for key, fate in merged.items() if fate is None],
        [*doubts, *blocked, *unmatched],
        [place for place in old if place not in leaders],
    )


def _corresponding(old: States, new: States) -> list[tuple[Place, Place]]:
    """Pair old state dicts with new ones: first by name, then by how well their shapes agree.

    Among equally good pairs, each side's main weights come first.
    """
    shapes = [{place: Counter(map(shape_of, state.values())) for place, state in side.items()} for side in (old, new)]

    def merit(places: tuple[Place, Place]) -> tuple[bool, float]:
        ours, theirs = shapes[0][places[0]], shapes[1][places[1]]
        are_namesakes = keys_of(places[0]) == keys_of(places[1]) and min(len(old), len(new)) > 1
        return are_namesakes, (ours & theirs).total() / (ours | theirs).total()

    found: list[tuple[Place, Place]] = []
    for ours, theirs in sorted(product(old, new), key=merit, reverse=True):
        is_taken = any(ours == first or theirs == second for first, second in found)
        is_repeat = any(_is_same(old[ours], old[a]) and _is_same(new[theirs], new[b]) for a, b in found)
        is_stray = not merit((ours, theirs))[0] and any(
            _is_copy(old[ours], old[a]) or _is_copy(new[theirs], new[b]) for a, b in found
        )
        if not (is_taken or is_repeat or is_stray) and (any(merit((ours, theirs))) or not found):
            found.append((ours, theirs))
    return found


def _bare(key: str) -> str:
    return _WRAPPED.sub("", key, count=1)


def _is_same(state: State, other: State) -> bool:
    return state.keys() == other.keys() and all(shape_of(state[key]) == shape_of(other[key]) for key in state)


def _is_copy(state: State, original: State) -> bool:
    """Whether two state dicts are of one network.

    An EMA may lack the buffers, add a counter, or have another wrapper.
    """
    shapes = {_bare(key): shape_of(value) for key, value in original.items()}
    agreements = [shapes[_bare(key)] == shape_of(value) for key, value in state.items() if _bare(key) in shapes]
    return all(agreements) and 2 * len(agreements) > len(state)


def _followed(state: State, fates: _Fates) -> _Fates:
    """Apply the `fates` of a state dict's keys to its copy `state`, whose keys keep their own wrapper prefix."""
    if fates.keys() <= state.keys():
        return dict(fates)
    by_bare, found = {_bare(key): fate for key, fate in fates.items()}, _Fates()
    for key in state:
        if key in fates:
            found[key] = fates[key]
        elif (bare := _bare(key)) in by_bare:
            pair = by_bare[bare]
            found[key] = pair and Pair(key, key.removesuffix(bare) + _bare(pair.new), pair.evidence)
    return found


def _conflicts(old: States, fates: Mapping[Place, _Fates]) -> Iterator[tuple[tuple[Place, str], str]]:
    """The keys whose fate no rule can bring about, with the reason."""

    def target(place: Place, key: str) -> str | None:
        return key if key not in fates[place] else pair.new if (pair := fates[place][key]) else None

    for place, state in old.items():
        claims = Counter(target(place, key) for key in state)
        for key in fates[place]:
            if (name := target(place, key)) == key:
                continue
            if name is not None and claims[name] > 1:
                yield (place, key), "their new names are held by keys that are in doubt"
            elif others := [other for other in old if key in old[other] and target(other, key) != name]:
                yield (place, key), f"a rule for them would also change {name_of(others[0])}, which has the same keys"
