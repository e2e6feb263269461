"""The checkpoint that a job reads. Nothing is opened until it is needed, so a rerun is recognised without reading."""

import glob
import logging
import posixpath
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Literal, TypeAlias

from modelops.base import limits
from modelops.base.errors import InputError
from modelops.base.refs import VersionRef, parse_ref
from modelops.base.text import some
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.findings import Note, warning
from modelops.checkpoint.reading import ClassPolicy, class_patterns
from modelops.formats.containers.container import Packing
from modelops.formats.containers.folders.finding import CHECKPOINT, FolderPacking
from modelops.formats.containers.folders.whole import refuse_pointer
from modelops.formats.containers.mlmodel import FLAVOUR, read_flavours
from modelops.formats.containers.pieces import is_named_as_a_shard, require_values
from modelops.formats.pickles.unknown import UnknownClassError
from modelops.jobs.plugins.installed import catalogue, container, folder_container
from modelops.jobs.source.choice import choose, refuse_broken_links
from modelops.jobs.source.resolve import Origin, RefLike, resolve
from modelops.jobs.source.sidecars import matches_any, neighbours
from modelops.records.job_key import job_key
from modelops.records.lineage import Ancestor, Line
from modelops.registry.client.store import Store
from modelops.registry.client.versions import Version
from modelops.storage.files import Files

log = logging.getLogger(__name__)
Purpose: TypeAlias = Literal["look", "use", "parent", "import"]
"""Why a source is opened. Anything stored can be opened to "look" at; the other purposes need a whole model."""


@dataclass(frozen=True)
class Source:
    """One checkpoint among an origin's files."""

    origin: Origin
    files: Files
    """The files around the checkpoint. For a model folder, exactly the files of that model."""
    found: Packing
    """The packing that file names and indexes suggest, before the checkpoint is read."""
    file: str | None
    """The path that was picked within the origin's folder. None for a lone file, and for a whole model folder."""
    drop_unknown: bool
    left_behind: Sequence[str] = ()
    """The paths in a model folder that are not part of the model."""
    keep_classes: tuple[str, ...] = ()
    """The `--keep-class` patterns of this command. The classes that a version records are kept as well."""
    purpose: Purpose = "look"

    @classmethod
    def pick(
        cls,
        origin: Origin,
        file: str | None,
        drop_unknown: bool,
        keep_classes: tuple[str, ...] = (),
        purpose: Purpose = "look",
    ) -> "Source":
        files, found, file, left_behind = choose(origin, file, needs_whole_model=purpose != "look")
        return cls(origin, files, found, file, drop_unknown, left_behind, keep_classes, purpose)

    @property
    def label(self) -> str:
        return self.origin.label

    @property
    def entry(self) -> str:
        return self.found.entry

    @property
    def model(self) -> FolderPacking | None:
        """The source's packing if it is a model folder, else None."""
        return self.found if isinstance(self.found, FolderPacking) else None

    @property
    def is_part(self) -> bool:
        """Whether `--file` picked this checkpoint out of a larger version, whose recorded digest covers the whole."""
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
        """The paths of nearby files that the checkpoint's family reads, keyed by the names that steps use for them."""
        nearby, patterns = neighbours(self.files.paths, self.entry), self._read[0].layout.sidecars
        if self.purpose != "look":
            links = neighbours(self.files.broken, self.entry)
            refuse_broken_links(self.files, (path for name, path in links.items() if matches_any(name, patterns)))
        return {name: path for name, path in nearby.items() if matches_any(name, patterns)} | self.found_by_contents

    @cached_property
    def lent_sidecars(self) -> dict[str, bytes]:
        """For a family's checkpoint within an MLflow model, the carried files that its steps and its network read."""
        return self._contents(self.family_files) if self.model and self.model.kind == CHECKPOINT else {}

    def _contents(self, paths: Mapping[str, str]) -> dict[str, bytes]:
        found = {name: self.files.location(path).read_bytes(limits.MAX_SIDECAR_BYTES) for name, path in paths.items()}
        for name, content in found.items() if self.purpose != "look" else ():
            refuse_pointer(content, self.files.location(paths[name]))
        return found

    @cached_property
    def found_by_contents(self) -> dict[str, str]:
        """The paths, by name, of the sidecars that the layout recognises by their contents rather than their names."""
        files, layout, most = self.files, self._read[0].layout, limits.MAX_SIDECAR_BYTES
        ours = self.origin.folder
        if layout.find_sidecars is None or (ours is not None and ours.flavour.folder is None):
            return {}
        small = {name: path for name, path in neighbours(files.paths, self.entry).items() if files.sizes[path] <= most}
        found = layout.find_sidecars(list(small), lambda name: files.location(small[name]).read_bytes(most))
        return {name: small[name] for name in found if not matches_any(name, layout.sidecars)}

    @cached_property
    def policy(self) -> ClassPolicy:
        keep = (*self.keep_classes, *map(glob.escape, self.origin.kept_classes))
        return ClassPolicy(self.drop_unknown, keep, is_import=self.purpose == "import")

    @property
    def newly_kept(self) -> list[str]:
        """The classes that are kept only because this command names them. With none named, nothing is opened."""
        kept = self.checkpoint.reading.kept_classes if self.keep_classes else ()
        return [name for name in kept if name not in self.origin.kept_classes]

    @cached_property
    def _read(self) -> tuple[Checkpoint, Packing]:
        files, packing = self.files, self.found
        if self.purpose == "look":
            return read_packed(files, packing, self.policy)
        try:
            checkpoint, packing = read_packed(files, packing, self.policy)
        except UnknownClassError:
            self._require_values_among_the_known()
            raise
        require_values(checkpoint, self.label)
        return checkpoint.with_findings(*self._doubts(checkpoint)), packing

    def _require_values_among_the_known(self) -> None:
        """Refuse a piece of a model now, rather than suggest a flag for unknown classes that would not help."""
        try:
            known, _ = read_packed(self.files, self.found, replace(self.policy, drop_unknown=True))
        except InputError:
            return
        require_values(known, self.label)

    def _doubts(self, checkpoint: Checkpoint) -> Iterator[Note]:
        if self.model is None and is_named_as_a_shard(self.entry):
            yield warning(f"{posixpath.basename(self.entry)} is named as one shard of several. Only it was read.")
        for pattern in self.keep_classes if self.purpose != "parent" else ():
            if not any(fnmatchcase(name, pattern) for name in checkpoint.reading.kept_classes):
                yield warning(f"Nothing was kept for the class pattern '{pattern}'.")

    @property
    def recorded_layout(self) -> str | None:
        return self.origin.stored.flavour.layout if self.origin.stored and not self.is_part else None

    @property
    def layout(self) -> str:
        recorded = self.recorded_layout
        return recorded if recorded and recorded in catalogue().layouts else self.checkpoint.layout.name

    @property
    def identity(self) -> str:
        """A string that identifies the source's exact contents, obtained as cheaply as possible."""
        if digest := self.origin.recorded_digest:
            return f"digest:{digest}"
        return (
            self.files.identity(self.entry)
            if self.model is None
            else f"files:{self._of_every_file(self.files.identity)}"
        )

    @cached_property
    def file_sha256(self) -> str:
        """The SHA-256 of the source's file or, for a model folder, a hash of the paths and hashes of all its files."""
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

    def lines(self) -> tuple[Line, ...]:
        """The other parents of this source and of its ancestors."""
        stored, version = self.origin.stored, self.origin.version
        if stored is None or version is None:
            return ()
        made = self.ancestors()[0 if version.copied_from is None else 1]
        return tuple(replace(line, child=line.child or made.key) for line in stored.record.lines)

    def warnings(self) -> list[Note]:
        """Warnings about what every result of this source will lack: files left behind, or MLflow flavours."""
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


def purpose_to_show(ref: RefLike) -> Purpose:
    """A version can always be inspected and pulled unchanged, even if it holds only a piece of a model."""
    return "look" if isinstance(parse_ref(ref), VersionRef) else "use"


def kept_classes(sources: Iterable[Source]) -> tuple[str, ...]:
    return tuple(sorted({name for source in sources for name in source.checkpoint.reading.kept_classes}))


def read_packed(files: Files, packing: Packing, policy: ClassPolicy) -> tuple[Checkpoint, Packing]:
    """Read a checkpoint and detect its layout. A lone file is read without sidecars."""
    reader = folder_container() if isinstance(packing, FolderPacking) else container()
    checkpoint, packing = reader.read(files, packing, policy)
    return catalogue().classify(checkpoint), packing


@contextmanager
def open_source(
    store: Store,
    ref: RefLike | Version,
    file: str | None = None,
    drop_unknown: bool = False,
    keep_classes: str | Iterable[str] = (),
    purpose: Purpose = "look",
) -> Iterator[Source]:
    """Resolve `ref`. Its tensors can be read until the block ends."""
    with closing(resolve(store, ref)) as origin:
        log.info("reading %s", origin.label)
        yield Source.pick(origin, file, drop_unknown, class_patterns(keep_classes), purpose)
