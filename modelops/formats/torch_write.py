"""Checkpoints to torch's zip container, in one pass and without seeking."""

import struct
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from typing import IO, Any, cast

from modelops.core.dtypes import Chunk
from modelops.core.file_table import StoredFile, TallyingSink
from modelops.core.reading import NUMPY_1_CORE
from modelops.core.streams import Sink
from modelops.core.tensor import Tensor
from modelops.core.tensor_stream import Observer, distinct, scan, stream_tensors
from modelops.core.text import some
from modelops.core.tree import leaves
from modelops.formats.pickles.write import Pickler

_ALIGNMENT = 64
"""`torch.load(mmap=True)` uses the data where it lies, so each entry starts on such a boundary."""
_LOCAL_HEADER_BYTES = 30
_ZIP64_FIELD_BYTES = 20


def write_torch(
    tree: Any, sink: Sink, observers: Sequence[Observer] = (), numpy_core: str = NUMPY_1_CORE
) -> tuple[StoredFile, list[str]]:
    """Write `tree`, showing each distinct tensor's bytes to the `observers`. Returns the file's entry, and warnings."""
    pickler = Pickler(tree, numpy_core)
    output = _Unseekable(sink)
    archive = zipfile.ZipFile(cast(IO[bytes], output), "w")

    def add(name: str, size: int, chunks: Iterable[Chunk], is_tensor: bool = False) -> None:
        info = zipfile.ZipInfo(f"archive/{name}")
        zip64 = size > zipfile.ZIP64_LIMIT // 2
        start = output.size + _LOCAL_HEADER_BYTES + len(info.filename) + 4 + _ZIP64_FIELD_BYTES * zip64
        info.extra = struct.pack("<2sH", b"FB", -start % _ALIGNMENT) + bytes(-start % _ALIGNMENT)
        with archive.open(info, "w", force_zip64=zip64) as entry, output.tensor_data() if is_tensor else nullcontext():
            for chunk in chunks:
                entry.write(chunk)
        info.extra = b""  # the directory needs no padding

    def add_storage(tensor: Tensor, chunks: Iterator[Chunk]) -> None:
        add(f"data/{pickler.storages[tensor.data][0]}", tensor.nbytes, chunks, is_tensor=True)

    try:
        add("data.pkl", len(pickler.content), [pickler.content])
        add("byteorder", 6, [b"little"])
        stream_tensors(distinct(tensor for _, tensor in pickler.storages.values()), add_storage, "Writing", observers)
        add("version", 2, [b"3\n"])
        archive.close()
    finally:
        # Left to itself, ZipFile would finish a failed file when it is collected.
        archive.fp = None
    if observers:
        inline = (leaf for _, leaf in leaves(tree) if isinstance(leaf, Tensor) and leaf.data not in pickler.storages)
        scan(inline, "Checking", observers)
    if not pickler.not_weights_only:
        return output.entry(), []
    blockers = some(f"{name} at '{path}'" for name, path in pickler.not_weights_only.items())
    return output.entry(), [
        f"Like its source, the result does not open with torch.load(weights_only=True), because of {blockers}."
    ]


class _Unseekable(TallyingSink):
    """A sink as `zipfile` wants it. Having no `seek`, it gets the same bytes wherever they go."""

    def tell(self) -> int:
        return self.size

    def flush(self) -> None:
        pass
