"""The second half of reading a pickle: an inert graph to a tree of tensors and plain values."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np

from modelops.core import limits
from modelops.core.dtypes import DType
from modelops.core.errors import InputError, UnsupportedError, listed
from modelops.core.findings import Finding, warning
from modelops.core.inert import Dropped, Global, Object
from modelops.core.streams import ByteSource, MemorySource
from modelops.core.tensor import Form
from modelops.core.text import some
from modelops.core.tree import holds_tensor, path_of
from modelops.formats.blocks import Block, Views, damaged
from modelops.formats.pickles.parse import Members, Mentions, Pairs, PersistentId, nodes_within

_SCALARS = frozenset({str, int, float, bool, type(None), bytes})
_MAX_KEY_PARTS = 64


@dataclass(frozen=True)
class Storage:
    block: Block
    dtype: DType


StandIn: TypeAlias = Callable[["Interpreter", Object], Any]
"""Gives the value for a call in the graph. Its arguments are still raw: `Interpreter.value` resolves them."""


@dataclass(frozen=True)
class Vocabulary:
    """The globals that a pickle may name. Each is spelled `module.name`."""

    stand_ins: Mapping[str, StandIn]
    inert: frozenset[str] = frozenset()
    """Kept as they are, as `Global` or `Object`, and written back."""
    other: Callable[[Object], StandIn | None] = field(default=lambda call: None)
    """The stand-in for a call that is in neither list, such as a Module of an unknown class."""
    plain: frozenset[str] = frozenset()
    """Names that only make data of their arguments, and so need no look where the tree does not use them."""

    def extended(self, stand_ins: Mapping[str, StandIn]) -> "Vocabulary":
        return replace(self, stand_ins={**self.stand_ins, **stand_ins})


def is_stored_as_code(class_name: str) -> bool:
    """cloudpickle stores a script's class as code, so the file names only the function that would rebuild it."""
    return "_make_skeleton_class" in class_name


class Interpreter:
    """Resolves one file's graph, within the limits on nesting and expansion."""

    def __init__(
        self,
        source: ByteSource,
        vocabulary: Vocabulary,
        mentions: Mentions,
        load_storage: Callable[[Any], Storage] | None = None,
        drop_unknown: bool = False,
    ) -> None:
        self.source = source
        self.mentions = mentions
        self.views = Views(source)
        self.findings: list[Finding] = []
        self.has_modules = False
        self._vocabulary = vocabulary
        self._load_storage = load_storage
        self._drop_unknown = drop_unknown
        self._done: dict[int, tuple[Any, Any, int, int, int]] = {}
        self._open: dict[int, Object | None] = {}
        self._interpreted: set[int] = set()
        self._module_classes: set[Global] = set()
        self._cyclic: list[Object] = []
        self._path: list[object] = []
        self._root = "the top"
        self._unknown: dict[str, list[str]] = {}
        self._nodes = self._bytes = self._deepest = 0
        self._max_nodes, self._max_bytes = limits.expanded_nodes(source.size), limits.expanded_bytes(source.size)

    @property
    def has_unknown(self) -> bool:
        return bool(self._unknown)

    def tree(self, graph: Any) -> Any:
        """The whole value, or an error that names every global that is not allowed."""
        try:
            tree = self.value(graph)
            self._account_for_the_rest()
        except (ValueError, TypeError, KeyError, IndexError, AttributeError, OverflowError) as error:
            self._refuse_unknown()
            raise damaged(self.source, f"the value at '{path_of(*self._path)}' is malformed ({error})") from None
        if not self._drop_unknown or isinstance(tree, Dropped):
            self._refuse_unknown()
        if any(holds_tensor(item) for item in self._cyclic):
            raise InputError(f"{self.source.name} keeps tensors in objects that refer back to themselves.")
        for name, places in self._unknown.items():
            self.findings.append(warning(f"Left out {name}, found at {some(places, 3)}."))
        return tree

    def value(self, node: Any, key: object = None) -> Any:
        """Resolve a node. `key` is its place in its parent, for messages."""
        self._nodes += 1
        kind = type(node)
        if kind in _SCALARS:
            if kind is str or kind is bytes:
                self._bytes += len(node)
            return node
        if kind is tuple and all(type(item) is int for item in node):
            self._nodes += len(node)
            self._check_limits(0)
            return node
        identity = id(node)
        if identity in self._done:
            _, result, nodes, size, height = self._done[identity]
            self._nodes, self._bytes = self._nodes + nodes, self._bytes + size
            self._check_limits(height)
            return result
        if identity in self._open:
            if (enclosing := self._open[identity]) is None:
                raise InputError(f"{self.source.name} holds a value that contains itself, at '{path_of(*self._path)}'.")
            self._cyclic.append(enclosing)
            return enclosing

        nodes, size, deepest, self._deepest = self._nodes, self._bytes, self._deepest, 0
        self._open[identity] = None
        self._check_limits(0)
        if key is not None:
            self._path.append(key)
        result = self._resolve(node)
        if key is not None:
            self._path.pop()
        self._check_limits(0)
        del self._open[identity]
        # The node is kept so that its id is not reused.
        self._done[identity] = (node, result, self._nodes - nodes, self._bytes - size, self._deepest - len(self._open))
        self._deepest = max(self._deepest, deepest)
        return result

    def mapping(self, flat: Iterable[Any]) -> dict[Any, Any]:
        """A dict from raw keys and values that alternate."""
        items = iter(flat)
        result: dict[Any, Any] = {}
        for raw_key, raw_value in zip(items, items, strict=True):
            key = self.key(raw_key)
            value = self.value(raw_value, key)
            if isinstance(key, Dropped):
                result[f"<{key.name} {len(result)}>"] = key
            else:
                result[key] = value
        return result

    def key(self, node: Any) -> Any:
        """Resolve a dict key or a set member."""
        before = self._nodes
        key = self.value(node)
        if type(key) not in _SCALARS and not isinstance(key, Dropped | np.generic):
            if self._nodes - before > _MAX_KEY_PARTS or holds_tensor(key):
                raise InputError(
                    f"{self.source.name} uses a tensor or a large value as a key at '{path_of(*self._path)}'."
                )
            if isinstance(key, tuple) and (dropped := next((x for x in key if isinstance(x, Dropped)), None)):
                return dropped
        return key

    def block(self, node: Any) -> Block:
        """A byte string as a block, left in the file if it is long."""
        while isinstance(node, Object) and str(node.maker) == "builtins.bytearray" and isinstance(node.args[0], Block):
            node = node.args[0]
        if isinstance(node, Block):
            return node
        content = self.value(node)
        if isinstance(content, str):  # Python 2 wrote bytes as text
            content = content.encode()
        if not isinstance(content, bytes | bytearray):
            raise TypeError("bytes were expected")
        return Block(MemorySource(self.source.name, bytes(content)), 0, len(content))

    def storage(self, node: Any) -> Storage:
        """The storage that a tensor's first argument names."""
        if isinstance(node, PersistentId) and self._load_storage is not None:
            return self._load_storage(node.value)
        if isinstance(node, Object) and isinstance(found := self._call(node), Storage):
            return found
        raise TypeError("a storage was expected")

    def inert(self, call: Object) -> Any:
        """The call as it stands, with its parts resolved."""
        args = self.value(call.args)
        self._open[id(call)] = result = Object(call.maker, args, via_new=call.via_new)
        result.items = [self.value(item) for item in call.items]
        result.pairs = self.mapping(call.pairs.values())
        result.state = self.value(call.state)
        return result

    def unknown(self, name: str) -> Dropped:
        self._unknown.setdefault(name, []).append(f"'{path_of(*self._path)}'" if self._path else self._root)
        return Dropped(name)

    def _account_for_the_rest(self) -> None:
        """An unpickler imports every name and makes every call, also those that the tree never reaches."""
        self._root, known = "a place that no entry shows", self._vocabulary
        as_code = self._classes_stored_as_code()
        # A call that is looked at here may hold a further pickle, whose calls join the list.
        for call in self.mentions.calls:
            if id(call) in self._interpreted or (name := str(call.maker)) in known.plain or id(call) in as_code:
                continue
            if name in known.stand_ins:
                self._call(call)
            elif name not in known.inert and name not in self._unknown:
                self.unknown(name)
        allowed = {*known.stand_ins, *known.inert, *known.plain, *self._unknown, *map(str, self._module_classes)}
        for named in self.mentions.globals:
            if str(named) not in allowed and id(named) not in as_code:
                self.unknown(str(named))

    def _classes_stored_as_code(self) -> set[int]:
        """The nodes by which cloudpickle defines a script's Module. They are its class, of which a warning tells."""
        if not any(is_stored_as_code(str(maker)) for maker in self._module_classes):
            return set()
        calls = [call for call in self.mentions.calls if call.maker.module.startswith("cloudpickle.")]
        return set(map(id, nodes_within(calls)))

    def _resolve(self, node: Any) -> Any:
        if isinstance(node, Object | PersistentId):
            found = self._call(node) if isinstance(node, Object) else self.storage(node)
            if isinstance(found, Storage):
                count = found.block.size // found.dtype.size
                return self.views.tensor(found.block, found.dtype, (count,), form=Form("storage"))
            return found
        if isinstance(node, Pairs):
            return self.mapping(node)
        if isinstance(node, Members):
            members = [self.key(item) for item in node]
            return frozenset(members) if node.frozen else set(members)
        if isinstance(node, list | tuple):
            items = [self.value(item, index) for index, item in enumerate(node)]
            return items if isinstance(node, list) else tuple(items)
        if isinstance(node, Block):
            self._bytes += node.size
            return node.content()
        return node if str(node) in self._vocabulary.inert else self.unknown(str(node))

    def _call(self, call: Object) -> Any:
        name = f"{call.maker.module}.{call.maker.name}"
        self._interpreted.add(id(call))
        stand_in = self._vocabulary.stand_ins.get(name)
        if stand_in is None and name in self._vocabulary.inert:
            return self.inert(call)
        if stand_in is None and (stand_in := self._vocabulary.other(call)):
            self._module_classes.add(call.maker)
        return self.unknown(name) if stand_in is None else stand_in(self, call)

    def _check_limits(self, height: int) -> None:
        depth = len(self._open) + height
        self._deepest = max(self._deepest, depth)
        if depth > limits.MAX_DEPTH:
            raise InputError(f"{self.source.name} nests values more than {limits.MAX_DEPTH} deep, which is the limit.")
        if self._nodes > self._max_nodes or self._bytes > self._max_bytes:
            raise InputError(f"the values in {self.source.name} expand past the limit for a file of its size.")

    def _refuse_unknown(self) -> None:
        if self._unknown:
            found = (f"{name} (at {some(places, 2)})" for name, places in self._unknown.items())
            raise UnsupportedError(
                listed(f"{self.source.name} names Python code that modelops will not load", found),
                "nothing was run. Pass --drop-unknown to leave those values out, if the rest is what you need.",
            )
