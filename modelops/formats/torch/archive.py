"""A zip file's entries as blocks."""

import io
import struct
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any

from modelops.base import limits
from modelops.base.errors import InputError, UnsupportedError
from modelops.formats.blocks import Block, damaged, end_to_end, starts_a_checkpoint
from modelops.tensors.dtypes import Chunk
from modelops.tensors.streams import ByteSource, read_chunks, require_range

_LOCAL_HEADER = struct.Struct("<4s22xHH")
_END_RECORD = struct.Struct("<4s16xH")
_END_MAGIC = b"PK\x05\x06"
_MAX_COMMENT_BYTES = 0xFFFF


def read_archive(source: ByteSource) -> dict[str, Block]:
    """Return a block for each file in the archive, by name. Only the zip directory is read."""
    try:
        with zipfile.ZipFile(_SourceFile(source)) as archive:
            infos = [info for info in archive.infolist() if not info.filename.endswith("/")]
            start = min((info.header_offset for info in archive.infolist()), default=0)
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OSError, OverflowError, struct.error) as error:
        raise damaged(source, f"its zip directory cannot be read ({error})") from None
    # zipfile reads only the last complete archive, and silently ignores whatever comes before or after it.
    has_earlier = 0 < start <= source.size and _after_last_archive(source, start) is not None
    if has_earlier or starts_a_checkpoint(_after_last_archive(source, source.size) or b""):
        raise end_to_end(source)
    if sum(info.file_size for info in infos) > limits.expanded_bytes(source.size):
        raise InputError(f"{source.name} unpacks to more than the limit for a file of its size.")
    # torch can be told to skip CRCs, and then writes 0 for all of them.
    has_crcs = any(info.CRC for info in infos)
    entries: dict[str, Block] = {}
    for info in infos:
        if info.filename in entries:
            raise damaged(source, f"it has two entries named {info.filename}")
        if info.flag_bits & 1 or info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise UnsupportedError(
                f"{info.filename} in {source.name} is encrypted, or compressed in a way that torch does not read.",
                "if the checkpoint is inside it, unpack it first.",
            )
        if info.compress_type == zipfile.ZIP_STORED and info.compress_size != info.file_size:
            raise damaged(source, f"the two sizes of {info.filename} disagree")
        require_range(source, info.header_offset, info.compress_size)
        entries[info.filename] = _Entry(source, info, info.CRC if has_crcs else None)
    return entries


def _after_last_archive(source: ByteSource, stop: int) -> bytes | None:
    """The bytes between the end of an archive and `stop`, or None if no archive ends shortly before `stop`."""
    for reach in (_END_RECORD.size, _END_RECORD.size + _MAX_COMMENT_BYTES):
        tail = bytes(source.read(max(stop - reach, 0), min(reach, stop)))
        if 0 <= (at := tail.rfind(_END_MAGIC)) <= len(tail) - _END_RECORD.size:
            _, comment_size = _END_RECORD.unpack_from(tail, at)
            return tail[at + _END_RECORD.size + comment_size :]
    return None


class _Entry(Block):
    def __init__(self, source: ByteSource, info: zipfile.ZipInfo, crc: int | None) -> None:
        super().__init__(source, info.header_offset, info.file_size, f"entry {info.filename}", crc)
        self._deflated_size = info.compress_size if info.compress_type == zipfile.ZIP_DEFLATED else None

    def read(self, start: int, length: int) -> Iterator[Chunk]:
        # The header is read only now, so that indexing a remote file costs no request per entry.
        magic, name_size, extra_size = _LOCAL_HEADER.unpack(self.source.read(self.position, _LOCAL_HEADER.size))
        if magic != b"PK\x03\x04":
            raise damaged(self.source, f"{self.label} is not where the directory says")
        first = self.position + _LOCAL_HEADER.size + name_size + extra_size
        if self._deflated_size is None:
            return read_chunks(self.source, first + start, length)
        return self._inflated(read_chunks(self.source, first, self._deflated_size), start, start + length)

    def _inflated(self, packed: Iterator[Chunk], start: int, stop: int) -> Iterator[Chunk]:
        inflater = zlib.decompressobj(-zlib.MAX_WBITS)

        def take(count: int) -> bytes:
            found = b""
            while len(found) < count:
                try:
                    feed = inflater.unconsumed_tail or next(packed, b"")
                    more = inflater.decompress(feed, count - len(found))
                except zlib.error as error:
                    raise damaged(self.source, f"{self.label} cannot be unpacked ({error})") from None
                if not more and (inflater.eof or not feed):
                    raise damaged(self.source, f"{self.label} is shorter than the directory says")
                found += more
            return found

        for skipped in range(0, start, limits.CHUNK_BYTES):
            take(min(limits.CHUNK_BYTES, start - skipped))
        for position in range(start, stop, limits.CHUNK_BYTES):
            yield take(min(limits.CHUNK_BYTES, stop - position))


class _SourceFile(io.RawIOBase):
    def __init__(self, source: ByteSource) -> None:
        self._source, self._at = source, 0

    def seek(self, offset: int, whence: int = 0) -> int:
        target = offset + (0, self._at, self._source.size)[whence]
        if target < 0:
            raise OSError("a position lies before the start of the file")
        self._at = target
        return target

    def tell(self) -> int:
        return self._at

    def read(self, size: Any = -1) -> bytes:
        left = max(self._source.size - self._at, 0)
        count = left if size is None or size < 0 else min(size, left)
        if count > limits.MAX_STRUCTURE_BYTES:
            raise OSError("it is over the limit of 1 GiB")
        content = bytes(self._source.read(self._at, count)) if count else b""
        self._at += count
        return content
