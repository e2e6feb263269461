"""`Container`, the files that hold a checkpoint, and `Package`, a result that is ready to be written like them."""

import posixpath
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import ClassVar, TypeAlias

from modelops.base.errors import InputError
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.file_formats import Writer
from modelops.checkpoint.reading import ClassPolicy
from modelops.engine.catalogue import Catalogue
from modelops.formats.containers.output_format import OutputFormat
from modelops.formats.detection import read_file
from modelops.formats.torch.write import write_torch
from modelops.records.file_table import StoredFile
from modelops.records.job_key import job_key
from modelops.storage.files import Files
from modelops.storage.location import Location
from modelops.tensors.scanning import Observer
from modelops.tensors.streams import ByteSource

TORCH = Writer(
    "torch", ".pt", lambda checkpoint, sink: write_torch(checkpoint.tree, sink, (), checkpoint.reading.numpy_core)[1]
)
NOT_TORCH_SUFFIXES = (".safetensors", ".pt2", ".pkl", ".pickle")
_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".pth.tar", ".pt.tar", *NOT_TORCH_SUFFIXES)

FileTable: TypeAlias = dict[str, StoredFile]


@dataclass(frozen=True)
class Decoder:
    """How files are read: with the installed readers and layouts, and a policy for the classes that they name."""

    catalogue: Catalogue
    policy: ClassPolicy

    def read(self, file: ByteSource) -> tuple[Checkpoint, str]:
        return read_file(file, self.catalogue.readers.values(), self.policy)


@dataclass(frozen=True, kw_only=True)
class Arrangement:
    """How a checkpoint is laid out in files, whether or not they have been written yet."""

    entry: str
    """The path of the file that a loader opens. In a model folder, that is the first network's."""
    kind: str | None = None
    """The kind of model folder, such as `transformers`, or None for one file with its sidecars."""
    flavours: tuple[str, ...] = ()
    """The flavours of the MLflow model, if the files are one."""

    @property
    def is_folder(self) -> bool:
        return self.kind is not None

    @property
    def own_entry(self) -> str:
        """The entry's path in a folder that holds this checkpoint alone."""
        return self.entry if self.is_folder else posixpath.basename(self.entry)

    @property
    def opens_with_torch_load(self) -> bool:
        return False

    def path_to_load(self, folder: Path) -> Path:
        """What a loader is to be given, once the files are in `folder`."""
        return folder if self.is_folder else folder / self.own_entry


@dataclass(frozen=True, kw_only=True)
class Container(Arrangement, ABC):
    """The files that hold one checkpoint. None is opened until the checkpoint or its format is asked for."""

    files: Files
    decoder: Decoder
    carried: tuple[str, ...] = ()
    """The files that no step reads, such as a tokenizer, which a result gets as they are."""
    stale: tuple[str, ...] = ()
    """The files that a result would leave out of date, such as other copies of the weights."""
    left_behind: Sequence[str] = ()
    """What lies among the files but is no part of the model, such as `.git/`."""

    packs_as_folder: ClassVar[bool] = False
    """Whether a result of this checkpoint is a model folder, unless one file is asked for."""

    @abstractmethod
    def _read(self) -> tuple[Checkpoint, str]:
        """Read the checkpoint with its sidecars and its layout, and name its format."""

    @abstractmethod
    def pack(self, result: Checkpoint, wanted: OutputFormat, *, as_one_file: bool) -> "Package":
        """Prepare a result of this checkpoint for writing. Raises `InputError` if it cannot be stored as `wanted`."""

    @abstractmethod
    def is_changed_by(self, wanted: OutputFormat, *, as_output: bool) -> bool:
        """Whether it is work in itself to store this checkpoint as `wanted`, in a version or `as_output`."""

    @cached_property
    def _contents(self) -> tuple[Checkpoint, str]:
        return self._read()

    @property
    def checkpoint(self) -> Checkpoint:
        """The checkpoint as it is stored, with lazy tensors. This is what a digest describes."""
        return self._contents[0]

    @property
    def usable(self) -> Checkpoint:
        """The checkpoint as steps and networks need it: with its family's files as sidecars, wherever they lie."""
        return self.checkpoint

    @property
    def format(self) -> str:
        """The format that the files' contents show, such as `torch zip`."""
        return self._contents[1]

    @property
    def opens_with_torch_load(self) -> bool:
        return self.format in ("torch zip", "torch legacy")

    @property
    def weight_files(self) -> list[str]:
        return [self.entry]

    @property
    def own_files(self) -> Mapping[str, str]:
        """The path among `files` of each file that a copy has, by its path in that copy."""
        return {path: path for path in self.files.paths}

    def file_of(self, path: str) -> str:
        """The file that holds the tensor at `path`."""
        return self.entry

    def require_whole(self, label: str) -> None:
        """Raise `InputError` if the files' names and indexes show that a part of the model is missing."""

    def identity(self) -> str:
        """A string that identifies the files' exact contents, obtained as cheaply as the storage allows."""
        return f"files:{job_key(self.entry, {path: self.files.identity(path) for path in self.files.paths})}"

    def etag(self) -> str | None:
        """The storage's own identifier for these exact contents, if it has one for them all."""
        return None

    def sha256(self) -> str:
        """A hash of the paths and the bytes of the files."""
        return job_key(self.entry, {path: self.files.sha256(path) for path in self.files.paths})

    def copy_to(self, folder: Location, changed: Mapping[str, bytes]) -> FileTable:
        """Copy the files as they are, apart from those whose new contents `changed` has."""
        own = {name: path for name, path in self.own_files.items() if name not in changed}
        table = {name: self.files.copy(path, folder.child(name))[0] for name, path in own.items()}
        return with_small_files(table, changed, folder)


@dataclass(frozen=True, kw_only=True)
class Package(Arrangement, ABC):
    """A result that is ready to be written."""

    checkpoint: Checkpoint
    """The result, with only the files that will be written, and with findings about those that will not."""

    rearranges_bytes: ClassVar[bool] = False
    """Whether tensors are laid out anew after they are hashed, so that what was written must be hashed again."""

    @property
    def held(self) -> Checkpoint | None:
        """The checkpoint that the files must read back as, or None if the writer does not predict it."""
        return self.checkpoint

    @abstractmethod
    def write(self, folder: Location, observers: Sequence[Observer]) -> tuple[FileTable, list[str]]:
        """Write every file, show each distinct tensor's bytes to the `observers`, and return any warnings too."""


def with_small_files(table: FileTable, contents: Mapping[str, bytes], folder: Location) -> FileTable:
    """Write sidecars and the like beside the files in `table`, and return the table with them."""
    if taken := sorted(table.keys() & contents.keys()):
        raise InputError(f"a sidecar has the checkpoint's own name, {taken[0]}.", "rename it, or leave it out.")
    for path, content in contents.items():
        folder.child(path).write_bytes(content)
    return table | {path: StoredFile.of(content) for path, content in contents.items()}


def has_checkpoint_suffix(path: str) -> bool:
    return path.lower().endswith(_SUFFIXES)


def tensor_bytes(checkpoint: Checkpoint) -> int:
    """Return the most tensor data that a file of this checkpoint can hold, counting a tied tensor for each name."""
    return sum(tensor.nbytes for tensor in checkpoint.tensors().values())


def no_shards() -> InputError:
    message = "--max-shard-size is for a model folder whose library reads shards, and the result is none."
    return InputError(message, "leave it out.")
