"""A checkpoint in a single file, with its sidecars beside it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import PurePosixPath

from modelops.base.errors import InputError
from modelops.base.text import some
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.file_formats import Writer
from modelops.formats.containers.container import (
    NOT_TORCH_SUFFIXES,
    TORCH,
    Container,
    FileTable,
    Package,
    no_shards,
    tensor_bytes,
    with_small_files,
)
from modelops.formats.containers.family_files import family_files, read_small
from modelops.formats.containers.output_format import OutputFormat
from modelops.formats.torch.write import write_torch
from modelops.records.file_table import TallyingSink
from modelops.storage.location import Location
from modelops.tensors.scanning import Observer, scan
from modelops.tensors.tensor import Tensor


@dataclass(frozen=True, kw_only=True)
class OneFile(Container):
    sidecars: Mapping[str, str] | None = None
    """The path of each sidecar by its name. With None, they are the nearby files that the checkpoint's family reads."""

    def _read(self) -> tuple[Checkpoint, str]:
        checkpoint, found = self._bare
        return replace(checkpoint, sidecars=read_small(self.files, self._sidecars)), found

    @cached_property
    def _bare(self) -> tuple[Checkpoint, str]:
        checkpoint, found = self.decoder.read(self.files.open(self.entry))
        return self.decoder.catalogue.classify(checkpoint), found

    @cached_property
    def _sidecars(self) -> Mapping[str, str]:
        return family_files(self.files, self.entry, self._bare[0].layout) if self.sidecars is None else self.sidecars

    @property
    def own_files(self) -> Mapping[str, str]:
        if self.own_entry in self._sidecars:
            raise InputError(f"{self.files.root} has a sidecar with the checkpoint's own name, {self.own_entry}.")
        return {self.own_entry: self.entry, **self._sidecars}

    def identity(self) -> str:
        return self.files.identity(self.entry)

    def etag(self) -> str | None:
        return self.files.open(self.entry).identity

    def sha256(self) -> str:
        return self.files.sha256(self.entry)

    def is_changed_by(self, wanted: OutputFormat, *, as_output: bool) -> bool:
        return wanted.format is not None and not (as_output or self.format.startswith(wanted.format))

    def pack(self, result: Checkpoint, wanted: OutputFormat, *, as_one_file: bool) -> Package:
        return file_package(self, result, wanted, self.own_entry)


def file_package(source: Container, result: Checkpoint, wanted: OutputFormat, name: str) -> Package:
    """Pack `result` as one file, which is called `name` unless that would misstate its format."""
    if wanted.max_shard_bytes is not None:
        raise no_shards()
    is_flat = isinstance(result.tree, dict) and all(isinstance(item, Tensor) for item in result.tree.values())
    usual = "safetensors" if source.format == "safetensors" and is_flat else TORCH.name
    writer, path = source.decoder.catalogue.writer(wanted.format or usual), PurePosixPath(name)
    if writer.name != "safetensors" and (metadata := result.reading.metadata):
        result = result.with_warning(f"Only a safetensors file keeps this one's metadata: {some(metadata)}.")
    if writer is not TORCH:
        held = writer.arrange(replace(result, findings=())) if writer.arrange else None
        result = result.with_findings(*held.findings) if held else result
        return _InAnyFormat(entry=path.stem + writer.suffix, checkpoint=result, writer=writer, arranged=held)
    is_misleading = path.suffix.lower() in NOT_TORCH_SUFFIXES and not source.opens_with_torch_load
    return _TorchZip(entry=path.stem + TORCH.suffix if is_misleading else name, checkpoint=result)


def out_of_folder(source: Container, result: Checkpoint, used: Collection[str] = ()) -> Checkpoint:
    """The result without its folder's other files. Those that it has `used` as sidecars are not reported as lost."""
    own = source.checkpoint.sidecars
    sidecars = {name: content for name, content in result.sidecars.items() if name not in own}
    alone = replace(result, sidecars=sidecars, carried={}, configs={})
    if left := [path for path in (*own, *result.carried, *source.stale) if path not in used]:
        return alone.with_warning(f"The result is one file, without these files of its source: {some(left, 30)}.")
    return alone


@dataclass(frozen=True, kw_only=True)
class _TorchZip(Package):
    """torch's zip format. It can hold any checkpoint unchanged, so the observers can watch the write itself."""

    @property
    def opens_with_torch_load(self) -> bool:
        return True

    def write(self, folder: Location, observers: Sequence[Observer]) -> tuple[FileTable, list[str]]:
        checkpoint = self.checkpoint
        with folder.child(self.entry).create(tensor_bytes(checkpoint)) as sink:
            stored, warnings = write_torch(checkpoint.tree, sink, observers, checkpoint.reading.numpy_core)
        return with_small_files({self.entry: stored}, checkpoint.sidecars, folder), warnings


@dataclass(frozen=True, kw_only=True)
class _InAnyFormat(Package):
    writer: Writer
    arranged: Checkpoint | None

    @property
    def held(self) -> Checkpoint | None:
        return self.arranged

    def write(self, folder: Location, observers: Sequence[Observer]) -> tuple[FileTable, list[str]]:
        checkpoint = self.checkpoint
        with folder.child(self.entry).create(tensor_bytes(checkpoint)) as sink:
            warnings = list(self.writer.write(self.arranged or checkpoint, tally := TallyingSink(sink)))
        scan(checkpoint.tensors().values(), "Checking", observers)
        return with_small_files({self.entry: tally.entry()}, checkpoint.sidecars, folder), warnings
