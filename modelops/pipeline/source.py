"""The checkpoint that a job reads. Nothing is opened until it is needed, so a rerun is recognised without reading."""

import glob
import posixpath
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Literal, TypeAlias

from modelops.core import limits
from modelops.core.checkpoint import Checkpoint
from modelops.core.errors import InputError
from modelops.core.findings import Note, warning
from modelops.core.reading import ClassPolicy, class_patterns
from modelops.core.record import Ancestor
from modelops.core.text import some
from modelops.formats.containers import Packing
from modelops.formats.pickles.unknown import UnknownClassError
from modelops.formats.pieces import is_named_as_a_shard, require_values
from modelops.pipeline.choice import choose_entry
from modelops.pipeline.plugins import catalogue, container
from modelops.pipeline.resolve import Origin, RefLike, resolve
from modelops.pipeline.sidecars import matches_any, neighbours
from modelops.registry.store import Store
from modelops.registry.versions import Version
from modelops.storage.files import Files
from modelops.storage.location import OpenFile

Purpose: TypeAlias = Literal["look", "use", "import"]
"""Why a source is opened. To use or import it, it must be a whole model. What is stored can always be looked at."""


@dataclass(frozen=True)
class Source:
    """One checkpoint among an origin's files."""

    origin: Origin
    entry: str
    """The path of its file among them."""
    drop_unknown: bool
    keep_classes: tuple[str, ...] = ()
    """The patterns that this command was given. The names that a version records are kept as well."""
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
        return cls(origin, choose_entry(origin, file, purpose != "look"), drop_unknown, keep_classes, purpose)

    @property
    def label(self) -> str:
        return self.origin.label

    @property
    def file(self) -> str | None:
        """Its path within its folder, or None for a lone file."""
        return self.entry if self.origin.files.is_folder else None

    @property
    def opened(self) -> OpenFile:
        return self.origin.files.open(self.entry)

    @property
    def packing(self) -> Packing:
        return self._read[1]

    @cached_property
    def checkpoint(self) -> Checkpoint:
        return replace(self._read[0], sidecars=self.sidecars)

    @cached_property
    def sidecars(self) -> dict[str, bytes]:
        files, folder = self.origin.files, self.origin.folder
        if folder is not None:
            paths = {posixpath.basename(path): path for path in folder.flavour.sidecars}
        else:
            nearby, patterns = neighbours(files.paths, self.entry), self._read[0].layout.sidecars
            paths = {name: path for name, path in nearby.items() if matches_any(name, patterns)}
            paths |= self.found_by_contents
        return {name: files.location(path).read_bytes(limits.MAX_SIDECAR_BYTES) for name, path in paths.items()}

    @cached_property
    def found_by_contents(self) -> dict[str, str]:
        """The paths, by name, of the sidecars that a plain folder brings for what they hold, whatever their names."""
        files, layout, most = self.origin.files, self._read[0].layout, limits.MAX_SIDECAR_BYTES
        if self.origin.folder is not None or layout.find_sidecars is None:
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
        files, packing = self.origin.files, Packing(self.entry)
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
        """No flag is to be offered for a file that would then be refused as a piece of a model."""
        try:
            known, _ = read_packed(self.origin.files, Packing(self.entry), replace(self.policy, drop_unknown=True))
        except InputError:
            return
        require_values(known, self.label)

    def _doubts(self, checkpoint: Checkpoint) -> Iterator[Note]:
        if is_named_as_a_shard(self.entry):
            yield warning(f"{posixpath.basename(self.entry)} is named as one shard of several. Only it was read.")
        for pattern in self.keep_classes:
            if not any(fnmatchcase(name, pattern) for name in checkpoint.reading.kept_classes):
                yield warning(f"Nothing was kept for the class pattern '{pattern}'.")

    @property
    def recorded_layout(self) -> str | None:
        return self.origin.stored.flavour.layout if self.origin.stored else None

    @property
    def layout(self) -> str:
        recorded = self.recorded_layout
        return recorded if recorded and recorded in catalogue().layouts else self.checkpoint.layout.name

    @property
    def identity(self) -> str:
        """The cheapest name for its exact contents."""
        if digest := self.origin.recorded_digest:
            return f"digest:{digest}"
        return self.opened.identity or f"sha256:{self.file_sha256}"

    @property
    def file_sha256(self) -> str:
        return self.origin.files.sha256(self.entry)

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

    def flavour_warnings(self) -> list[Note]:
        flavours = some(self.origin.other_flavours)
        text = f"{self.label} was logged with the MLflow flavour {flavours}. The result holds its weights, without it."
        return [warning(text)] if flavours else []


def read_packed(files: Files, packing: Packing, policy: ClassPolicy) -> tuple[Checkpoint, Packing]:
    """A checkpoint without its sidecars, with its layout detected."""
    checkpoint, packing = container().read(files, packing, policy)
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
        yield Source.pick(origin, file, drop_unknown, class_patterns(keep_classes), purpose)
