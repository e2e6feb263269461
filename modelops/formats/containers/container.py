"""Containers: how a checkpoint's tensors are laid out in a set of files."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Protocol

from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.file_formats import Reader, Writer
from modelops.checkpoint.findings import notes_in
from modelops.checkpoint.reading import ClassPolicy
from modelops.formats.detection import read_file
from modelops.formats.torch.write import write_torch
from modelops.records.file_table import StoredFile, TallyingSink
from modelops.storage.files import Files
from modelops.storage.location import Location
from modelops.tensors.scanning import Observer, scan

TORCH = Writer(
    "torch", ".pt", lambda checkpoint, sink: write_torch(checkpoint.tree, sink, (), checkpoint.reading.numpy_core)[1]
)
_NOT_TORCH_SUFFIXES = (".safetensors", ".pt2", ".pkl", ".pickle")
_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".pth.tar", ".pt.tar", *_NOT_TORCH_SUFFIXES)


def has_checkpoint_suffix(path: str) -> bool:
    return path.lower().endswith(_SUFFIXES)


def tensor_bytes(checkpoint: Checkpoint) -> int:
    """Return the most tensor data that a file of this checkpoint can hold, counting a tied tensor for each name."""
    return sum(tensor.nbytes for tensor in checkpoint.tensors().values())


@dataclass(frozen=True)
class Packing:
    """Which of a set of files hold one checkpoint, and in what format."""

    entry: str
    """The path of the file that a loader opens."""
    format: str | None = None
    """The file format, such as `torch zip`. None until the file has been read, since its name cannot be trusted."""

    @property
    def opens_with_torch_load(self) -> bool:
        return self.format in ("torch zip", "torch legacy")

    @property
    def weight_files(self) -> list[str]:
        return [self.entry]

    def file_of(self, path: str) -> str:
        """The file that holds the tensor at `path`."""
        return self.entry


@dataclass(frozen=True)
class Packed:
    """What a container wrote."""

    packing: Packing
    warnings: Sequence[str]
    held: Checkpoint | None
    """The checkpoint that the files must read back as, or None if the writer does not predict it."""
    files: Mapping[str, StoredFile]
    """The file table's entry for each written file, by path."""
    is_folder: bool = False
    is_hashed_again: bool = False
    """Whether tensor bytes were rearranged after they were hashed, so that the read-back check must hash them again."""


class Container(Protocol):
    def find(self, files: Files) -> list[Packing]:
        """List the checkpoints that the files' names suggest, without opening any file."""

    def read(self, files: Files, packing: Packing, policy: ClassPolicy) -> tuple[Checkpoint, Packing]:
        """Return the checkpoint, with lazy tensors, and `packing` completed with what reading revealed."""

    def arrange(self, checkpoint: Checkpoint, like: Packing) -> Checkpoint:
        """Return the checkpoint as the files will hold it, to the extent that this is known before writing."""

    def entry_for(self, like: Packing) -> str:
        """The name that `write` gives to a result whose source was packed as `like`."""

    def write(self, checkpoint: Checkpoint, like: Packing, folder: Location, observers: Sequence[Observer]) -> Packed:
        """Write into `folder`, and show each distinct tensor's bytes to the `observers`."""


@dataclass(frozen=True)
class OneFile:
    """A checkpoint in a single file: read in whichever format it has, and written in the writer's."""

    readers: Collection[Reader]
    writer: Writer

    def find(self, files: Files) -> list[Packing]:
        return [Packing(path) for path in files.paths if has_checkpoint_suffix(path)]

    def read(self, files: Files, packing: Packing, policy: ClassPolicy) -> tuple[Checkpoint, Packing]:
        checkpoint, found = read_file(files.open(packing.entry), self.readers, policy)
        return checkpoint, replace(packing, format=found)

    def arrange(self, checkpoint: Checkpoint, like: Packing) -> Checkpoint:
        return self.writer.arrange(replace(checkpoint, findings=())) if self.writer.arrange else checkpoint

    def entry_for(self, like: Packing) -> str:
        return PurePosixPath(like.entry).stem + self.writer.suffix

    def write(self, checkpoint: Checkpoint, like: Packing, folder: Location, observers: Sequence[Observer]) -> Packed:
        packing = Packing(self.entry_for(like))
        held = self.arrange(checkpoint, like) if self.writer.arrange else None
        with folder.child(packing.entry).create(tensor_bytes(checkpoint)) as sink:
            warnings = list(self.writer.write(held or checkpoint, tally := TallyingSink(sink)))
        scan(checkpoint.tensors().values(), "Checking", observers)
        return Packed(
            packing,
            [*notes_in(held.findings if held else (), warnings=True), *warnings],
            held,
            {packing.entry: tally.entry()},
        )


@dataclass(frozen=True)
class TorchZip(OneFile):
    """torch's zip format. It can hold any checkpoint unchanged, so the observers can watch the write itself."""

    writer: Writer = TORCH

    def entry_for(self, like: Packing) -> str:
        path = PurePosixPath(like.entry)
        is_misleading = path.suffix.lower() in _NOT_TORCH_SUFFIXES and not like.opens_with_torch_load
        return super().entry_for(like) if is_misleading else path.name

    def write(self, checkpoint: Checkpoint, like: Packing, folder: Location, observers: Sequence[Observer]) -> Packed:
        packing = Packing(self.entry_for(like))
        with folder.child(packing.entry).create(tensor_bytes(checkpoint)) as sink:
            stored, warnings = write_torch(checkpoint.tree, sink, observers, checkpoint.reading.numpy_core)
        return Packed(packing, warnings, checkpoint, {packing.entry: stored})
