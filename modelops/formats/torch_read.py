"""torch's two containers: the zip file, and the run of pickles that it wrote before version 1.6."""

import struct
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from modelops.core.checkpoint import Checkpoint
from modelops.core.dtypes import DTYPES, Chunk, DType
from modelops.core.errors import InputError, UnsupportedError
from modelops.core.inert import Global, Object
from modelops.core.streams import ByteSource, MemorySource, read_chunks, require_range
from modelops.core.text import some
from modelops.formats.blocks import Block, damaged
from modelops.formats.pickles.modules import with_modules_as_weights
from modelops.formats.pickles.parse import Mentions, PersistentId, parse
from modelops.formats.pickles.read import Interpreter, Storage, Vocabulary
from modelops.formats.pickles.stand_ins import ORDINARY

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGE_TYPES = {dtype.storage: dtype for dtype in DTYPES.values() if dtype.storage} | {
    "UntypedStorage": DTYPES["uint8"]
}


def is_legacy(head: bytes) -> bool:
    return head.startswith(b"\x80") and _LEGACY_MAGIC.to_bytes(10, "little") in head[:24]


def read_zip(source: ByteSource, entries: Mapping[str, Block], root: str, drop_unknown: bool) -> Checkpoint:
    if f"{root}byteorder" in entries and entries[f"{root}byteorder"].content() != b"little":
        raise _big_endian(source)
    if f"{root}constants.pkl" in entries:
        raise UnsupportedError(
            f"{source.name} is a TorchScript program, not a checkpoint.",
            "save its weights with torch.save(torch.jit.load(path).state_dict(), ...).",
        )
    for name, entry in entries.items():
        if name.startswith(root) and not name.startswith(f"{root}data") and entry.size < 1024:
            entry.verify()

    def load_storage(reference: Any) -> Storage:
        key, dtype, count = _storage_reference(reference)
        block = entries.get(f"{root}data/{key}")
        if block is None or block.size < count * dtype.size:
            raise damaged(source, f"storage {key} is missing or too short")
        return Storage(block, dtype)

    graph, _ = parse(MemorySource(source.name, entries[f"{root}data.pkl"].content()), mentions := Mentions())
    return _checkpoint(Interpreter(source, vocabulary(), mentions, load_storage, drop_unknown), graph)


def read_legacy(source: ByteSource, drop_unknown: bool) -> Checkpoint:
    graph, blocks = _index_legacy(source, 0, mentions := Mentions())

    def load_storage(reference: Any) -> Storage:
        key, dtype, _ = _storage_reference(reference)
        if len(reference) > 5 and reference[5] is not None:
            raise InputError(f"{source.name} has storage views, from before torch 0.4.", "load and save it with torch.")
        return Storage(blocks[key], dtype)

    return _checkpoint(Interpreter(source, vocabulary(), mentions, load_storage, drop_unknown), graph)


def read_pickle(source: ByteSource, drop_unknown: bool) -> Checkpoint:
    """A file written by `pickle.dump`, whose tensors each embed a legacy container."""
    graph, _ = parse(source, mentions := Mentions())
    return _checkpoint(Interpreter(source, vocabulary(), mentions, drop_unknown=drop_unknown), graph)


def vocabulary() -> Vocabulary:
    return ORDINARY.extended({"torch.storage._load_from_bytes": _embedded_storage})


def _checkpoint(reader: Interpreter, graph: Any) -> Checkpoint:
    checkpoint = Checkpoint(reader.tree(graph), findings=tuple(reader.findings), has_unknown=reader.has_unknown)
    if not reader.has_modules:
        return checkpoint
    tree, classes = with_modules_as_weights(checkpoint.tree)
    return replace(checkpoint, tree=tree, is_program=True).with_warning(
        f"The file holds a pickled Module ({some(dict.fromkeys(classes))}). Only its state dict is read."
    )


def _embedded_storage(reader: Interpreter, call: Object) -> Any:
    block = reader.block(call.args[0])
    graph, blocks = _index_legacy(block.source, block.position, reader.mentions)
    if not isinstance(graph, PersistentId):
        return reader.unknown(f"{graph.maker if isinstance(graph, Object) else 'a value'} inside a storage")
    key, dtype, _ = _storage_reference(graph.value)
    if blocks[key].position + blocks[key].size > block.position + block.size:
        raise ValueError("a storage is longer than the bytes that hold it")
    return Storage(blocks[key], dtype)


def _storage_reference(reference: Any) -> tuple[str, DType, int]:
    tag, kind, key, _, count = reference[:5]
    if not (
        tag == "storage" and isinstance(kind, Global) and isinstance(key, str) and type(count) is int and count >= 0
    ):
        raise ValueError("a storage reference is malformed")
    if kind.module not in ("torch", "torch.cuda", "torch.storage") or kind.name not in _STORAGE_TYPES:
        raise ValueError(f"{kind} is not a known storage type")
    return key, _STORAGE_TYPES[kind.name], count


def _index_legacy(source: ByteSource, offset: int, mentions: Mentions) -> tuple[Any, dict[str, Block]]:
    """The main pickle's graph, and the place of each storage after it."""
    earlier, pickles = len(mentions.references), []
    for _ in range(5):
        graph, offset = parse(source, mentions, offset)
        pickles.append(graph)
    magic, protocol, system, graph, keys = pickles
    try:
        if magic != _LEGACY_MAGIC or protocol != 1001:
            raise ValueError("it does not start as torch's files do")
        if system[system.index("little_endian") + 1] is not True:
            raise _big_endian(source)
        described = [_storage_reference(item.value) for item in mentions.references[earlier:]]
        sizes = {key: (dtype, count) for key, dtype, count in described}
        blocks: dict[str, Block] = {}
        for key in keys:
            if not isinstance(key, str):
                raise TypeError("a storage's key is not text")
            dtype, count = sizes[key]
            blocks[key] = _CountedBlock(source, offset + 8, count, dtype)
            offset += 8 + count * dtype.size
    except (ValueError, TypeError, KeyError, IndexError, AttributeError) as error:
        raise damaged(source, f"its list of storages cannot be read ({error})") from None
    require_range(source, 0, offset)
    return graph, blocks


class _CountedBlock(Block):
    """A legacy storage. The element count before it is the only check that the format has."""

    def __init__(self, source: ByteSource, position: int, count: int, dtype: DType) -> None:
        super().__init__(source, position, count * dtype.size)
        self._count = count

    def read(self, start: int, length: int) -> Iterator[Chunk]:
        if start == 0 and struct.unpack("<q", self.source.read(self.position - 8, 8)) != (self._count,):
            raise damaged(self.source, f"the storage at byte {self.position:,} has the wrong length")
        return read_chunks(self.source, self.position + start, length)


def _big_endian(source: ByteSource) -> InputError:
    return InputError(f"{source.name} is not marked as little-endian.", "load and save it with torch first.")
