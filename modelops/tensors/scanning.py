"""One pass over many tensors, in file order, with reading ahead of the consumer."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from typing import TypeAlias

from modelops.base.limits import CHUNK_BYTES
from modelops.base.progress import track
from modelops.tensors.data import Data
from modelops.tensors.dtypes import Chunk
from modelops.tensors.streams import ahead
from modelops.tensors.tensor import Tensor

Observer: TypeAlias = Callable[[Tensor, Chunk], None]
_BATCH_PIECES = 512


def distinct(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Return one tensor of each tied group, in the order that reads the source front to back."""
    firsts: dict[Data, Tensor] = {}
    for tensor in tensors:
        firsts.setdefault(tensor.data, tensor)
    return sorted(firsts.values(), key=lambda tensor: tensor.data.position)


def stream_tensors(
    tensors: Sequence[Tensor],
    consume: Callable[[Tensor, Iterator[Chunk]], None],
    label: str,
    observers: Sequence[Observer] = (),
) -> None:
    """Call `consume` with each tensor and its chunks, and show every chunk to the `observers`."""
    with (
        track(label, sum(tensor.nbytes for tensor in tensors)) as advance,
        closing(ahead(_batches(tensors))) as batches,
    ):
        pieces = (piece for batch in batches for piece in batch)

        def chunks_of(tensor: Tensor) -> Iterator[Chunk]:
            while (chunk := next(pieces)) is not None:
                for observe in observers:
                    observe(tensor, chunk)
                yield chunk
                advance(len(chunk))

        for tensor in tensors:
            chunks = chunks_of(tensor)
            consume(tensor, chunks)
            for _ in chunks:
                pass


def scan(tensors: Iterable[Tensor], label: str, observers: Sequence[Observer] = ()) -> None:
    """Read tensors only to check their CRCs and hash them. With no observers, those already read are skipped."""
    wanted = [tensor for tensor in distinct(tensors) if observers or tensor.data.seen is None]
    if wanted:
        stream_tensors(wanted, lambda tensor, chunks: None, label, observers)


def _batches(tensors: Sequence[Tensor]) -> Iterator[list[Chunk | None]]:
    """Yield the tensors' chunks in batches, with None after each tensor.

    Batching lets many small chunks pass between the threads at once.
    """
    batch: list[Chunk | None] = []
    size = 0
    for tensor in tensors:
        for chunk in tensor.chunks():
            batch.append(chunk)
            size += len(chunk)
            if size >= CHUNK_BYTES or len(batch) >= _BATCH_PIECES:
                yield batch
                batch, size = [], 0
        batch.append(None)
    yield batch
