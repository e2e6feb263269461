"""An MLflow model, which holds a model folder or one checkpoint, and keeps its flavours while they can load it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import zip_longest
from typing import TypeVar

from modelops.base.text import some
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.config import label_count, setting
from modelops.checkpoint.findings import Note
from modelops.engine.ledger import Contents
from modelops.formats.containers.container import Arrangement, Package, no_shards, tensor_bytes
from modelops.formats.containers.family_files import family_files, read_small
from modelops.formats.containers.folders.folder import ModelFolder
from modelops.formats.containers.folders.networks import NetworkFiles
from modelops.formats.containers.folders.package import FolderPackage
from modelops.formats.containers.mlmodel import MLMODEL, as_sidecar, read_mlmodel
from modelops.formats.containers.one_file import file_package, out_of_folder
from modelops.formats.containers.output_format import OutputFormat
from modelops.formats.torch.patching import why_not_patchable, write_patched
from modelops.records.file_table import StoredFile, TallyingSink
from modelops.storage.location import Location
from modelops.tensors.streams import ByteSource
from modelops.tensors.tensor import Tensor

T = TypeVar("T")


@dataclass(frozen=True, kw_only=True)
class MlflowModel(ModelFolder):
    """An MLflow model with a model folder in it."""

    def _sidecars(self) -> dict[str, bytes]:
        return super()._sidecars() | {MLMODEL: as_sidecar(read_mlmodel(self.files))}

    def pack(self, result: Checkpoint, wanted: OutputFormat, *, as_one_file: bool) -> Package:
        if as_one_file or not (why := self._why_unloadable(result, wanted)):
            return super().pack(result, wanted, as_one_file=as_one_file)
        result = self._unwrapped(self._without_flavours(result, why))
        networks = [self._moved_to_top(network) for network in self.networks]
        plain = Arrangement(entry=networks[0].entry, kind=self.kind)
        return FolderPackage.of(result.with_findings(*self._doubts(result)), networks, wanted, plain)

    def _without_flavours(self, result: Checkpoint, why: str) -> Checkpoint:
        return result.with_warning(f"The result loses the MLflow flavour {some(self.flavours)}, because {why}.")

    def _why_unloadable(self, result: Checkpoint, wanted: OutputFormat) -> str | None:
        """Why the flavours' loaders could not be trusted to load the result, or None if they can."""
        source = self.checkpoint
        old, new = (side.anatomy.configs.of()[1] for side in (source, result))
        if old.get("architectures") != new.get("architectures"):
            return "its config names another class"
        # transformers builds the model from the config, and takes a head that is no longer tied from the file.
        follows_config = self.kind == "transformers"
        resizes = [(setting(old, "vocab_size"), setting(new, "vocab_size")), (label_count(old), label_count(new))]

        def fits(was: tuple[int, ...], now: tuple[int, ...]) -> bool:
            return all(a == b or (follows_config and (a, b) in resizes) for a, b in zip_longest(was, now, fillvalue=-1))

        before, after = source.anatomy.weights, result.anatomy.weights
        moved = [path for path in before if path not in after or not fits(before[path].shape, after[path].shape)]
        moved += [path for path in after if path not in before and not follows_config]
        return f"its weights no longer have the same names and shapes ({some(moved, 3)})" if moved else None

    def _unwrapped(self, result: Checkpoint) -> Checkpoint:
        """The result with the inner folder's files alone, and with its tokenizer and other components moved there."""
        given = {name: content for name, content in result.sidecars.items() if "/" not in name and name != MLMODEL}
        sidecars = self._inside(result.sidecars) | given
        parts = {
            path.split("/", 2)[-1]: data for path, data in result.carried.items() if path.startswith("components/")
        }
        carried = {path: data for path, data in (parts | self._inside(result.carried)).items() if path not in sidecars}
        left = [MLMODEL, *(path for path, data in result.carried.items() if data not in carried.values())]
        moved = replace(result, sidecars=sidecars, carried=carried, configs=self._inside(result.configs))
        return moved.with_warning(f"The result is the {self.kind} folder alone, without {some(left, 30)}.")

    def _moved_to_top(self, network: NetworkFiles) -> NetworkFiles:
        shards = {key: path.removeprefix(self._start) for key, path in network.shards.items()}
        entry = network.entry.removeprefix(self._start)
        return replace(network, entry=entry, shards=shards, metadata=self._inside(network.metadata))

    def _inside(self, files: Mapping[str, T]) -> dict[str, T]:
        inner = {path: item for path, item in files.items() if path.startswith(self._start) and path != MLMODEL}
        return {path.removeprefix(self._start): item for path, item in inner.items()}

    @property
    def _start(self) -> str:
        return f"{self.root}/" if self.root else ""


@dataclass(frozen=True, kw_only=True)
class MlflowCheckpoint(MlflowModel):
    """An MLflow model with one checkpoint of any shape: a pyfunc's artifact, or the file of `mlflow.pytorch`."""

    @cached_property
    def _family_files(self) -> dict[str, str]:
        return family_files(self.files, self.entry, self.checkpoint.layout)

    @cached_property
    def usable(self) -> Checkpoint:
        return self.checkpoint.with_sidecars(read_small(self.files, self._family_files))

    def is_changed_by(self, wanted: OutputFormat, *, as_output: bool) -> bool:
        # For a program, `--as torch` means a plain state dict.
        return wanted.format is not None and (self.checkpoint.is_program or not self.format.startswith(wanted.format))

    def pack(self, result: Checkpoint, wanted: OutputFormat, *, as_one_file: bool) -> Package:
        if wanted.max_shard_bytes is not None:
            raise no_shards()
        why = None if as_one_file else self._why_unloadable(result, wanted)
        if as_one_file or why:
            result = self._without_flavours(result, why) if why else result
            alone = out_of_folder(self, result, self._family_files.values())
            return file_package(self, alone, wanted, self._name_as_one_file)
        result = self._with_family_files_in_place(result)
        result = result.with_findings(*self._doubts(result))
        if not self.checkpoint.is_program:
            return FolderPackage.of(result, self.networks, OutputFormat(), self)
        note = Note("Its archive is that of its source with new weights, so it is exactly as safe to load as that one.")
        return _PatchedProgram(
            entry=self.entry,
            kind=self.kind,
            flavours=self.flavours,
            checkpoint=result.with_findings(note),
            networks=self.networks,
            archive=self.files.open(self.entry),
            before=self.checkpoint.tensors(),
        )

    def _why_unloadable(self, result: Checkpoint, wanted: OutputFormat) -> str | None:
        source = self.checkpoint
        if source.has_unknown:
            return "--drop-unknown left values out"
        is_writable = source.is_program or self.format.startswith(("torch", "safetensors"))
        if self.is_changed_by(wanted, as_output=False) or not is_writable:
            return "its checkpoint is written in another format"
        if not source.is_program:
            return super()._why_unloadable(result, wanted)
        before, after = Contents.of(source), Contents.of(result)
        if before.values != after.values:
            return "values other than its weights changed"
        return why_not_patchable(self.files.open(self.entry), before.tensors, after.tensors)

    def _with_family_files_in_place(self, result: Checkpoint) -> Checkpoint:
        """Move the sidecars that steps saw under bare file names back to their paths in the model."""
        for name, path in self._family_files.items():
            if path != name and name in result.sidecars:
                others = {other: content for other, content in result.sidecars.items() if other != name}
                result = replace(result, sidecars=others).with_sidecar(path, result.sidecars[name])
        return result


@dataclass(frozen=True, kw_only=True)
class _PatchedProgram(FolderPackage):
    """An MLflow model whose checkpoint is a program. The archive is copied, with new values in its storages."""

    archive: ByteSource
    before: Mapping[str, Tensor]

    rearranges_bytes = True

    def _write_weights(
        self, part: Checkpoint, network: NetworkFiles, file: Location, path: str
    ) -> tuple[StoredFile, list[str]]:
        with file.create(self.archive.size + tensor_bytes(part)) as sink:
            write_patched(self.archive, self.before, part.tensors(), tally := TallyingSink(sink))
        return tally.entry(), []
