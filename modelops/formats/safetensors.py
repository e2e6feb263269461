"""Reading and writing safetensors files. The official library needs a local file, so it cannot stream with S3."""

import json
import operator
import struct
from collections.abc import Iterator, Mapping
from typing import Any

from modelops.base.errors import InputError, UnsupportedError, listed
from modelops.base.text import counted
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.reading import Reading
from modelops.formats.blocks import Views, block_at, damaged
from modelops.records.file_table import StoredFile, TallyingSink
from modelops.tensors.dtypes import DTYPES, Chunk, DType
from modelops.tensors.scanning import distinct, stream_tensors
from modelops.tensors.streams import ByteSource, Sink
from modelops.tensors.tensor import Tensor

_BY_CODE = {dtype.safetensors: dtype for dtype in DTYPES.values() if dtype.safetensors}
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit


def is_safetensors(head: bytes) -> bool:
    return head[8:9] == b"{" and struct.unpack("<Q", head[:8])[0] <= _MAX_HEADER_BYTES


def read_safetensors(source: ByteSource) -> Checkpoint:
    (header_size,) = struct.unpack("<Q", source.read(0, 8))
    start, views, tensors = 8 + header_size, Views(source), {}
    try:
        header = json.loads(bytes(source.read(8, header_size)), object_pairs_hook=_without_repeats)
        metadata = {key: text for key, text in dict(header.pop("__metadata__", None) or ()).items() if key != "format"}
        _require_whole_tensors(source, metadata)
        end = 0
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            first, last = entry["data_offsets"]
            if type(first) is not int or type(last) is not int or first != end:
                raise ValueError(f"{name} overlaps another tensor or leaves a gap")
            if entry["dtype"] not in _BY_CODE:
                raise UnsupportedError(f"{name} in {source.name} has the unsupported type {entry['dtype']}.")
            dtype = _BY_CODE[entry["dtype"]]
            shape = (
                _in_bytes(entry["shape"], dtype, f"{name} in {source.name}") if dtype.packed_bits else entry["shape"]
            )
            tensors[name] = views.tensor(block_at(source, start + first, last - first), dtype, shape)
            if tensors[name].nbytes != last - first:
                raise ValueError(f"the shape and size of {name} disagree")
            end = last
        if start + end != source.size:
            raise ValueError("there are bytes after the last tensor")
    except (ValueError, TypeError, KeyError, IndexError, AttributeError, RecursionError) as error:
        raise damaged(source, f"its safetensors header is wrong ({error})") from None
    return Checkpoint({name: tensors[name] for name in header}, reading=Reading(metadata=metadata))


def _in_bytes(shape: list[int], dtype: DType, label: str) -> list[int]:
    """Convert a packed type's shape from safetensors, which counts values, to torch, which counts each row's bytes."""
    row, spare_bits = divmod(operator.index(shape[-1]) * dtype.packed_bits, 8)
    if spare_bits:
        raise UnsupportedError(
            f"{label} is {dtype.safetensors} with rows that end within a byte, which is unsupported."
        )
    return [*shape[:-1], row]


def _in_values(tensor: Tensor) -> tuple[int, ...]:
    bits = tensor.dtype.packed_bits
    return (*tensor.shape[:-1], tensor.shape[-1] * 8 // bits) if bits else tensor.shape


def _fits(tensor: Tensor) -> bool:
    bits = tensor.dtype.packed_bits
    return bool(tensor.dtype.safetensors) and (not bits or (bool(tensor.shape) and tensor.shape[-1] * 8 % bits == 0))


def _require_whole_tensors(source: ByteSource, metadata: Mapping[str, str]) -> None:
    """Refuse a file from torch's distributed Hugging Face writer that holds only pieces of its tensors."""
    pieces = json.loads(metadata.get("DCP_SHARDING_INFO", "{}")).values()
    is_of_one_rank = source.name.rpartition("/")[2].startswith("shard-")
    if any(is_of_one_rank or any(piece.get("saved_offsets") or ()) for piece in pieces):
        raise UnsupportedError(
            f"{source.name} is one shard of a distributed checkpoint, and holds only pieces of its tensors.",
            "save it again with HuggingFaceStorageWriter(enable_consolidation=True), which joins them.",
        )


def read_metadata(source: ByteSource) -> dict[str, Any]:
    """Return the `__metadata__` of a file that `read_safetensors` has already accepted."""
    (header_size,) = struct.unpack("<Q", source.read(0, 8))
    metadata = json.loads(bytes(source.read(8, header_size))).get("__metadata__")
    return metadata if isinstance(metadata, dict) else {}


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(found := dict(pairs)) < len(pairs):
        raise ValueError("a name is repeated")
    return found


def tie_warnings(tensors: Mapping[str, Tensor]) -> list[str]:
    """Return the warning that a safetensors file repeats the tied ones among `tensors`, if there are any."""
    if repeats := len(tensors) - len(distinct(tensors.values())):
        return [
            f"safetensors cannot tie weights, so {counted(repeats, 'tied tensor')} had to be written again as copies."
        ]
    return []


def write_safetensors(
    tensors: Mapping[str, Tensor], sink: Sink, metadata: Mapping[str, Any] | None = None
) -> StoredFile:
    """Write a safetensors file, and return its entry in the file table.

    The format cannot tie tensors, so a tied tensor is written under each of its names.
    """
    unfit = [f"{name} is {tensor!r}" for name, tensor in tensors.items() if not _fits(tensor)]
    if "__metadata__" in tensors:
        unfit.append("the name __metadata__ is reserved")
    if unfit:
        raise InputError(listed("safetensors cannot hold these tensors", unfit))
    # Widest first, so that every tensor is aligned to its element size.
    order = sorted(tensors, key=lambda name: (-tensors[name].dtype.size, tensors[name].data.position))
    entries, offset = {}, 0
    for name in order:
        tensor = tensors[name]
        offsets = [offset, offset := offset + tensor.nbytes]
        entries[name] = {"dtype": tensor.dtype.safetensors, "shape": _in_values(tensor), "data_offsets": offsets}
    header = json.dumps(
        {"__metadata__": {"format": "pt", **(metadata or {})}, **{name: entries[name] for name in tensors}}
    ).encode()
    header += b" " * (-len(header) % 8)
    output = sink if isinstance(sink, TallyingSink) else TallyingSink(sink)
    output.write(struct.pack("<Q", len(header)) + header)

    def copy(tensor: Tensor, chunks: Iterator[Chunk]) -> None:
        with output.tensor_data():
            for chunk in chunks:
                output.write(chunk)

    stream_tensors([tensors[name] for name in order], copy, "Writing")
    return output.entry()
