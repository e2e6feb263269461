"""The first half of reading a pickle: opcodes to an inert graph.

The standard unpickler is not used, even with `find_class` overridden, because it allocates whatever
sizes a file claims and lets BUILD set attributes on the stand-ins. Here a name stays a name, a call
stays a description of one, and large byte strings stay in the file.
"""

import struct
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from modelops.core import limits
from modelops.core.errors import InputError
from modelops.core.inert import Global, Object
from modelops.core.streams import ByteSource, require_range
from modelops.formats.blocks import block_at, damaged

_LAZY_BYTES = 16 * limits.KIB
_BUFFER_BYTES = 16 * limits.KIB
_PYTHON2_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}


@dataclass(frozen=True, eq=False, slots=True)
class PersistentId:
    """A reference to something outside the pickle: in torch's files, a storage."""

    value: Any


class Pairs(list[Any]):
    """A dict's keys and values, alternating. Keys are hashed only later, once they are known to be small."""


class Members(list[Any]):
    """A set's members, unhashed for the same reason."""

    frozen = False


@dataclass
class Mentions:
    """All that a file's pickles name, whether or not it ends up in the value that they give."""

    globals: dict[Global, None] = field(default_factory=dict)
    calls: list[Object] = field(default_factory=list)
    references: list[PersistentId] = field(default_factory=list)

    def names(self) -> set[str]:
        return {str(named) for named in {*self.globals, *(call.maker for call in self.calls)}}


def parse(source: ByteSource, mentions: Mentions, offset: int = 0) -> tuple[Any, int]:
    """The graph of the pickle that starts at `offset`, and the offset after it. What it names is added to `mentions`.

    Its nodes are scalars, lists, tuples, `Pairs`, `Members`, `Global`, `Object`, `PersistentId` and,
    for long byte strings, `Block`.
    """
    machine = _Machine(source, offset, mentions)
    try:
        return machine.run(), machine.offset
    except (IndexError, KeyError, ValueError, TypeError) as error:
        raise damaged(source, f"its pickle makes no sense near byte {machine.offset:,} ({error})") from None


class _Machine:
    def __init__(self, source: ByteSource, offset: int, mentions: Mentions) -> None:
        self.source = source
        self.mentions = mentions
        self.stack: list[Any] = []
        self.marked: list[list[Any]] = []
        self.memo: dict[int, Any] = {}
        self._buffer, self._start, self._at = b"", offset, 0
        self._allowance = limits.MAX_STRUCTURE_BYTES

    @property
    def offset(self) -> int:
        return self._start + self._at

    def run(self) -> Any:
        for _ in range(4 * limits.MAX_NODES):
            if self._at < len(self._buffer):
                code = self._buffer[self._at]
                self._at += 1
            else:
                code = self.take(1)[0]
            if code == _STOP:
                return self.stack.pop()
            handler = _OPCODES.get(code)
            if handler is None:
                raise ValueError(f"opcode {code:#04x} is not supported")
            handler(self)
        raise InputError(f"{self.source.name} has more than {limits.MAX_NODES:,} values, which is the limit.")

    def take(self, count: int) -> bytes:
        if self._at + count > len(self._buffer):
            start = self.offset
            require_range(self.source, start, count)
            self._allowance -= self._at + count
            if self._allowance < 0:
                raise InputError(f"the pickle in {self.source.name} is over the limit of 1 GiB.")
            length = min(max(count, _BUFFER_BYTES), self.source.size - start)
            self._buffer, self._start, self._at = bytes(self.source.read(start, length)), start, 0
        self._at += count
        return self._buffer[self._at - count : self._at]

    def number(self, width: int) -> int:
        return int.from_bytes(self.take(width), "little")

    def line(self) -> str:
        text = bytearray()
        while (char := self.take(1)) != b"\n":
            text += char
            if len(text) > 1000:
                raise ValueError("a name is too long")
        return text.decode()

    def push_bytes(self, width: int) -> None:
        count = self.number(width)
        if count < _LAZY_BYTES:
            self.stack.append(self.take(count))
            return
        self.stack.append(block_at(self.source, self.offset, count))
        self._buffer, self._start, self._at = b"", self.offset + count, 0

    def push_text(self, width: int) -> None:
        self.stack.append(self.take(self.number(width)).decode("utf-8", "surrogatepass"))

    def push_python2_text(self, width: int) -> None:
        raw = self.take(self.number(width))
        try:
            self.stack.append(raw.decode())
        except UnicodeDecodeError:
            self.stack.append(raw)

    def push_long(self, width: int) -> None:
        count = self.number(width)
        if count > 1024:
            raise ValueError("an integer is too long")
        self.stack.append(int.from_bytes(self.take(count), "little", signed=True))

    def push_global(self, module: object, name: object) -> None:
        if not (isinstance(module, str) and isinstance(name, str)):
            raise TypeError("a global's name is not text")
        self.push(named := Global(_PYTHON2_MODULES.get(module, module), name))
        self.mentions.globals[named] = None

    def mark(self) -> None:
        self.marked.append(self.stack)
        self.stack = []

    def since_mark(self) -> list[Any]:
        items, self.stack = self.stack, self.marked.pop()
        return items

    def pop(self, count: int) -> list[Any]:
        if len(self.stack) < count:
            raise IndexError("the stack is empty")
        items = self.stack[-count:]
        del self.stack[-count:]
        return items

    def push(self, value: Any) -> None:
        self.stack.append(value)

    def call(self, via_new: bool = False) -> None:
        maker, args = self.pop(2)
        if not isinstance(args, tuple):
            raise TypeError("a call's arguments are not a tuple")
        if isinstance(maker, Object):
            # The result of a call is being called. No ordinary file does that; keep the inner name for the refusal.
            maker, args = Global(maker.maker.module, f"{maker.maker.name}(...)"), (maker, *args)
        if not isinstance(maker, Global):
            raise TypeError("a value that is not a class or function is called")
        self.push_call(Object(maker, args, via_new=via_new))

    def push_call(self, call: Object) -> None:
        self.stack.append(call)
        self.mentions.calls.append(call)

    def instantiate(self) -> None:
        self.push_global(self.line(), self.line())
        maker = self.stack.pop()
        self.push_call(Object(maker, tuple(self.since_mark())))

    def build(self) -> None:
        state = self.stack.pop()
        if not isinstance(self.stack[-1], Object):
            raise TypeError("state is given to a value that takes none")
        self.stack[-1].state = state

    def extend(self, items: list[Any], kind: type[list[Any]]) -> None:
        target = self.stack[-1]
        if kind is Pairs and len(items) % 2:
            raise ValueError("a key has no value")
        if type(target) is kind:
            target.extend(items)
        elif isinstance(target, Object) and kind is list:
            target.items.extend(items)
        elif isinstance(target, Object) and kind is Pairs:
            # Keyed by position for now, as the real keys cannot be hashed yet.
            target.pairs.update(enumerate(items, len(target.pairs)))
        else:
            raise TypeError("items are added to a value that takes none")

    def push_frozen_set(self) -> None:
        members = Members(self.since_mark())
        members.frozen = True
        self.push(members)

    def push_bytearray(self) -> None:
        self.push_bytes(8)
        self.push(Object(Global("builtins", "bytearray"), (self.stack.pop(),)))

    def push_reference(self) -> None:
        value = self.stack.pop()
        if isinstance(value, tuple) and value[:1] == ("module",):
            # The legacy container stores a Module's class as ("module", class, file name, source code).
            self.push(value[1])
        else:
            self.push(reference := PersistentId(value))
            self.mentions.references.append(reference)

    def remember(self, index: int) -> None:
        self.memo[index] = self.stack[-1]


_STOP = ord(".")
_HANDLERS: dict[bytes, Callable[[_Machine], object]] = {
    b"\x80": lambda m: m.take(1),  # PROTO
    b"\x95": lambda m: m.take(8),  # FRAME
    b"(": _Machine.mark,
    b"0": lambda m: m.stack.pop() if m.stack else m.since_mark(),  # POP
    b"1": _Machine.since_mark,  # POP_MARK
    b"2": lambda m: m.push(m.stack[-1]),  # DUP
    b"N": lambda m: m.push(None),
    b"\x88": lambda m: m.push(True),
    b"\x89": lambda m: m.push(False),
    b"K": lambda m: m.push(m.take(1)[0]),  # BININT1
    b"M": lambda m: m.push(m.number(2)),  # BININT2
    b"J": lambda m: m.push(int.from_bytes(m.take(4), "little", signed=True)),  # BININT
    b"\x8a": lambda m: m.push_long(1),
    b"\x8b": lambda m: m.push_long(4),
    b"G": lambda m: m.push(struct.unpack(">d", m.take(8))[0]),  # BINFLOAT
    b"\x8c": lambda m: m.push_text(1),
    b"X": lambda m: m.push_text(4),
    b"\x8d": lambda m: m.push_text(8),
    b"U": lambda m: m.push_python2_text(1),
    b"T": lambda m: m.push_python2_text(4),
    b"C": lambda m: m.push_bytes(1),
    b"B": lambda m: m.push_bytes(4),
    b"\x8e": lambda m: m.push_bytes(8),
    b"\x96": _Machine.push_bytearray,
    b")": lambda m: m.push(()),
    b"\x85": lambda m: m.push(tuple(m.pop(1))),
    b"\x86": lambda m: m.push(tuple(m.pop(2))),
    b"\x87": lambda m: m.push(tuple(m.pop(3))),
    b"t": lambda m: m.push(tuple(m.since_mark())),
    b"]": lambda m: m.push([]),
    b"a": lambda m: m.extend(m.pop(1), list),  # APPEND
    b"e": lambda m: m.extend(m.since_mark(), list),  # APPENDS
    b"}": lambda m: m.push(Pairs()),
    b"s": lambda m: m.extend(m.pop(2), Pairs),  # SETITEM
    b"u": lambda m: m.extend(m.since_mark(), Pairs),  # SETITEMS
    b"\x8f": lambda m: m.push(Members()),
    b"\x90": lambda m: m.extend(m.since_mark(), Members),  # ADDITEMS
    b"\x91": _Machine.push_frozen_set,
    b"c": lambda m: m.push_global(m.line(), m.line()),
    b"\x93": lambda m: m.push_global(*m.pop(2)),  # STACK_GLOBAL
    b"R": _Machine.call,  # REDUCE
    b"\x81": lambda m: m.call(via_new=True),  # NEWOBJ
    b"i": _Machine.instantiate,
    b"b": _Machine.build,
    b"Q": _Machine.push_reference,  # BINPERSID
    b"q": lambda m: m.remember(m.take(1)[0]),  # BINPUT
    b"r": lambda m: m.remember(m.number(4)),  # LONG_BINPUT
    b"\x94": lambda m: m.remember(len(m.memo)),  # MEMOIZE
    b"h": lambda m: m.push(m.memo[m.take(1)[0]]),  # BINGET
    b"j": lambda m: m.push(m.memo[m.number(4)]),  # LONG_BINGET
}
_OPCODES = {code[0]: handler for code, handler in _HANDLERS.items()}


def nodes_within(graphs: Iterable[Any]) -> Iterator[Global | Object]:
    """Every name and call that can be reached from these nodes."""
    pending, visited = list(graphs), set()
    while pending:
        node = pending.pop()
        if isinstance(node, Global | Object | list | tuple) and id(node) not in visited:
            visited.add(id(node))
            if isinstance(node, list | tuple):
                pending += node
                continue
            yield node
            if isinstance(node, Object):
                pending += [node.maker, node.args, node.state, *node.items, *node.pairs.values()]
