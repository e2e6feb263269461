"""Reaching into a checkpoint's dicts, lists and tuples, and into the inert records that stand for dicts."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from glob import escape
from typing import Any, TypeAlias

from modelops.checkpoint.inert import Object
from modelops.checkpoint.tree import holds_tensor, key_text, leaves, like, path_of
from modelops.tensors.tensor import Tensor

Place: TypeAlias = tuple[Any, ...]
"""The keys that lead from the top of a checkpoint to an entry. The empty tuple is the whole checkpoint."""

_DICT_CLASSES = ("defaultdict", "AttributeDict", "EasyDict")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|[0-9]+|[^\W_]+")


class _RecordPart(str):
    """A path component that names a part of an inert record, as opposed to a key in the user's data."""


_PAIRS = _RecordPart("pairs")


def opened(node: Any, place: Place = ()) -> tuple[Place, Any]:
    """Unwrap a dict-like record: return the place of its items, and the items. Other nodes pass unchanged."""
    if isinstance(node, Object) and node.maker.name in _DICT_CLASSES:
        return (*place, _PAIRS), node.pairs
    return place, node


def children(node: Any, place: Place) -> Iterator[tuple[Any, Place, Any]]:
    """The key, the place and the value of each item of a dict, list or tuple, with dict-like records opened."""
    items = node.items() if isinstance(node, Mapping) else enumerate(node) if isinstance(node, list | tuple) else ()
    for key, value in items:
        yield key, *opened(value, (*place, key))


def containers(tree: Any) -> Iterator[tuple[Place, Any]]:
    """Every dict, list and tuple that holds a tensor, outermost first, even within objects of other classes."""

    def visit(place: Place, node: Any) -> Iterator[tuple[Place, Any]]:
        if isinstance(node, Tensor) or not holds_tensor(node):
            return
        if isinstance(node, Object):
            node = node.parts()
        else:
            yield place, node
        for _, inner, value in children(node, place):
            yield from visit(inner, value)

    return visit(*opened(tree))


def tensors_in(node: Any, place: Place) -> dict[str, Tensor]:
    return {path: leaf for path, leaf in leaves(node, path_of(*place)) if isinstance(leaf, Tensor)}


def keys_of(place: Place) -> Place:
    """The keys with which the user's own code reaches the place."""
    return tuple(key for key in place if key is not _PAIRS)


def name_of(place: Place) -> str:
    return path_of(*keys_of(place)) or "the checkpoint"


def spellings(place: Place) -> set[str]:
    """The paths by which a user may name the place: by their own keys, or as `inspect` shows it."""
    return {path_of(*keys_of(place)), path_of(*place), path_of(*entry_at(place))}


def entry_at(place: Place) -> Place:
    """Return the place of the record itself if `place` points at a record's items, or else `place`."""
    return place[:-1] if place and place[-1] is _PAIRS else place


def is_within(place: Place, outer: Place) -> bool:
    return place[: len(outer)] == outer


def words_in(*keys: Any) -> list[str]:
    """The words of names in any style, in lower case: `netG_ema` gives net, g and ema."""
    return [word.lower() for key in keys for word in _WORD.findall(str(key))]


def patterns_for(*places: Place) -> tuple[str, ...]:
    """Return the `Effects` patterns that match these entries and everything inside them."""
    paths = [pattern_for(entry_at(place)) for place in places]
    return tuple(pattern for path in paths for pattern in ((path, f"{path}/*") if path else ("*",)))


def pattern_for(place: Place) -> str:
    """Return the `Effects` pattern that matches only this entry, and the copy of it that an EasyDict keeps."""
    return "/".join("*" if key is _PAIRS else escape(key_text(key)) for key in place)


def removed(tree: Any, place: Place) -> Any:
    """Remove the entry at `place`. In a list or tuple it becomes None, so that the other items keep their indices."""
    *parent, gone = entry_at(place)

    def remove(node: Any) -> Any:
        if isinstance(node, Mapping):
            return like(node, {key: value for key, value in node.items() if key != gone})
        return updated(node, (gone,), lambda _: None)

    return updated(tree, tuple(parent), remove)


def updated(node: Any, place: Place, change: Callable[[Any], Any]) -> Any:
    """A copy of `node` with `change(value)` for the value at `place`. Every container keeps its class."""
    if not place:
        return change(node)
    key, rest = place[0], place[1:]
    if isinstance(node, Object) and key is not _PAIRS:
        return replace(node, **{key: updated(node.parts()[key], rest, change)})
    if isinstance(node, Object):
        # An EasyDict saves each item a second time, as an attribute, and both must stay alike.
        is_mirrored = node.maker.name == "EasyDict" and isinstance(node.state, dict)
        state = updated(node.state, rest, change) if is_mirrored else node.state
        return replace(node, pairs=updated(node.pairs, rest, change), state=state)
    if isinstance(node, Mapping):
        return like(node, {**node, key: updated(node[key], rest, change)}) if key in node else node
    return type(node)(updated(item, rest, change) if index == key else item for index, item in enumerate(node))
