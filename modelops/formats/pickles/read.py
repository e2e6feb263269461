"""The second half of reading a pickle: an inert graph to a tree of tensors and plain values."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias

import numpy as np

from modelops.base import limits
from modelops.base.errors import InputError, UnsupportedError
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.findings import Finding
from modelops.checkpoint.inert import Dropped, Global, Kept, Object
from modelops.checkpoint.reading import ClassPolicy, Reading
from modelops.checkpoint.tree import holds_tensor, path_of
from modelops.formats.blocks import Block, Views
from modelops.formats.pickles.names import name_to_keep
from modelops.formats.pickles.parse import Members, Mentions, Pairs, PersistentId, nodes_within
from modelops.formats.pickles.unknown import Unknowns
from modelops.tensors.dtypes import DType
from modelops.tensors.streams import ByteSource, MemorySource
from modelops.tensors.tensor import Form

_SCALARS = frozenset({str, int, float, bool, type(None), bytes})
_MAX_KEY_PARTS = 64


@dataclass(frozen=True)
class Storage:
    block: Block
    dtype: DType


StandIn: TypeAlias = Callable[["Interpreter", Object], Any]
"""A function that gives the value of a call in the graph. It resolves the raw arguments with `Interpreter.value`."""


@dataclass(frozen=True)
class Vocabulary:
    """The globals that a pickle may name. Each is spelled `module.name`."""

    stand_ins: Mapping[str, StandIn]
    inert: frozenset[str] = frozenset()
    """Globals that are kept as they are, as a `Global` or an `Object`, and written back."""
    other: Callable[[Object], StandIn | None] = field(default=lambda call: None)
    """Finds the stand-in for a call that is in neither collection above, such as a Module of an unknown class."""
    plain: frozenset[str] = frozenset()
    """Globals that only turn their arguments into data. Calls of them that the tree does not use need no checking."""

    def extended(self, stand_ins: Mapping[str, StandIn]) -> "Vocabulary":
        return replace(self, stand_ins={**self.stand_ins, **stand_ins})


def is_stored_as_code(class_name: str) -> bool:
    """Whether `class_name` is cloudpickle's function for rebuilding a class.

    cloudpickle stores a script's class as code, so the file names only that function.
    """
    return "_make_skeleton_class" in class_name


def tensors_in_a_cycle(source: ByteSource) -> UnsupportedError:
    return UnsupportedError(f"{source.name} keeps tensors in objects that refer back to themselves.")


class Interpreter:
    """Resolves one file's graph, within the limits on nesting and expansion."""

    def __init__(
        self,
        source: ByteSource,
        vocabulary: Vocabulary,
        mentions: Mentions,
        load_storage: Callable[[Any], Storage] | None = None,
        drop_unknown: bool = False,
        keep: tuple[str, ...] = (),
    ) -> None:
        self.source = source
        self.mentions = mentions
        self.views = Views(source)
        self.vocabulary = vocabulary
        self.unknowns = Unknowns(ClassPolicy(drop_unknown, keep))
        self.cyclic: list[Object] = []
        """The objects that are referred to from within themselves."""
        self.has_modules = False
        self._load_storage = load_storage
        self._done: dict[int, tuple[Any, Any, int, int, int]] = {}
        self._open: dict[int, Object | None] = {}
        self._interpreted: set[int] = set()
        self._module_classes: set[Global] = set()
        self._path: list[object] = []
        self._unread: list[tuple[Object, list[object]]] = []
        self._nodes = self._bytes = self._deepest = 0
        self._max_nodes, self._max_bytes = limits.expanded_nodes(source.size), limits.expanded_bytes(source.size)

    @property
    def has_unknown(self) -> bool:
        return bool(self.unknowns.places)

    @property
    def findings(self) -> list[Finding]:
        return self.unknowns.findings()

    @property
    def _place(self) -> str:
        return path_of(*self._path)

    def tree(self, graph: Any) -> Any:
        """Resolve the whole graph, or raise an error that names every global that is not allowed."""
        self.require_readable(tree := self.resolve(graph))
        return tree

    def resolve(self, graph: Any) -> Any:
        """Resolve the whole graph, with `Dropped` for each unknown value. Call `require_readable` before using it."""
        try:
            tree = self.value(graph)
            self._account_for_the_rest()
        except (ValueError, TypeError, KeyError, IndexError, AttributeError, OverflowError) as error:
            if self.has_unknown and not self.unknowns.policy.drop_unknown:
                raise self.unknowns.refusal(self.source.name) from None
            raise UnsupportedError(
                f"the value at '{self._place}' in {self.source.name} has an unsupported form: {error}.",
                "if torch.load opens the file, save it again without that value.",
            ) from None
        return tree

    def require_readable(self, tree: Any) -> None:
        is_whole_file = isinstance(tree, Dropped)
        if is_whole_file or (self.has_unknown and not self.unknowns.policy.drop_unknown):
            raise self.unknowns.refusal(self.source.name, is_whole_file)
        if holds_tensor(self.cyclic):
            raise tensors_in_a_cycle(self.source)

    def with_account(self, checkpoint: Checkpoint) -> Checkpoint:
        """Return `checkpoint` with the record of what was kept and left out while it was read."""
        reading = Reading(tuple(sorted(self.unknowns.kept)), self.unknowns.left_out())
        return replace(checkpoint, has_unknown=self.has_unknown, reading=reading).with_findings(*self.findings)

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
            return self.unknown(result.name, key) if isinstance(result, Dropped) else result
        if identity in self._open:
            if (enclosing := self._open[identity]) is None:
                raise UnsupportedError(f"{self.source.name} holds a value that contains itself, at '{self._place}'.")
            self.cyclic.append(enclosing)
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
        key = self.value(node, "(key)")
        if type(key) not in _SCALARS and not isinstance(key, Dropped | np.generic):
            if self._nodes - before > _MAX_KEY_PARTS or holds_tensor(key):
                raise UnsupportedError(
                    f"{self.source.name} uses a tensor or a large value as a key at '{self._place}'."
                )
            if isinstance(key, tuple) and (dropped := next((x for x in key if isinstance(x, Dropped)), None)):
                return dropped
        return key

    def block(self, node: Any) -> Block:
        """A byte string as a block, left in the file if it is long."""
        if isinstance(node, Object) and str(node.maker) == "builtins.bytearray" and len(node.args) == 1:
            node = node.args[0] if isinstance(node.args[0], Block) else node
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
        if isinstance(node, Object) and isinstance(found := self.call(node), Storage):
            return found
        raise TypeError("a storage was expected")

    def call(self, call: Object) -> Any:
        """Resolve a call with its stand-in, as an inert record, or as an unknown value, as the vocabulary decides."""
        name = f"{call.maker.module}.{call.maker.name}"
        self._interpreted.add(id(call))
        stand_in = self.vocabulary.stand_ins.get(name)
        if stand_in is None and name in self.vocabulary.inert:
            return self.inert(call)
        if stand_in is None and (stand_in := self.vocabulary.other(call)):
            self._module_classes.add(call.maker)
        return self.kept_or_unknown(call) if stand_in is None else stand_in(self, call)

    def inert(self, call: Object, args: tuple[Any, ...] | None = None, kind: type[Object] = Object) -> Any:
        """Keep a call as an inert record, with its parts resolved. `args`, already resolved, replaces its arguments."""
        result = kind(call.maker, self.value(call.args) if args is None else args, via_new=call.via_new)
        result.kwargs = {name: self.value(item, name) for name, item in call.kwargs.items()}
        if id(call) in self._open:
            self._open[id(call)] = result
        result.items = [self.value(item, index) for index, item in enumerate(call.items)]
        result.pairs = self.mapping(call.pairs.values())
        result.state = self.value(call.state)
        return result

    def kept_or_unknown(self, call: Object) -> Any:
        if self.unknowns.keep(name_to_keep(call.maker)):
            return self.inert(call, kind=Kept)
        return self.leave_unread(call, str(call.maker))

    def leave_unread(self, call: Object, name: str) -> Dropped:
        """Like `unknown`, but any globals inside the call are later reported at this path too."""
        self._unread.append((call, list(self._path)))
        return self.unknown(name)

    def unknown(self, name: str, key: object = None) -> Dropped:
        """Record a value that cannot be read, at the current path or at `key` below it."""
        return self.unknowns.drop(name, self._place if key is None else path_of(*self._path, key))

    def _account_for_the_rest(self) -> None:
        """Check the globals and calls that the tree never reaches. A real unpickler would import and run those too."""
        known, unknowns, as_code = self.vocabulary, self.unknowns, self._classes_stored_as_code()
        visited: set[int] = set()
        homes = {id(node): path for call, path in self._unread for node in nodes_within([call], visited)}
        # Resolving a call here may parse a nested pickle, which appends its own calls to this list.
        for call in self.mentions.calls:
            if id(call) in self._interpreted or (name := str(call.maker)) in known.plain or id(call) in as_code:
                continue
            self._path = list(homes.get(id(call), ()))
            if name in known.stand_ins:
                self.call(call)
            # A call that is part of no value may have mutated one, and cannot be written back, so it is never kept.
            elif name not in known.inert and not (id(call) in homes and unknowns.keep(name_to_keep(call.maker))):
                self.unknown(name)
        allowed = {*known.stand_ins, *known.inert, *known.plain, *unknowns.places, *map(str, self._module_classes)}
        for named in self.mentions.globals:
            self._path = list(homes.get(id(named), ()))
            if str(named) not in allowed and id(named) not in as_code and not unknowns.keep(str(named)):
                self.unknown(str(named))

    def _classes_stored_as_code(self) -> set[int]:
        """Return the ids of the nodes with which cloudpickle defines a script's Module class.

        They are not reported as unknown, since the warning about the Module covers them.
        """
        if not any(is_stored_as_code(str(maker)) for maker in self._module_classes):
            return set()
        calls = [call for call in self.mentions.calls if call.maker.module.startswith("cloudpickle.")]
        return set(map(id, nodes_within(calls, set())))

    def _resolve(self, node: Any) -> Any:
        if isinstance(node, Object | PersistentId):
            found = self.call(node) if isinstance(node, Object) else self.storage(node)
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
        name = str(node)
        return node if name in self.vocabulary.inert or self.unknowns.keep(name) else self.unknown(name)

    def _check_limits(self, height: int) -> None:
        depth = len(self._open) + height
        self._deepest = max(self._deepest, depth)
        if depth > limits.MAX_DEPTH:
            raise InputError(f"{self.source.name} nests values more than {limits.MAX_DEPTH} deep, which is the limit.")
        if self._nodes > self._max_nodes or self._bytes > self._max_bytes:
            raise InputError(f"the values in {self.source.name} expand past the limit for a file of its size.")
