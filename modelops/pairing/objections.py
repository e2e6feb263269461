"""Reasons to distrust a pair that looked right among the layers of its own shape, found among all the others."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import pairwise, product

from modelops.base.path_patterns import grouped
from modelops.pairing.blocks import Blocks
from modelops.pairing.layers import Group, Layer, Link
from modelops.pairing.names import Path


def distrusted(links: Sequence[Link], everything: Group, is_ordered: bool) -> set[Link]:
    """The links that other evidence contradicts. A link made by equal values is never distrusted."""
    left_over = everything.without(links)
    found = {
        *_in_reordered_series(links),
        *_in_exchanged_blocks(links, everything),
        *_with_a_namesake_left_over(links, left_over),
        *_possibly_replaced(links, everything, left_over, is_ordered),
    }
    return {link for link in found if link.evidence != "values"}


def _in_reordered_series(links: Sequence[Link]) -> Iterator[Link]:
    """Links that rest only on numbers, in a series whose other links show that the layers changed order."""
    for series in grouped(links, lambda link: (link.old.template, link.new.template)).values():
        series.sort(key=lambda link: link.old.numbers)
        if any(first.new.numbers > second.new.numbers for first, second in pairwise(series)):
            yield from (link for link in series if link.is_by_number)


def _in_exchanged_blocks(links: Sequence[Link], everything: Group) -> Iterator[Link]:
    """Links that send a layer elsewhere than its neighbour's new block, though that block fits and has such a layer."""
    old_kinds, new_kinds = _kinds_by_block(everything.old), _kinds_by_block(everything.new)
    leaving: dict[Path, list[Link]] = defaultdict(list)
    passing: dict[tuple[Path, Path], Counter[Hashable]] = defaultdict(Counter)
    for link in links:
        for source in link.old.blocks[:-1]:
            leaving[source].append(link)
        for blocks in product(link.old.blocks[:-1], link.new.blocks[:-1]):
            passing[blocks][link.old.kind] += 1
    for (source, target), passed in passing.items():
        ours, theirs = old_kinds[source], new_kinds[target]
        if _difference(ours, theirs) > _difference(ours, new_kinds[target[:-1]]):
            continue  # it is more like the module around the target
        kinds = {
            kind
            for kind in min(ours, theirs, key=len)
            if passed[kind] < min(ours[kind], theirs[kind]) and passed.total() > passed[kind]
        }
        for link in leaving[source] if kinds else ():
            chosen = link.new.path[:-1][: len(target)]
            goes_elsewhere = link.old.kind in kinds and chosen != target
            if goes_elsewhere and _difference(ours, theirs) <= _difference(ours, new_kinds[chosen]):
                yield link


def _kinds_by_block(layers: Sequence[Layer]) -> dict[Path, Counter[Hashable]]:
    kinds: dict[Path, Counter[Hashable]] = defaultdict(Counter)
    for layer in layers:
        for path in layer.blocks:
            kinds[path][layer.kind] += 1
    return kinds


def _difference(first: Counter[Hashable], second: Counter[Hashable]) -> int:
    return (first - second).total() + (second - first).total()


def _with_a_namesake_left_over(links: Sequence[Link], left_over: Group) -> Iterator[Link]:
    """Links between different names, where an unpaired layer has one of those names.

    In a widened network, the old `fc2` can have the shape of the new `fc1`. The unpaired new `fc2` gives that away.
    """

    def short_name(layer: Layer) -> Hashable:
        return layer.last_name, layer.numbers, len(layer.kind[0] or ())

    old, new = set(map(short_name, left_over.old)), set(map(short_name, left_over.new))
    for link in links:
        ours, theirs = short_name(link.old), short_name(link.new)
        if ours != theirs and (ours in new or theirs in old):
            yield link


def _possibly_replaced(links: Sequence[Link], everything: Group, left_over: Group, is_ordered: bool) -> Iterator[Link]:
    """Links that may be a replaced layer rather than a rename.

    Removing a layer and adding another of its shape looks like a rename, so a link between unlike names needs more
    support.
    """
    blocks = Blocks([link for link in links if link.evidence != "shape"])
    named = Blocks([link for link in links if link.evidence in ("values", "name")])
    beside = _with_a_paired_neighbour(links, everything) if is_ordered else set()
    kinds = [{layer.kind for layer in side} for side in (left_over.old, left_over.new)]
    is_redesigned = bool(kinds[0] - kinds[1] and kinds[1] - kinds[0])
    for link in links:
        if link.evidence in ("values", "name", "tie"):
            continue
        if named.is_left_by(link) or (
            link.evidence == "shape"
            and (
                link.old.roles != link.new.roles
                or (is_ordered and not blocks.keeps_place(link))
                or (is_redesigned and link not in beside)
            )
        ):
            yield link


def _with_a_paired_neighbour(links: Sequence[Link], everything: Group) -> set[Link]:
    ranks = {layer: rank for side in (everything.old, everything.new) for rank, layer in enumerate(side)}
    places = {(ranks[link.old], ranks[link.new]): link for link in links}
    return {link for (old, new), link in places.items() if (old - 1, new - 1) in places or (old + 1, new + 1) in places}
