"""Zip files with aligned, uncompressed entries, written in one pass and without seeking."""

import struct
import zipfile
from collections.abc import Iterable
from contextlib import nullcontext
from typing import IO, cast

from zlib_ng import zlib_ng

from modelops.records.file_table import StoredFile, TallyingSink
from modelops.tensors.dtypes import Chunk
from modelops.tensors.streams import Sink

ALIGNMENT = 64
"""The boundary on which each entry's data starts, since `torch.load(mmap=True)` uses the data in place."""
MAX_ALIGNMENT = 1 << 15
"""The padding for a larger power of two does not fit in an entry's header."""
_LOCAL_HEADER = struct.Struct("<4s5H3I2H")
_ZIP64_FIELD_BYTES = 20
_UINT32_MAX = 0xFFFFFFFF
_HAS_DESCRIPTOR, _UTF8_NAME = 0x8, 0x800
_FIRST_DATE = 0x21  # 1 January 1980, which zipfile puts in the directory


class AlignedZip:
    """A zip writer to use in a `with` block. The zip directory is written when the block ends, unless it fails."""

    def __init__(self, sink: Sink, alignment: int = ALIGNMENT) -> None:
        self._output, self._alignment = _Unseekable(sink), alignment
        self._archive = zipfile.ZipFile(cast(IO[bytes], self._output), "w")

    def __enter__(self) -> "AlignedZip":
        return self

    def __exit__(self, failure: object, *details: object) -> None:
        try:
            if failure is None:
                self._archive.close()
        finally:
            # Otherwise ZipFile would finish a failed file when it is garbage-collected.
            self._archive.fp = None

    def entry(self) -> StoredFile:
        """The finished file's entry in a file table, if all of it was written with `add`."""
        return self._output.entry()

    def add(self, name: str, size: int, chunks: Iterable[Chunk], is_tensor: bool = False) -> None:
        """Write an entry. With `is_tensor`, the file table records its bytes as a tensor's span."""
        info = zipfile.ZipInfo(name)
        zip64 = size > zipfile.ZIP64_LIMIT // 2
        info.extra = self._padding(name, _ZIP64_FIELD_BYTES * zip64)
        info.header_offset, info.flag_bits, info.external_attr = self._output.size, _HAS_DESCRIPTOR, 0o600 << 16
        self._output.write(info.FileHeader(zip64))
        info.extra = b""  # the directory needs no padding
        self._write_data(info, size, chunks, is_tensor, zip64)

    def add_as_torch(self, name: str, size: int, chunks: Iterable[Chunk]) -> None:
        """Write an entry whose header and trailer are exactly as long as torch's would be.

        In a file with a `.format_version` entry, torch may calculate where each storage lies instead of looking it
        up. zipfile frames empty and large entries differently, so torch would then load the wrong bytes, silently.
        """
        info = zipfile.ZipInfo(name)
        info.header_offset, info.flag_bits = self._output.size, _UTF8_NAME | (_HAS_DESCRIPTOR if size else 0)
        large = [number for number in (size, size, info.header_offset) if number >= _UINT32_MAX]
        extra = struct.pack(f"<2H{len(large)}Q", 1, 8 * len(large), *large) if large else b""
        extra += self._padding(name, len(extra))
        version, encoded = zipfile.ZIP64_VERSION if large else zipfile.DEFAULT_VERSION, name.encode()
        fields = (version, info.flag_bits, zipfile.ZIP_STORED, 0, _FIRST_DATE, 0, 0, 0, len(encoded), len(extra))
        self._output.write(_LOCAL_HEADER.pack(b"PK\x03\x04", *fields) + encoded + extra)
        # The file-table entry of a copied file is not used, so mark these bytes as tensor data to skip hashing them.
        self._write_data(info, size, chunks, is_tensor=True, zip64=bool(large))

    def _write_data(
        self, info: zipfile.ZipInfo, size: int, chunks: Iterable[Chunk], is_tensor: bool, zip64: bool
    ) -> None:
        """Write what follows an entry's header. zipfile's own entry writer is not used, as its CRC is much slower."""
        info.file_size, info.compress_size, info.CRC = size, size, 0
        with self._output.tensor_data() if is_tensor else nullcontext():
            for chunk in chunks:
                info.CRC = zlib_ng.crc32(chunk, info.CRC)
                self._output.write(chunk)
        if info.flag_bits & _HAS_DESCRIPTOR:
            self._output.write(struct.pack("<4sI2Q" if zip64 else "<4s3I", b"PK\x07\x08", info.CRC, size, size))
        self._archive.filelist.append(info)
        self._archive.start_dir = self._output.size

    def _padding(self, name: str, other_fields: int) -> bytes:
        """The header field that aligns the next entry's data, given the length of the header's other fields."""
        start = self._output.size + _LOCAL_HEADER.size + len(name.encode()) + 4 + other_fields
        return struct.pack("<2sH", b"FB", -start % self._alignment) + bytes(-start % self._alignment)


class _Unseekable(TallyingSink):
    """A sink with the file methods that `zipfile` needs.

    It has no `seek`, so zipfile writes the same bytes to every kind of storage.
    """

    def write(self, chunk: Chunk) -> int:
        super().write(chunk)
        return len(chunk)

    def tell(self) -> int:
        return self.size

    def flush(self) -> None:
        pass
