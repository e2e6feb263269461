"""Kaldi's matrix encodings: FM, DM, CM, CM2, CM3 and text.

kaldi-native-io reads them too, but only from local paths, and it allocates whatever a header claims.
"""

import codecs
import struct
from dataclasses import dataclass

import numpy as np

from modelops.base.limits import KIB, MIB
from modelops.tensors.dtypes import Array
from modelops.tensors.streams import ByteSource

MAX_VALUES = 1 << 27
MAX_COLUMNS = 1 << 16
MAX_TEXT_BYTES = 256 * MIB

_ELEMENTS = {b"FM": "<f4", b"DM": "<f8", b"CM": "u1", b"CM2": "<u2", b"CM3": "u1"}
_PLAIN_HEADER, _COMPRESSED_HEADER = struct.Struct("<bibi"), struct.Struct("<ffii")
_ROW_SLACK = 2
"""How many rows past its matrix a range may end. Ranges made from segment times can do that, and Kaldi allows it."""


class MatrixError(Exception):
    """One matrix cannot be read. The caller adds which utterance it belongs to."""


@dataclass(frozen=True)
class Span:
    """Part of one axis, with both ends included."""

    first: int
    last: int

    def __str__(self) -> str:
        return f"{self.first}:{self.last}"


def read_matrix(file: ByteSource, offset: int, rows: Span | None = None, columns: Span | None = None) -> Array:
    """The chosen part of the matrix at `offset`, as float32."""
    if offset >= file.size:
        raise MatrixError(f"the data is cut short: the file has only {file.size:,} bytes")
    head = bytes(file.read(offset, min(32, file.size - offset)))
    with np.errstate(over="ignore", invalid="ignore"):
        if head.startswith(b"\0B"):
            matrix = _binary(file, offset, head, rows)
        else:
            matrix = _text(file, offset)
            matrix = matrix[_chosen(rows, len(matrix), "row")]
        return np.ascontiguousarray(matrix[:, _chosen(columns, matrix.shape[1], "column")], "<f4")


def _chosen(span: Span | None, length: int, noun: str) -> slice:
    if span is None:
        return slice(0, length)
    if span.first >= length or span.last >= length + (_ROW_SLACK if noun == "row" else 0):
        raise MatrixError(f"the {noun} range {span} lies outside the matrix, whose {noun}s are 0:{length - 1}")
    return slice(span.first, min(span.last + 1, length))


def _binary(file: ByteSource, offset: int, head: bytes, rows: Span | None) -> Array:
    word, space, _ = head[2:].partition(b" ")
    if word in (b"FV", b"DV"):
        raise MatrixError(f"it is a vector ({word.decode()}), where a matrix is needed")
    if word not in _ELEMENTS and (space or len(head) > 5):
        raise MatrixError(f"{head[2:6]!r} is not a type of matrix; the types are FM, DM, CM, CM2 and CM3")
    header = _COMPRESSED_HEADER if word.startswith(b"C") else _PLAIN_HEADER
    start = offset + len(word) + 3
    _require_bytes(file, start, header.size)
    fields = header.unpack_from(head, start - offset)
    start += header.size
    if header is _PLAIN_HEADER and fields[::2] != (4, 4):
        raise MatrixError("its header is damaged")
    height, width = fields[1::2] if header is _PLAIN_HEADER else fields[2:]
    _check_shape(height, width)
    element, chosen = np.dtype(_ELEMENTS[word]), _chosen(rows, height, "row")
    row_bytes = width * element.itemsize
    size = height * row_bytes + (8 * width if word == b"CM" else 0)
    _require_bytes(file, start, size)
    if word == b"CM":
        raw = file.read(start, size)
        knots = _scaled(np.frombuffer(raw, "<u2", 4 * width), *fields[:2]).reshape(width, 4)
        codes = np.frombuffer(raw, element, offset=8 * width).reshape(width, height)[:, chosen]
        return np.take_along_axis(_between(knots), codes, axis=1).T
    raw = file.read(start + chosen.start * row_bytes, (chosen.stop - chosen.start) * row_bytes)
    values = np.frombuffer(raw, element).reshape(-1, width)
    return values if header is _PLAIN_HEADER else _scaled(values, *fields[:2])


def _scaled(codes: Array, least: float, span: float) -> Array:
    return np.asarray(least + codes.astype("f4") * span / np.iinfo(codes.dtype).max)


def _between(knots: Array) -> Array:
    """Return the decoded value of all 256 codes for each column. `knots` has those of codes 0, 64, 192 and 255."""
    parts = []
    for index, (steps, first) in enumerate(((64, 0), (128, 1), (63, 1))):
        low, high = knots[:, index, None], knots[:, index + 1, None]
        parts.append(low + (high - low) * np.arange(first, steps + 1, dtype="f4") * (1 / steps))
    return np.concatenate(parts, axis=1)


def _text(file: ByteSource, offset: int) -> Array:
    content = bytearray(file.read(offset, min(16 * KIB, file.size - offset)))
    opening = content.removeprefix(codecs.BOM_UTF8).lstrip()
    if opening.startswith(b"PKL"):
        raise MatrixError("it is a pickle (PKL), which modelops never loads from an archive")
    if not opening.startswith(b"["):
        cause = "an archive needs an offset, as in feats.ark:9" if offset == 0 else "the offset does not fit this file"
        raise MatrixError(f"no matrix starts there, but {bytes(content[:12])!r}; {cause}")
    while (end := content.find(b"]")) < 0:
        if len(content) >= MAX_TEXT_BYTES:
            raise MatrixError(f"its text is longer than {MAX_TEXT_BYTES:,} bytes, which is the limit")
        if not (left := file.size - offset - len(content)):
            raise MatrixError("the data is cut short: the file ends before the matrix's closing ]")
        content += file.read(offset + len(content), min(len(content), left))
    lines = [line for line in content[content.index(b"[") + 1 : end].splitlines() if line.strip()]
    _check_shape(len(lines), len(lines[0].split()) if lines else 0)
    try:
        return np.loadtxt([line.decode("ascii") for line in lines], "f8", comments=None, ndmin=2)
    except ValueError as error:
        raise MatrixError(f"its text is not rows of numbers: {str(error).partition(';')[0].rstrip('.')}") from None


def _check_shape(height: int, width: int) -> None:
    if height < 0 or width < 0:
        raise MatrixError(f"its header is damaged: it claims the shape [{height}, {width}]")
    if not height or not width:
        raise MatrixError("the matrix is empty")
    if height * width > MAX_VALUES or width > MAX_COLUMNS:
        raise MatrixError(
            f"its shape [{height}, {width}] is over the limit of {MAX_VALUES:,} values or {MAX_COLUMNS:,} columns"
        )


def _require_bytes(file: ByteSource, offset: int, length: int) -> None:
    if offset + length > file.size:
        raise MatrixError(
            f"the data is cut short: it reaches to byte {offset + length:,}, but the file has only {file.size:,}"
        )
