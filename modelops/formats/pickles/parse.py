"""The first half of reading a pickle: opcodes to an inert graph.

The standard unpickler is not used, even with `find_class` overridden, because it allocates whatever
sizes a file claims and lets BUILD set attributes on the stand-ins. Here a name stays a name, a call
stays a description of one, and large byte strings stay in the file.
"""

import codecs
import struct
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from modelops.base import limits
from modelops.base.errors import InputError, UnsupportedError
from modelops.checkpoint.inert import Global, Object
from modelops.formats.blocks import damaged
from modelops.formats.pickles.cursor import Cursor
from modelops.formats.pickles.names import RESULT_OF, as_imported
from modelops.tensors.streams import ByteSource

_MAX_NAME = 1000
_MAX_INTEGER_BYTES = 1024
_MAX_DIGITS = 2400


@dataclass(frozen=True, eq=False, slots=True)
class PersistentId:
    """A reference to something outside the pickle: in torch's files, a storage."""

    value: Any


class Pairs(list[Any]):
    """A dict's keys and values, alternating. Keys are hashed only later, once they are known to be small."""


class Members(list[Any]):
    """A set's members, as a list. They are hashed only later, once they are known to be small."""

    frozen = False


@dataclass
class Mentions:
    """Every global, call and persistent id in a file's pickles, whether or not it ends up in the unpickled value."""

    globals: dict[Global, None] = field(default_factory=dict)
    calls: list[Object] = field(default_factory=list)
    references: list[PersistentId] = field(default_factory=list)

    def names(self) -> set[str]:
        return {str(named) for named in {*self.globals, *(call.maker for call in self.calls)}}


def parse(source: ByteSource, mentions: Mentions, offset: int = 0) -> tuple[Any, int]:
    """Parse the pickle that starts at `offset`, and return its graph and the offset after it.

    Everything that the pickle names is added to `mentions`. The graph's nodes are scalars, lists, tuples, `Pairs`,
    `Members`, `Global`, `Object`, `PersistentId` and, for long byte strings, `Block`.
    """
    machine = _Machine(source, offset, mentions)
    try:
        return machine.run(), machine.offset
    except (IndexError, KeyError, ValueError, TypeError) as error:
        raise damaged(source, f"its pickle makes no sense near byte {machine.offset:,} ({error})") from None


class _Machine(Cursor):
    def __init__(self, source: ByteSource, offset: int, mentions: Mentions) -> None:
        super().__init__(source, offset)
        self.mentions = mentions
        self.protocol = 0
        self.stack: list[Any] = []
        self.marked: list[list[Any]] = []
        self.memo: dict[int, Any] = {}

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
                raise ValueError(f"{code:#04x} is not an opcode")
            handler(self)
        raise InputError(f"{self.source.name} has more than {limits.MAX_NODES:,} values, which is the limit.")

    def refuse(self, what: str) -> None:
        raise UnsupportedError(f"the pickle in {self.source.name} uses {what}, which modelops does not support.")

    def set_protocol(self) -> None:
        self.protocol = self.number(1)
        if self.protocol > 5:
            self.refuse(f"protocol {self.protocol}")

    def name(self) -> str:
        return self.line(_MAX_NAME).decode()

    def push_bytes(self, width: int) -> None:
        self.stack.append(self.bytes_or_block(self.number(width)))

    def push_text(self, width: int) -> None:
        self.stack.append(self.take(self.number(width)).decode("utf-8", "surrogatepass"))

    def push_python2_text(self, raw: bytes) -> None:
        try:
            self.stack.append(raw.decode())
        except UnicodeDecodeError:
            self.stack.append(raw)

    def push_long(self, width: int) -> None:
        raw = self.take(self.number(width))
        if len(raw) > _MAX_INTEGER_BYTES:
            self.refuse(f"an integer of over {_MAX_INTEGER_BYTES:,} bytes")
        self.stack.append(int.from_bytes(raw, "little", signed=True))

    def push_decimal(self) -> None:
        digits = self.line(_MAX_DIGITS)
        self.stack.append(digits == b"01" if digits in (b"00", b"01") else int(digits.removesuffix(b"L")))

    def push_global(self, module: object, name: object) -> None:
        if not (isinstance(module, str) and isinstance(name, str)) or RESULT_OF in module + name:
            raise TypeError("a global has no proper name")
        if name == "NumpyArrayWrapper" and "joblib" in module:
            self.refuse("joblib's way of storing arrays")
        self.push(named := as_imported(module, name, self.protocol))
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

    def call(self, maker: Any, args: Any, kwargs: Any = None, *, via_new: bool = False) -> None:
        if not isinstance(args, tuple) or not isinstance(kwargs, Pairs | None):
            raise TypeError("a call's arguments are not a tuple and a dict")
        if isinstance(maker, Object):
            maker, args = Global(maker.maker.module, maker.maker.name + RESULT_OF), (maker, *args)
        if not isinstance(maker, Global):
            raise TypeError("a value that is not a class or function is called")
        call = Object(maker, args, via_new=via_new)
        if kwargs:
            if not all(isinstance(name, str) for name in kwargs[::2]):
                raise TypeError("a keyword is not text")
            call.kwargs = dict(zip(kwargs[::2], kwargs[1::2], strict=True))
        self.stack.append(call)
        self.mentions.calls.append(call)

    def instantiate(self, maker: Any, *args: Any) -> None:
        self.call(maker, args)

    def instantiate_by_name(self) -> None:
        self.push_global(self.name(), self.name())
        self.instantiate(self.stack.pop(), *self.since_mark())

    def build(self) -> None:
        state = self.stack.pop()
        if not isinstance(self.stack[-1], Object) or self.stack[-1].state is not None:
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
    b"\x80": _Machine.set_protocol,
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
    b"U": lambda m: m.push_python2_text(m.take(m.number(1))),
    b"T": lambda m: m.push_python2_text(m.take(m.number(4))),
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
    b"c": lambda m: m.push_global(m.name(), m.name()),
    b"\x93": lambda m: m.push_global(*m.pop(2)),  # STACK_GLOBAL
    b"R": lambda m: m.call(*m.pop(2)),  # REDUCE
    b"\x81": lambda m: m.call(*m.pop(2), via_new=True),  # NEWOBJ
    b"\x92": lambda m: m.call(*m.pop(3), via_new=True),  # NEWOBJ_EX
    b"i": _Machine.instantiate_by_name,
    b"o": lambda m: m.instantiate(*m.since_mark()),  # OBJ
    b"b": _Machine.build,
    b"Q": _Machine.push_reference,  # BINPERSID
    b"q": lambda m: m.remember(m.take(1)[0]),  # BINPUT
    b"r": lambda m: m.remember(m.number(4)),  # LONG_BINPUT
    b"\x94": lambda m: m.remember(len(m.memo)),  # MEMOIZE
    b"h": lambda m: m.push(m.memo[m.take(1)[0]]),  # BINGET
    b"j": lambda m: m.push(m.memo[m.number(4)]),  # LONG_BINGET
    # Protocols 0 and 1 write these as lines of text.
    b"I": _Machine.push_decimal,
    b"L": _Machine.push_decimal,
    b"F": lambda m: m.push(float(m.name())),
    b"V": lambda m: m.push(m.line().decode("raw-unicode-escape")),
    b"S": lambda m: m.push_python2_text(codecs.escape_decode(m.line()[1:-1])[0]),
    b"l": lambda m: m.push(m.since_mark()),  # LIST
    b"d": lambda m: m.push(Pairs(m.since_mark())),  # DICT
    b"p": lambda m: m.remember(int(m.name())),  # PUT
    b"g": lambda m: m.push(m.memo[int(m.name())]),  # GET
    # These refer to something that is not in the file.
    b"P": lambda m: m.refuse("the persistent ids of protocol 0"),
    **dict.fromkeys((b"\x82", b"\x83", b"\x84"), lambda m: m.refuse("copyreg's extension codes")),
    **dict.fromkeys((b"\x97", b"\x98"), lambda m: m.refuse("out-of-band buffers")),
}
_OPCODES = {code[0]: handler for code, handler in _HANDLERS.items()}


def nodes_within(graphs: Iterable[Any], visited: set[int]) -> Iterator[Global | Object]:
    """Every name and call that can be reached from these nodes, and whose id is not yet in `visited`."""
    pending = list(graphs)
    while pending:
        node = pending.pop()
        if isinstance(node, Global | Object | list | tuple) and id(node) not in visited:
            visited.add(id(node))
            if isinstance(node, list | tuple):
                pending += node
                continue
            yield node
            if isinstance(node, Object):
                pending += [node.maker, node.args, node.state, *node.items, *node.pairs.values(), *node.kwargs.values()]
