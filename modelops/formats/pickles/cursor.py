"""Reading a pickle's bytes in order, through a small buffer."""

from modelops.base import limits
from modelops.base.errors import InputError, UnsupportedError
from modelops.formats.blocks import Block, block_at
from modelops.tensors.streams import ByteSource, require_range

_LAZY_BYTES = 16 * limits.KIB
_BUFFER_BYTES = 16 * limits.KIB


class Cursor:
    def __init__(self, source: ByteSource, offset: int) -> None:
        self.source = source
        self._buffer, self._start, self._at = b"", offset, 0
        self._allowance = limits.MAX_STRUCTURE_BYTES

    @property
    def offset(self) -> int:
        return self._start + self._at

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

    def line(self, limit: int = limits.MAX_STRUCTURE_BYTES) -> bytes:
        """Read the bytes before the next newline, and consume the newline too."""
        text = bytearray()
        while not text.endswith(b"\n"):
            end = self._buffer.find(b"\n", self._at) + 1 or len(self._buffer)
            text += self.take(max(end - self._at, 1))
            if len(text) > limit:
                raise UnsupportedError(f"{self.source.name} has a name or a number of over {limit:,} characters.")
        return bytes(text[:-1])

    def bytes_or_block(self, count: int) -> bytes | Block:
        """Read `count` bytes or, if they are many, return a `Block` that refers to them in the file."""
        if count < _LAZY_BYTES:
            return self.take(count)
        block = block_at(self.source, self.offset, count)
        self._buffer, self._start, self._at = b"", self.offset + count, 0
        return block
