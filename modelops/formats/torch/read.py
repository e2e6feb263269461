"""torch's two containers: the zip file, and the run of pickles that it wrote before version 1.6."""

import struct
from collections.abc import Iterator, Mapping
from typing import Any

from modelops.base.errors import UnsupportedError
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.inert import Global, Object
from modelops.checkpoint.reading import ClassPolicy
from modelops.formats.blocks import Block, damaged, end_to_end, starts_a_checkpoint
from modelops.formats.pickles.checkpoints import ParsedFile
from modelops.formats.pickles.parse import Mentions, PersistentId, parse
from modelops.formats.pickles.read import Interpreter, Storage, Vocabulary
from modelops.formats.pickles.signatures import arguments
from modelops.formats.pickles.stand_ins import ORDINARY
from modelops.tensors.dtypes import DTYPES, Chunk, DType
from modelops.tensors.streams import ByteSource, MemorySource, read_chunks, require_range

_LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
_STORAGE_TYPES = {dtype.storage: dtype for dtype in DTYPES.values() if dtype.storage} | {
    "UntypedStorage": DTYPES["uint8"]
}


def is_legacy(head: bytes) -> bool:
    if head.startswith(b"L%dL" % _LEGACY_MAGIC):  # protocols 0 and 1
        return True
    return head.startswith(b"\x80") and _LEGACY_MAGIC.to_bytes(10, "little") in head[:24]


def zip_root(entries: Mapping[str, Block]) -> str | None:
    """Return the top-level folder that holds `data.pkl`, with its slash, or None unless there is exactly one."""
    roots = [name.removesuffix("data.pkl") for name in entries if name.endswith("/data.pkl") and name.count("/") == 1]
    return roots[0] if len(roots) == 1 else None


def read_zip(source: ByteSource, entries: Mapping[str, Block], root: str, policy: ClassPolicy) -> Checkpoint:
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
    return ParsedFile(source, graph, mentions, vocabulary(), load_storage).checkpoint(policy)


def read_legacy(source: ByteSource, policy: ClassPolicy) -> Checkpoint:
    graph, blocks, end = _index_legacy(source, 0, mentions := Mentions())
    _require_last(source, end)

    def load_storage(reference: Any) -> Storage:
        key, dtype, _ = _storage_reference(reference)
        if len(reference) > 5 and reference[5] is not None:
            raise UnsupportedError(
                f"{source.name} has storage views, from before torch 0.4.", "load and save it with torch."
            )
        return Storage(blocks[key], dtype)

    return ParsedFile(source, graph, mentions, vocabulary(), load_storage).checkpoint(policy)


def read_pickle(source: ByteSource, policy: ClassPolicy) -> Checkpoint:
    """Read a file written by `pickle.dump`, in which each tensor's storage is embedded in the legacy format."""
    graph, end = parse(source, mentions := Mentions())
    _require_last(source, end)
    return ParsedFile(source, graph, mentions, vocabulary()).checkpoint(policy)


def vocabulary() -> Vocabulary:
    return ORDINARY.extended({"torch.storage._load_from_bytes": _embedded_storage})


def _require_last(source: ByteSource, end: int) -> None:
    if starts_a_checkpoint(bytes(source.read(end, min(source.size - end, 4)))):
        raise end_to_end(source)


def _embedded_storage(reader: Interpreter, call: Object) -> Any:
    block = reader.block(*arguments(call, 1))
    graph, blocks, _ = _index_legacy(block.source, block.position, reader.mentions)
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
        raise UnsupportedError(f"the file has a storage of the type {kind}, which modelops does not support.")
    return key, _STORAGE_TYPES[kind.name], count


def _index_legacy(source: ByteSource, offset: int, mentions: Mentions) -> tuple[Any, dict[str, Block], int]:
    """Index a legacy file: return the main pickle's graph, a block for each storage, and the offset of the end."""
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
    return graph, blocks, offset


class _CountedBlock(Block):
    """A legacy storage. The element count before it is the only check that the format has."""

    def __init__(self, source: ByteSource, position: int, count: int, dtype: DType) -> None:
        super().__init__(source, position, count * dtype.size)
        self._count = count

    def read(self, start: int, length: int) -> Iterator[Chunk]:
        if start == 0 and struct.unpack("<q", self.source.read(self.position - 8, 8)) != (self._count,):
            raise damaged(self.source, f"the storage at byte {self.position:,} has the wrong length")
        return read_chunks(self.source, self.position + start, length)


def _big_endian(source: ByteSource) -> UnsupportedError:
    return UnsupportedError(f"{source.name} is not marked as little-endian.", "load and save it with torch first.")
