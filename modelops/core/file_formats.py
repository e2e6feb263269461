"""File formats that a family or a plug-in adds."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from modelops.core.checkpoint import Checkpoint
from modelops.core.streams import ByteSource, Sink


@dataclass(frozen=True)
class Reader:
    """Reads a container of a family's own. It is offered every file that is not a torch or safetensors file."""

    name: str
    read: Callable[[ByteSource, bool], Checkpoint | None]
    """Given the file and `--drop-unknown`; returns None for a file that is not its kind."""


@dataclass(frozen=True)
class Writer:
    """A format for `--as`."""

    name: str
    suffix: str
    write: Callable[[Checkpoint, Sink], Iterable[str]]
    """Writes the file and returns warnings. Raises `InputError`, before writing, if the checkpoint does not fit."""
    arrange: Callable[[Checkpoint], Checkpoint] | None = None
    """Gives the checkpoint as the file will hold it, with any warnings. `write` gets that, and it must read back so.

    Without it, the digest and the ledger are taken from whatever the file reads back as.
    """
