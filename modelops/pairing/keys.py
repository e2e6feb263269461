"""What becomes of each key: it is paired, it is dropped, or it is in doubt."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from modelops.base.path_patterns import grouped
from modelops.pairing.layers import COUNTER, Evidence, Group, Link, find_layers, is_in_declared_order
from modelops.pairing.links import link_layers
from modelops.pairing.names import Path
from modelops.pairing.weights import Weight


@dataclass(frozen=True)
class Pair:
    """An old key, the new key that it corresponds to, and the evidence for that."""

    old: str
    new: str
    evidence: Evidence


@dataclass(frozen=True)
class Doubt:
    """Keys that no rule is written for, and why."""

    kind: Literal["ambiguous", "reshaped", "no source", "no place", "blocked"]
    reason: str
    old: Sequence[str] = ()
    new: Sequence[str] = ()


@dataclass(frozen=True)
class Pairing:
    pairs: Sequence[Pair]
    dropped: Sequence[str]
    doubts: Sequence[Doubt]
    is_copy: bool = False
    """Whether the new side mostly holds the old side's values."""
    is_ordered: bool = False
    """Whether both sides list their keys in the order that their code declares them."""
    unequal: Sequence[str] = ()
    """If `is_copy`, the new keys that were paired although their values differ."""


def pair_keys(old: Sequence[Weight], new: Sequence[Weight], may_be_ordered: bool = True) -> Pairing:
    """Pair the keys of two state dicts. Pass `may_be_ordered=False` if either comes from a format that sorts keys."""
    everything = find_layers(old, new)
    old_values, new_values = ({weight.values for weight in side if weight.is_distinctive} for side in (old, new))
    is_copy = 2 * len(old_values & new_values) > min(len(old_values), len(new_values))
    is_ordered = may_be_ordered and is_in_declared_order(old) and is_in_declared_order(new)
    links = link_layers(everything, is_copy=is_copy, is_ordered=is_ordered)

    pairs = {pair.old: pair for pair in _of_layers(links, old_values & new_values)}
    if is_copy:
        pairs |= {pair.old: pair for pair in _by_values_alone(old, new, pairs)}
    kinds = _unpaired(everything.without(links), pairs).split(lambda layer: layer.kind)
    rivals = [kind for kind in kinds if kind.old and kind.new]
    doubts = [_ambiguous(kind) for kind in rivals]

    settled_old = {*pairs, *(key for doubt in doubts for key in doubt.old)}
    settled_new = {*(pair.new for pair in pairs.values()), *(key for doubt in doubts for key in doubt.new)}
    reshaped = []
    for ours, theirs in _namesakes(everything, links):
        if ours.key not in settled_old and theirs.key not in settled_new:
            settled_old.add(ours.key)
            settled_new.add(theirs.key)
            if ours.shape == theirs.shape:
                pairs[ours.key] = Pair(ours.key, theirs.key, "name")
            else:
                reshaped.append((ours, theirs))
    doubts += _reshaped(reshaped)

    spare = [weight.key for weight in old if weight.key not in settled_old]
    missing = [weight for weight in new if weight.key not in settled_new]
    sourced = {pair.new for pair in pairs.values()}
    tied = {weight.storage for weight in new if weight.key in sourced} - {None}
    doubts += _without_source(missing, tied)
    # Whatever the new side still lacks may have to be made from the spare tensors, as a fused qkv is.
    may_be_needed = (
        reshaped
        or any(weight.storage not in tied and not weight.key.endswith(COUNTER) for weight in missing)
        or any(len(kind.new) > len(kind.old) for kind in rivals)
    )
    if spare and may_be_needed:
        doubts.append(Doubt("no place", "they have no place, but the new keys may have to be made from them", spare))

    ordered = [pairs[weight.key] for weight in old if weight.key in pairs]
    values = [{weight.key: weight.values for weight in side} for side in (old, new)]
    unequal = [pair.new for pair in ordered if is_copy and values[0][pair.old] != values[1][pair.new]]
    return Pairing(ordered, [] if may_be_needed else spare, doubts, is_copy, is_ordered, unequal)


def _of_layers(links: Sequence[Link], shared_values: set[str | None]) -> Iterator[Pair]:
    for link in links:
        for role, ours in link.old.weights.items():
            theirs = link.new.weights.get(role)
            if theirs is None or theirs.shape != ours.shape:
                continue
            if theirs.values == ours.values or theirs.values not in shared_values:
                yield Pair(ours.key, theirs.key, link.evidence)


def _by_values_alone(old: Sequence[Weight], new: Sequence[Weight], pairs: Mapping[str, Pair]) -> Iterator[Pair]:
    """Pair by equal values the tensors that have left their layer, or whose layer has become one of another kind."""
    counts, taken = Counter(weight.values for weight in (*old, *new)), {pair.new for pair in pairs.values()}
    targets = {weight.values: weight.key for weight in new if weight.is_distinctive and weight.key not in taken}
    for weight in old:
        if weight.key not in pairs and weight.values in targets and counts[weight.values] == 2:
            yield Pair(weight.key, targets[weight.values], "values")


def _unpaired(layers: Group, pairs: Mapping[str, Pair]) -> Group:
    taken = {pair.new for pair in pairs.values()}
    return Group(
        [layer for layer in layers.old if all(weight.key not in pairs for weight in layer.weights.values())],
        [layer for layer in layers.new if all(weight.key not in taken for weight in layer.weights.values())],
    )


def _ambiguous(kind: Group) -> Doubt:
    old, new = ([item.key for layer in side for item in layer.weights.values()] for side in (kind.old, kind.new))
    shape = _shape_text(next(iter(kind.old[0].weights.values())))
    if len(kind.old) == len(kind.new) == 1:
        reason = f"both are {shape}, but one may have been removed and the other added"
    else:
        reason = f"{len(kind.old):,} old and {len(kind.new):,} new layers are {shape}, and could pair in several ways"
    return Doubt("ambiguous", reason, old, new)


def _namesakes(everything: Group, links: Sequence[Link]) -> Iterator[tuple[Weight, Weight]]:
    """Pairs of tensors with the same role in linked layers, or in unlinked layers of the same name.

    Numbered layers are not matched by name if the numbering has changed.
    """
    old_names, new_names = (
        {layer.name for layer in side if layer.numbers} for side in (everything.old, everything.new)
    )
    is_renumbered = old_names != new_names or any(link.old.numbers != link.new.numbers for link in links)
    rest = everything.without(links)
    by_name: dict[Path, Mapping[str, Weight]] = {layer.name: layer.weights for layer in rest.new}
    layers = [(link.old.weights, link.new.weights) for link in links] + [
        (layer.weights, by_name[layer.name])
        for layer in rest.old
        if layer.name in by_name and not (is_renumbered and layer.numbers)
    ]
    for ours, theirs in layers:
        yield from ((weight, theirs[role]) for role, weight in ours.items() if role in theirs)


def _reshaped(pairs: Sequence[tuple[Weight, Weight]]) -> Iterator[Doubt]:
    for reason, same in grouped(pairs, lambda pair: " has become ".join(map(_shape_text, pair))).items():
        yield Doubt("reshaped", reason, [ours.key for ours, _ in same], [theirs.key for _, theirs in same])


def _without_source(missing: Sequence[Weight], tied: Collection[object]) -> Iterator[Doubt]:
    if keys := [weight.key for weight in missing if weight.storage not in tied]:
        yield Doubt("no source", "no old tensor is left for them", new=keys)
    if keys := [weight.key for weight in missing if weight.storage in tied]:
        yield Doubt("no source", "each is tied to a key that has a source, so loading that one fills it", new=keys)


def _shape_text(weight: Weight) -> str:
    return "something other than a tensor" if weight.shape is None else str(list(weight.shape))
