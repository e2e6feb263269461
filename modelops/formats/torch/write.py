"""Writing checkpoints in torch's zip format, in one pass and without seeking."""

from collections.abc import Iterator, Sequence
from typing import Any

from modelops.base.text import some
from modelops.checkpoint.reading import NUMPY_1_CORE
from modelops.checkpoint.tree import leaves
from modelops.formats.pickles.write import Pickler
from modelops.formats.torch.zip_write import AlignedZip
from modelops.records.file_table import StoredFile
from modelops.tensors.dtypes import Chunk
from modelops.tensors.scanning import Observer, distinct, scan, stream_tensors
from modelops.tensors.streams import Sink
from modelops.tensors.tensor import Tensor


def write_torch(
    tree: Any, sink: Sink, observers: Sequence[Observer] = (), numpy_core: str = NUMPY_1_CORE
) -> tuple[StoredFile, list[str]]:
    """Write `tree`, showing each distinct tensor's bytes to the `observers`. Returns the file's entry, and warnings."""
    pickler = Pickler(tree, numpy_core)
    archive = AlignedZip(sink)

    def add_storage(tensor: Tensor, chunks: Iterator[Chunk]) -> None:
        archive.add(f"archive/data/{pickler.storages[tensor.data][0]}", tensor.nbytes, chunks, is_tensor=True)

    with archive:
        archive.add("archive/data.pkl", len(pickler.content), [pickler.content])
        archive.add("archive/byteorder", 6, [b"little"])
        stream_tensors(distinct(tensor for _, tensor in pickler.storages.values()), add_storage, "Writing", observers)
        archive.add("archive/version", 2, [b"3\n"])
    if observers:
        inline = (leaf for _, leaf in leaves(tree) if isinstance(leaf, Tensor) and leaf.data not in pickler.storages)
        scan(inline, "Checking", observers)
    if not pickler.not_weights_only:
        return archive.entry(), []
    blockers = some(f"{name} at '{path}'" for name, path in pickler.not_weights_only.items())
    return archive.entry(), [
        f"Like its source, the result does not open with torch.load(weights_only=True), because of {blockers}."
    ]
