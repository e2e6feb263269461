"""A checkpoint's nesting: walking it, naming its leaves and rebuilding it.

A leaf is a tensor or an "other value". Dicts are always opened. A list, tuple or object is opened
only if it holds a tensor, and is one value otherwise.
"""

import hashlib
import re
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from modelops.base.errors import CheckError, UnsupportedError
from modelops.checkpoint.inert import Dropped, Global, Object
from modelops.tensors.tensor import Tensor

_READS_AS_ANOTHER_KEY = re.compile(r"-?\d+|")
REMOVE = object()
_SCALARS = (str, int, float, bool, type(None), bytes)
Trail: TypeAlias = tuple[Any, ...]
"""The keys and indices that lead to a value, including each `Object` that is entered on the way."""


def key_text(key: object) -> str:
    """Format a key as one component of a path. Different keys give different text, unless they are objects."""
    if not isinstance(key, str):
        return str(key) if type(key) is int else f"<{_escape(repr(key))}>"
    return f"'{key}'" if _READS_AS_ANOTHER_KEY.fullmatch(key) else _escape(key)


def _escape(text: str) -> str:
    text = text.replace("%", "%25").replace("/", "%2F")
    if not text.isprintable():
        text = "".join(char if char.isprintable() else f"%u{ord(char):06X}" for char in text)
    if text.startswith(("'", "<", "sidecar:")):
        return f"%{ord(text[0]):02X}{text[1:]}"
    return text


def path_of(*keys: object) -> str:
    """The path of `tree[keys[0]][keys[1]]...`, such as `optimizer/state/0/exp_avg`."""
    return "/".join(map(key_text, keys))


def _entries(node: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(node, dict):
        return node.items()
    if isinstance(node, list | tuple):
        return enumerate(node)
    return node.parts().items() if isinstance(node, Object) else ()


def holds_tensor(node: Any) -> bool:
    pending, visited = [node], set()
    while pending:
        item = pending.pop()
        if isinstance(item, Tensor):
            return True
        if type(item) not in _SCALARS and id(item) not in visited:
            visited.add(id(item))
            pending.extend(value for _, value in _entries(item))
    return False


def _is_branch(node: Any) -> bool:
    if isinstance(node, dict):
        return bool(node)
    return isinstance(node, list | tuple | Object) and holds_tensor(node)


def leaves(tree: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Every tensor and other value with its path, in file order."""
    if not _is_branch(tree):
        yield path, tree
        return
    prefix = f"{path}/" if path else ""
    for key, value in _entries(tree):
        if isinstance(value, Tensor):
            yield prefix + key_text(key), value
        else:
            yield from leaves(value, prefix + key_text(key))


def require_distinct_paths(tree: Any, label: str) -> None:
    """Refuse a tree in which two tensors have the same path, since they would be mistaken for each other.

    That can happen when keys are objects, such as two `Path`s.
    """
    counts = Counter(path for path, leaf in leaves(tree) if isinstance(leaf, Tensor))
    if shared := next((path for path, count in counts.items() if count > 1), None):
        raise UnsupportedError(
            f"{label} keeps tensors under keys that modelops cannot tell apart, at '{shared}'.",
            "save it with text or numbers as those keys.",
        )


def map_tensors(tree: Any, function: Callable[[str, Tensor], Any], path: str = "") -> Any:
    """A tree of the same shape, with `function(path, tensor)` in each tensor's place."""
    if isinstance(tree, Tensor):
        return function(path, tree)
    if not _is_branch(tree):
        return tree
    prefix = f"{path}/" if path else ""
    mapped = {key: map_tensors(value, function, prefix + key_text(key)) for key, value in _entries(tree)}
    if isinstance(tree, dict):
        return like(tree, mapped)
    if isinstance(tree, Object):
        return replace(tree, **mapped)
    return list(mapped.values()) if isinstance(tree, list) else tuple(mapped.values())


def replace_along(tree: Any, function: Callable[[Trail, Any], Any], start: Trail = ()) -> Any:
    """A copy with `function(trail, value)` for everything that is not a container, even within objects.

    Where it gives `REMOVE`, a dict or set loses the entry, and a list or tuple holds None to keep its numbering.
    A shared object is visited only once, where it first appears.
    """
    copies: dict[int, Object] = {}

    def visit(node: Any, trail: Trail) -> Any:
        if isinstance(node, dict):
            entries = ((key, visit(item, (*trail, key))) for key, item in node.items())
            result = like(node, {key: new for key, new in entries if new is not REMOVE})
            if isinstance(result, OrderedDict):
                vars(result).update({name: in_place(item, (*trail, name)) for name, item in vars(result).items()})
            return result
        if isinstance(node, list | tuple):
            return type(node)(in_place(item, (*trail, index)) for index, item in enumerate(node))
        if isinstance(node, set | frozenset):
            return type(node)(item for item in node if function(trail, item) is not REMOVE)
        if not isinstance(node, Object):
            return function(trail, node)
        if id(node) not in copies:
            copy = copies[id(node)] = replace(node)
            for name, part in node.parts().items():
                setattr(copy, name, in_place(part, (*trail, node)))
        return copies[id(node)]

    def in_place(node: Any, trail: Trail) -> Any:
        return None if (new := visit(node, trail)) is REMOVE else new

    return in_place(tree, start)


def like(model: Mapping[Any, Any], entries: Mapping[Any, Any]) -> dict[Any, Any]:
    """`entries` in the same kind of dict as `model`, with its attributes (a state dict's `_metadata`)."""
    if not isinstance(model, OrderedDict):
        return dict(entries)
    result = OrderedDict(entries)
    vars(result).update(vars(model))
    return result


def value_sha256(value: Any) -> str:
    """The hash of a value that holds no tensor. Stored digests depend on it, so it must never change."""
    return hashlib.sha256(_canonical(value, {}).encode()).hexdigest()


def _canonical(value: Any, met: dict[int, int]) -> str:
    if isinstance(value, np.generic):
        return f"numpy({value.dtype.str},{value.tobytes().hex()})"
    if isinstance(value, int) and not isinstance(value, bool):
        return hex(value)
    if isinstance(value, (*_SCALARS, complex, bytearray)):
        return ascii(value)
    if isinstance(value, Dropped):
        return f"dropped({value.name!a})"
    if isinstance(value, Global):
        return f"global({value.module!a},{value.name!a})"
    if isinstance(value, list | tuple):
        inside = ",".join([_canonical(item, met) for item in value])
        return f"[{inside}]" if isinstance(value, list) else f"({inside})"
    if isinstance(value, set | frozenset):
        # Objects are numbered as they are met, and a set holds them in the order of their addresses.
        members = sorted(value, key=repr)
        return f"set({','.join(sorted(_canonical(item, met) for item in members))})"
    if isinstance(value, dict):
        pairs = sorted(((_canonical(key, met), item) for key, item in value.items()), key=lambda pair: pair[0])
        return "{" + ",".join([f"{key}:{_canonical(item, met)}" for key, item in pairs]) + "}"
    if isinstance(value, Object):
        if id(value) in met:
            return f"again({met[id(value)]})"
        met[id(value)] = len(met)
        return f"object({value.maker},{_canonical(tuple(value.parts().values()), met)})"
    raise CheckError(
        f"a checkpoint cannot hold a {type(value).__name__}.",
        "steps may store Tensors, numbers, strings, bytes, and lists, tuples, sets and dicts of them.",
    )
