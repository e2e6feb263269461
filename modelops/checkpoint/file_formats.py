"""File formats that a family or a plug-in adds."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from modelops.checkpoint.checkpoint import Checkpoint
from modelops.tensors.streams import ByteSource, Sink


@dataclass(frozen=True)
class Reader:
    """A reader for an additional file format. It is tried on every file that is not a torch or safetensors file."""

    name: str
    read: Callable[[ByteSource, bool], Checkpoint | None]
    """Takes the file and the value of `--drop-unknown`. Returns None if the file is not in this format."""


@dataclass(frozen=True)
class Writer:
    """A writer for an output format, which users choose by name with `--as`."""

    name: str
    suffix: str
    write: Callable[[Checkpoint, Sink], Iterable[str]]
    """Writes the file and returns warnings. Raises `InputError`, before writing, if the checkpoint does not fit."""
    arrange: Callable[[Checkpoint], Checkpoint] | None = None
    """Returns the checkpoint as the file will hold it, with any warnings.

    `write` gets that checkpoint, and the written file must read back as it. Without `arrange`, the digest and the
    ledger are taken from whatever the file reads back as.
    """
