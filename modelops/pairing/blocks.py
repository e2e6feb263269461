"""Which modules of the two sides are the same block, judged by the layers that have been paired inside them."""

from bisect import bisect
from collections import defaultdict
from collections.abc import Iterable, Sequence

from modelops.pairing.layers import Layer, Link
from modelops.pairing.names import Path

_WHOLE = 0


class Blocks:
    """Matches modules across the two sides: two are the same block if they hold the same links.

    Each block has a number, and the whole network's is 0.
    """

    def __init__(self, links: Sequence[Link]) -> None:
        old, new = _contents(link.old for link in links), _contents(link.new for link in links)
        shared = dict.fromkeys([tuple(range(len(links))), *sorted(set(old.values()) & set(new.values()))])
        numbers = {content: number for number, content in enumerate(shared)}
        self._old = {path: numbers[content] for path, content in old.items() if content in numbers}
        self._new = {path: numbers[content] for path, content in new.items() if content in numbers}
        self._old_positions = [sorted(links[index].old.position for index in content) for content in shared]
        self._new_positions = [sorted(links[index].new.position for index in content) for content in shared]

    def of_old(self, layer: Layer) -> int:
        """The innermost block that holds a layer of the old side."""
        return _around(layer, self._old)[0]

    def of_new(self, layer: Layer) -> int:
        return _around(layer, self._new)[0]

    def is_left_by(self, link: Link) -> bool:
        """Whether the link takes a layer out of one block and into another, rather than only in or only out."""
        old, new = _around(link.old, self._old), _around(link.new, self._new)
        return old[0] not in new and new[0] not in old

    def keeps_place(self, link: Link) -> bool:
        """Whether as many of the block's paired layers come before the link's layer on both sides."""
        new = _around(link.new, self._new)
        block = next(block for block in _around(link.old, self._old) if block in new)
        before = bisect(self._old_positions[block], link.old.position)
        return before == bisect(self._new_positions[block], link.new.position)


def _contents(layers: Iterable[Layer]) -> dict[Path, tuple[int, ...]]:
    inside = defaultdict(list)
    for index, layer in enumerate(layers):
        for path in layer.blocks:
            inside[path].append(index)
    return {path: tuple(indexes) for path, indexes in inside.items()}


def _around(layer: Layer, numbers: dict[Path, int]) -> list[int]:
    return [*(numbers[path] for path in layer.blocks if path in numbers), _WHOLE]
