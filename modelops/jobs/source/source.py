"""The checkpoint that a job reads. Nothing is opened until it is needed, so a rerun is recognised without reading."""

import glob
import logging
import posixpath
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Literal, TypeAlias

from modelops.base.errors import CheckError, InputError, listed
from modelops.base.refs import VersionRef, parse_ref
from modelops.base.text import ended, refuse_pointer, some
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.findings import Check, Finding, Note, warning
from modelops.checkpoint.reading import ClassPolicy, class_patterns
from modelops.engine.catalogue import Catalogue
from modelops.formats.containers.container import Container, Decoder
from modelops.formats.containers.family_files import named_for
from modelops.formats.containers.finding import stands_for_a_folder, visible
from modelops.formats.containers.pieces import is_named_as_a_shard, require_values
from modelops.formats.pickles.unknown import UnknownClassError
from modelops.jobs.plugins.installed import catalogue
from modelops.jobs.source.choice import choose
from modelops.jobs.source.layouts import identified
from modelops.jobs.source.resolve import Origin, RefLike, resolve
from modelops.records.lineage import Ancestor, Line
from modelops.records.route import Route
from modelops.registry.client import tags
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
    container: Container
    file: str | None
    """The path that was picked within the origin's folder. None for a lone file, and for a whole model folder."""
    prefix: str
    """The path from the top of the origin to the container's files."""
    keep_classes: tuple[str, ...] = ()
    """The `--keep-class` patterns of this command. The classes that a version records are kept as well."""
    purpose: Purpose = "look"
    known: Catalogue = field(default_factory=catalogue)
    told_layout: str | None = None

    @classmethod
    def pick(
        cls,
        origin: Origin,
        file: str | None,
        drop_unknown: bool,
        keep_classes: tuple[str, ...] = (),
        purpose: Purpose = "look",
    ) -> "Source":
        keep = (*keep_classes, *map(glob.escape, origin.kept_classes))
        decoder = Decoder(catalogue(), ClassPolicy(drop_unknown, keep, is_import=purpose == "import"))
        container, picked, prefix = choose(origin, file, decoder, needs_whole_model=purpose != "look")
        if purpose != "look":
            if file is None or stands_for_a_folder(container.entry):
                _refuse_broken_links(container.files, visible(container.files.broken))
            container.require_whole(origin.label)
        return cls(origin, container, picked, prefix, keep_classes, purpose)

    def knowing(self, known: Catalogue, layout: str | None = None) -> "Source":
        """This source, read with a team's own families, and with what `--layout` says of it."""
        return replace(self, known=known, told_layout=layout)

    @property
    def label(self) -> str:
        return self.origin.label

    @property
    def is_part(self) -> bool:
        """Whether `--file` picked this checkpoint out of a larger version, whose recorded digest covers the whole."""
        return (
            self.file is not None and self.origin.stored is not None and self.origin.stored.flavour.folder is not None
        )

    @cached_property
    def checkpoint(self) -> Checkpoint:
        """The checkpoint as it is stored. Unless it is only looked at, a part of a model is refused."""
        return identified(self.known, self._whole(), self.label, self.recorded_layout, self.told_layout)

    def _whole(self) -> Checkpoint:
        container = self.container
        if self.purpose == "look":
            return container.checkpoint
        try:
            checkpoint = container.checkpoint
        except UnknownClassError:
            self._require_values_among_the_known()
            raise
        require_values(checkpoint, self.label)
        files = container.files
        _refuse_broken_links(files, named_for(checkpoint.layout, files.broken, container.entry).values())
        for name, content in container.usable.sidecars.items():
            refuse_pointer(content, f"{name} of {self.label}")
        return checkpoint.with_findings(*self._doubts(checkpoint))

    @property
    def usable(self) -> Checkpoint:
        """The checkpoint as steps and networks need it."""
        stored = self.checkpoint
        return replace(self.container.usable, findings=stored.findings, layout=stored.layout)

    @property
    def newly_kept(self) -> list[str]:
        """The classes that are kept only because this command names them. With none named, nothing is opened."""
        kept = self.checkpoint.reading.kept_classes if self.keep_classes else ()
        return [name for name in kept if name not in self.origin.kept_classes]

    def _require_values_among_the_known(self) -> None:
        """Refuse a piece of a model now, rather than suggest a flag for unknown classes that would not help."""
        decoder = self.container.decoder
        lenient = replace(decoder, policy=replace(decoder.policy, drop_unknown=True))
        try:
            known = replace(self.container, decoder=lenient).checkpoint
        except InputError:
            return
        require_values(known, self.label)

    def _doubts(self, checkpoint: Checkpoint) -> Iterator[Finding]:
        if is_named_as_a_shard(entry := self.container.entry):
            detail = f"{posixpath.basename(entry)} is named as one shard of several. Give the folder with all of them."
            yield Check("the source is a whole model", "failed", detail, "shard")
        for pattern in self.keep_classes if self.purpose != "parent" else ():
            if not any(fnmatchcase(name, pattern) for name in checkpoint.reading.kept_classes):
                yield warning(f"Nothing was kept for the class pattern '{pattern}'.")

    @property
    def recorded_layout(self) -> str | None:
        """The layout that the version is tagged with, by modelops or by anybody else."""
        version, stored = self.origin.version, self.origin.stored
        if version is None or self.is_part:
            return None
        return version.tags.get(tags.LAYOUT) or (stored.flavour.layout if stored else None)

    @property
    def layout(self) -> str:
        stored = None if self.is_part or self.told_layout else self.origin.stored
        is_installed = stored is not None and stored.flavour.layout in catalogue().layouts
        return stored.flavour.layout if stored and is_installed else self.checkpoint.layout.name

    @property
    def identity(self) -> str:
        """A string that identifies the source's exact contents, obtained as cheaply as possible."""
        digest = self.origin.recorded_digest
        return f"digest:{digest}" if digest else self.container.identity()

    def ancestors(self) -> tuple[Ancestor, ...]:
        """This source, then everything that it is known to come from."""
        return self._history[0]

    def lines(self) -> tuple[Line, ...]:
        """The other parents of this source and of its ancestors."""
        return self._history[1]

    @cached_property
    def _history(self) -> tuple[tuple[Ancestor, ...], tuple[Line, ...]]:
        origin, version = self.origin, self.origin.version
        own = Ancestor(origin.ref, self.layout, origin.recorded_digest, version.id if version else None)
        if version is None or origin.stored is None:
            return (own,), ()
        by_mlflow = [Ancestor(str(version.copied_from))] if version.copied_from else []
        (first, *rest), lines = Route((own, *by_mlflow, *origin.stored.route.via)).history(origin.stored.record)
        return (replace(own, made_by=first.made_by), *rest), lines

    def warnings(self) -> list[Note]:
        """Warnings about what every result of this source will lack: files left behind, or MLflow flavours."""
        said, container = [], self.container
        if container.left_behind:
            said.append(f"The model does not use these, so they were left behind: {some(container.left_behind, 30)}.")
        if lost := some(name for name in self.origin.other_flavours if name not in container.flavours):
            said.append(
                f"{self.label} was logged with the MLflow flavour {lost}. The result holds its weights, without it."
            )
        return list(map(warning, said))


def _refuse_broken_links(files: Files, paths: Iterable[str]) -> None:
    if links := list(paths):
        raise InputError(
            f"{files.root} has links to files that are not there: {some(links)}.",
            "copy or download the whole folder, or remove those links.",
        )


def _refuse_altered_folder(origin: Origin) -> None:
    """Hold a version's folder against its file table. The tensors are checked once they have been read."""
    with closing(origin.as_stored()) as held:
        if held.stored and (problems := held.stored.problems()):
            raise CheckError(
                listed(f"{origin.label} does not match its manifest", map(ended, problems)),
                "fetch the folder again. If you meant to change it, import the checkpoint that is in it.",
            )


def purpose_to_show(ref: RefLike) -> Purpose:
    """A version can always be inspected and pulled unchanged, even if it holds only a piece of a model."""
    return "look" if isinstance(parse_ref(ref), VersionRef) else "use"


def kept_classes(sources: Iterable[Source]) -> tuple[str, ...]:
    return tuple(sorted({name for source in sources for name in source.checkpoint.reading.kept_classes}))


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
        if purpose == "import" and origin.is_version_folder:
            _refuse_altered_folder(origin)
        yield Source.pick(origin, file, drop_unknown, class_patterns(keep_classes), purpose)
