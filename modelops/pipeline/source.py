"""The checkpoint that a job reads. Nothing is opened until it is needed, so a rerun is recognised without reading."""

import posixpath
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

from modelops.core import limits
from modelops.core.checkpoint import Checkpoint
from modelops.core.errors import InputError
from modelops.core.findings import Note, warning
from modelops.core.keys import job_key
from modelops.core.record import Ancestor
from modelops.core.text import some
from modelops.formats.containers import Packing
from modelops.formats.distributed import refuse_other_kinds
from modelops.formats.folders.finding import CHECKPOINT, FolderPacking, find_model, without_hidden_folders
from modelops.formats.folders.mlmodel import FLAVOUR, read_flavours
from modelops.formats.folders.networks import SHARD, Naming
from modelops.pipeline.plugins import catalogue, container, folder_container
from modelops.pipeline.resolve import Origin, RefLike, resolve
from modelops.pipeline.sidecars import is_support, matches_any, neighbours
from modelops.registry.store import Store
from modelops.registry.versions import Version
from modelops.storage.files import Files


@dataclass(frozen=True)
class Source:
    """One checkpoint among an origin's files."""

    origin: Origin
    files: Files
    """Those among which it lies. For a model folder, exactly its own."""
    found: Packing
    """As far as the files' names and indexes tell."""
    file: str | None
    """The path that was picked within the origin's folder. None for a lone file, and for a whole model folder."""
    drop_unknown: bool
    left_behind: Sequence[str] = ()
    """What lies in a model folder, and is no part of it."""

    @classmethod
    def pick(cls, origin: Origin, file: str | None, drop_unknown: bool) -> "Source":
        files, ours = origin.files, origin.folder
        if ours is not None and ours.flavour.folder is None:
            entry = origin.pick(file, [ours.flavour.checkpoint], [ours.flavour.checkpoint], "checkpoint")
            return cls(origin, files, Packing(entry), entry, drop_unknown)
        files, recorded = (ours.content, ours.flavour.checkpoint.removeprefix(ours.prefix)) if ours else (files, None)
        if files.is_folder and file is None:
            if source := cls._model_folder(origin, files, recorded, None, drop_unknown):
                return source
            refuse_other_kinds(files.paths, origin.label)
        entry = origin.pick(file, files.paths, _whole_checkpoints(files), "checkpoint")
        if files.is_folder and _stands_for_a_folder(entry):
            folder, name = posixpath.split(entry)
            if source := cls._model_folder(origin, files.within(folder), name, entry, drop_unknown):
                return source
        return cls(origin, files, Packing(entry), entry if files.is_folder else None, drop_unknown)

    @classmethod
    def _model_folder(
        cls, origin: Origin, files: Files, entry: str | None, file: str | None, drop_unknown: bool
    ) -> "Source | None":
        files, left_behind = without_hidden_folders(files)
        if (packing := find_model(files, entry)) is None:
            return None
        if (packing.flavours or packing.kind in ("diffusers", "sentence-transformers")) and (
            links := [path for path in files.unlisted if path in left_behind]
        ):
            raise InputError(
                f"{origin.label} may have parts that modelops cannot see: {some(links)}.",
                "each is a link to a folder or to nothing, or may not be read; replace it with a copy, or remove it.",
            )
        return cls(origin, files, packing, file, drop_unknown, left_behind)

    @property
    def label(self) -> str:
        return self.origin.label

    @property
    def entry(self) -> str:
        return self.found.entry

    @property
    def model(self) -> FolderPacking | None:
        """If it is a model folder."""
        return self.found if isinstance(self.found, FolderPacking) else None

    @property
    def is_part(self) -> bool:
        """Whether `--file` picked it out of a version that holds more, to which the recorded digest belongs."""
        return (
            self.file is not None and self.origin.stored is not None and self.origin.stored.flavour.folder is not None
        )

    @property
    def packing(self) -> Packing:
        return self._read[1]

    @cached_property
    def checkpoint(self) -> Checkpoint:
        return replace(self._read[0], sidecars=self.sidecars)

    @cached_property
    def sidecars(self) -> Mapping[str, bytes]:
        ours = self.origin.folder
        if self.model is not None:
            return self._read[0].sidecars
        if ours is not None and ours.flavour.folder is None:
            return self._contents({posixpath.basename(path): path for path in ours.flavour.sidecars})
        return self._contents(self.family_files)

    @cached_property
    def family_files(self) -> dict[str, str]:
        """The files near the checkpoint that its family reads: each one's path, by the name that steps know it by."""
        nearby, patterns = neighbours(self.files.paths, self.entry), self._read[0].layout.sidecars
        return {name: path for name, path in nearby.items() if matches_any(name, patterns)} | self.found_by_contents

    @cached_property
    def lent_sidecars(self) -> dict[str, bytes]:
        """For a family's checkpoint within an MLflow model, the carried files that its steps and its network read."""
        return self._contents(self.family_files) if self.model and self.model.kind == CHECKPOINT else {}

    def _contents(self, paths: Mapping[str, str]) -> dict[str, bytes]:
        return {name: self.files.location(path).read_bytes(limits.MAX_SIDECAR_BYTES) for name, path in paths.items()}

    @cached_property
    def found_by_contents(self) -> dict[str, str]:
        """The paths, by name, of the sidecars that a plain folder brings for what they hold, whatever their names."""
        files, layout, most = self.files, self._read[0].layout, limits.MAX_SIDECAR_BYTES
        ours = self.origin.folder
        if layout.find_sidecars is None or (ours is not None and ours.flavour.folder is None):
            return {}
        small = {name: path for name, path in neighbours(files.paths, self.entry).items() if files.sizes[path] <= most}
        found = layout.find_sidecars(list(small), lambda name: files.location(small[name]).read_bytes(most))
        return {name: small[name] for name in found if not matches_any(name, layout.sidecars)}

    @cached_property
    def _read(self) -> tuple[Checkpoint, Packing]:
        return read_packed(self.files, self.found, self.drop_unknown)

    @property
    def recorded_layout(self) -> str | None:
        return self.origin.stored.flavour.layout if self.origin.stored and not self.is_part else None

    @property
    def layout(self) -> str:
        recorded = self.recorded_layout
        return recorded if recorded and recorded in catalogue().layouts else self.checkpoint.layout.name

    @property
    def identity(self) -> str:
        """The cheapest name for its exact contents."""
        if digest := self.origin.recorded_digest:
            return f"digest:{digest}"
        return (
            self.files.identity(self.entry)
            if self.model is None
            else f"files:{self._of_every_file(self.files.identity)}"
        )

    @cached_property
    def file_sha256(self) -> str:
        """Of its file or, for a model folder, over the paths and hashes of all its files."""
        return self.files.sha256(self.entry) if self.model is None else self._of_every_file(self.files.sha256)

    def _of_every_file(self, describe: Callable[[str], str]) -> str:
        return job_key(self.entry, {path: describe(path) for path in self.files.paths})

    def ancestors(self) -> tuple[Ancestor, ...]:
        """This source, then everything that it is known to come from."""
        origin, version = self.origin, self.origin.version
        own = Ancestor(origin.ref, self.layout, origin.recorded_digest, version.id if version else None)
        if version is None or origin.stored is None:
            return (own,)
        record = origin.stored.record
        if (original := version.copied_from) is None:
            return (replace(own, made_by=record.made_by), *record.ancestors)
        copied = Ancestor(str(original), record.layout, record.digest, None, record.made_by)
        return (replace(own, made_by="copy"), copied, *record.ancestors)

    def warnings(self) -> list[Note]:
        """About what no result of this source holds."""
        if self.model is not None:
            left_behind = f"These are no part of the model, and were left behind: {some(self.left_behind, 30)}."
            return [warning(left_behind)] if self.left_behind else []
        flavours = (
            some(name for name in read_flavours(self.files) if name != FLAVOUR)
            if self.is_part
            else some(self.origin.other_flavours)
        )
        text = f"{self.label} was logged with the MLflow flavour {flavours}. The result holds its weights, without it."
        return [warning(text)] if flavours else []


def _whole_checkpoints(files: Files) -> list[str]:
    """What `--file` can pick. An index stands for its shards, and DCP's `.metadata` for its pieces."""
    lone = [found.entry for found in container().find(files) if not is_support(found.entry)]
    folders = [path for path in files.paths if _stands_for_a_folder(path) and not is_support(posixpath.dirname(path))]
    indexed = {posixpath.dirname(path) for path in folders}
    return folders + [
        path for path in lone if not (posixpath.dirname(path) in indexed and SHARD.fullmatch(posixpath.basename(path)))
    ]


def _stands_for_a_folder(path: str) -> bool:
    name = posixpath.basename(path)
    return name == ".metadata" or (name.endswith(".json") and Naming.of(name) is not None)


def read_packed(files: Files, packing: Packing, drop_unknown: bool) -> tuple[Checkpoint, Packing]:
    """A checkpoint, with its layout detected. A lone file's has no sidecars."""
    reader = folder_container() if isinstance(packing, FolderPacking) else container()
    checkpoint, packing = reader.read(files, packing, drop_unknown)
    return catalogue().classify(checkpoint), packing


@contextmanager
def open_source(
    store: Store, ref: RefLike | Version, file: str | None = None, drop_unknown: bool = False
) -> Iterator[Source]:
    """Resolve `ref`. Its tensors can be read until the block ends."""
    with closing(resolve(store, ref)) as origin:
        yield Source.pick(origin, file, drop_unknown)
