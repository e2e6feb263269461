"""Pairing the layers of two networks: by their values, then by their names, then by the blocks that they are in."""

from collections.abc import Hashable, Iterator, Sequence

from modelops.pairing.blocks import Blocks
from modelops.pairing.by_name import link_by_name
from modelops.pairing.layers import Group, Layer, Link
from modelops.pairing.objections import distrusted


def link_layers(everything: Group, *, is_copy: bool, is_ordered: bool) -> list[Link]:
    """The pairs of layers that the evidence leaves no doubt about.

    Args:
        everything: The layers of both sides.
        is_copy: Whether the new side mostly holds the old side's values.
        is_ordered: Whether both sides list their layers in the order that their code declares them.
    """
    by_values, disputed, groups = list[Link](), list[Link](), list[Group]()
    for kind in everything.split(lambda layer: layer.kind):
        equal = _by_values(kind)
        contradicted = [] if is_copy else _contradicted_by_names(equal, kind)
        disputed += contradicted
        by_values += [] if contradicted else equal
        groups += [] if contradicted else [kind.without(equal)]
    if is_copy:
        blocks = Blocks(by_values)
        groups = [part for group in groups for part in group.split_evenly(_all_values)]
        groups = [part for group in groups for part in group.split_evenly(blocks.of_old, blocks.of_new)]

    def trusted(links: Sequence[Link]) -> list[Link]:
        # In a copy, a layer with other values is another layer, unless its very name says otherwise.
        links = [link for link in links if not is_copy or link.evidence in ("values", "name") or _is_equal(link)]
        doubted = distrusted(links, everything, is_ordered)
        return [link for link in links if link not in doubted]

    by_name = [link_by_name(group, is_ordered) for group in groups]
    proposed = [*by_values, *(link for found in by_name for link in found)]
    links = trusted(proposed)
    blocks = Blocks(links)
    by_block = [
        link
        for group, earlier in zip(groups, by_name, strict=True)
        for link in _within_blocks(group, earlier, blocks, is_ordered)
    ]
    if not by_block:
        return links
    # The links that were withdrawn may be all that shows two blocks to have changed places.
    doubted = distrusted([*proposed, *by_block], everything, is_ordered)
    return trusted([*links, *(link for link in by_block if link not in doubted)])


def _by_values(kind: Group) -> list[Link]:
    """Layers whose distinctive values occur exactly once on each side."""
    return [
        Link(same.old[0], same.new[0], "values")
        for same in kind.split(lambda layer: layer.signature)
        if len(same.old) == len(same.new) == 1 and same.old[0].signature is not None
    ]


def _contradicted_by_names(equal: Sequence[Link], kind: Group) -> list[Link]:
    """The matches by value that the names contradict.

    A frozen layer equals whichever fresh layer drew the same random numbers from the same seed, so a few equal values
    prove little.
    """
    named = link_by_name(kind, is_ordered=False) if equal else []
    return _at_odds(equal, named)


def _at_odds(links: Sequence[Link], others: Sequence[Link]) -> list[Link]:
    targets, sources = {link.old: link.new for link in others}, {link.new: link.old for link in others}
    return [
        link
        for link in links
        if targets.get(link.old, link.new) is not link.new or sources.get(link.new, link.old) is not link.old
    ]


def _all_values(layer: Layer) -> Hashable:
    return layer.signature or tuple(weight.values for role, weight in layer.weights.items() if role in layer.roles)


def _is_equal(link: Link) -> bool:
    old, new = link.old.weights, link.new.weights
    return all(old[role].values == new[role].values for role in link.old.roles & link.new.roles)


def _within_blocks(group: Group, earlier: Sequence[Link], blocks: Blocks, is_ordered: bool) -> Iterator[Link]:
    """Further pairs among layers that have fewer rivals in their own block than in the whole network."""
    if len(earlier) == min(len(group.old), len(group.new)):
        return
    parts = group.split_evenly(blocks.of_old, blocks.of_new)
    found = [link for part in parts for link in link_by_name(part, is_ordered)]
    if not _at_odds(found, earlier):
        known, is_even = {link.old for link in earlier}, len(group.old) == len(group.new)
        yield from (link for link in found if link.old not in known and (is_even or link.evidence != "shape"))
