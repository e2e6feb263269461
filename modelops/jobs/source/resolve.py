"""From a ref to the files that it names, and to what is known of where they come from."""

import os
import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

from modelops.base.errors import CheckError, InputError, listed
from modelops.base.refs import ArtifactRef, FileRef, VersionRef, parse_ref
from modelops.base.text import some, suggest
from modelops.formats.containers.mlmodel import FLAVOUR, read_flavours
from modelops.records.route import Route
from modelops.registry.artifacts.locate import artifact_location, resolve_uri, version_uri
from modelops.registry.artifacts.version_files import VersionFiles, files_at, has_our_records
from modelops.registry.client import tags
from modelops.registry.client.store import Store
from modelops.registry.client.versions import Version, get_version
from modelops.storage.files import Files
from modelops.storage.locate import locate
from modelops.storage.location import Location

RefLike: TypeAlias = str | os.PathLike[str]


@dataclass(frozen=True)
class Origin:
    """What a ref names. Its files are listed when first needed; `close` closes those that were opened."""

    root: Location
    version: Version | None = None
    pinned: str | None = None
    """The name by which MLflow knows the files, such as `jasper@v1`. None for a plain path or URL."""
    is_held: bool = False
    """Whether a folder is held to the records in it, as a registry version always is."""

    @property
    def ref(self) -> str:
        """The name that lineage records for this origin. It never holds credentials."""
        return self.pinned or self.root.uri

    @property
    def label(self) -> str:
        """The name that messages use for this origin."""
        return self.pinned or str(self.root)

    @cached_property
    def files(self) -> Files:
        return files_at(self.root)

    @cached_property
    def folder(self) -> VersionFiles | None:
        """The MLflow model that the files make up, if modelops wrote them."""
        version_tags = self.version.tags if self.version else {}
        if not (self.is_held or tags.JOB in version_tags or FLAVOUR in self.flavours):
            return None
        route = Route.from_json(version_tags.get(tags.COPY_OF), f"the tag {tags.COPY_OF} of {self.label}")
        return VersionFiles(self.files, version_tags.get(tags.MANIFEST), route)

    @cached_property
    def is_version_folder(self) -> bool:
        """Whether these are a version's files outside a registry, such as `copy --output` writes."""
        return self.version is None and (has_our_records(self.files) or self.folder is not None)

    def as_stored(self) -> "Origin":
        """A new origin of the same files which, if they are a version's folder, are held to its records."""
        return replace(self, is_held=self.is_version_folder)

    @property
    def stored(self) -> VersionFiles | None:
        """`folder` if the origin is a registry version or `is_held`, else None.

        Any other folder may have been edited since it was written.
        """
        return self.folder if self.version or self.is_held else None

    @property
    def has_records(self) -> bool:
        """Whether there is a `stored`. The tags answer first, so that a version whose files are gone counts too."""
        return (self.version is not None and self.version.has_our_tags) or self.stored is not None

    @property
    def recorded_digest(self) -> str | None:
        if self.stored is None:
            return None
        return (self.version.tags.get(tags.DIGEST) if self.version else None) or self.stored.flavour.digest

    @cached_property
    def kept_classes(self) -> tuple[str, ...]:
        """The classes that this version's record says to keep. A plain folder's record is not trusted for this."""
        try:
            return self.stored.record.kept_classes if self.stored else ()
        except CheckError:  # a damaged record grants nothing, and `verify` reports it
            return ()

    @property
    def other_flavours(self) -> list[str]:
        """The MLflow flavours that the model had before modelops added its own."""
        is_all_ours = self.folder is not None and self.folder.flavour.folder != "."
        return [] if is_all_ours else [str(name) for name in self.flavours if name != FLAVOUR]

    @cached_property
    def flavours(self) -> Mapping[str, Any]:
        return read_flavours(self.files)

    def pick(self, file: str | None, paths: Sequence[str], usual: Sequence[str], kind: str) -> str:
        """The one of `paths` that `file` names, in full or by its last part, or else the only `usual` one."""
        if not self.files.is_folder:
            if file not in (None, self.root.name):
                raise InputError(f"{self.label} is a single file, so there is no '{file}' in it.", "leave --file out.")
            return self.root.name
        if file is not None:
            wanted = posixpath.normpath(file)
            found = [wanted] if wanted in paths else [path for path in paths if path.endswith(f"/{wanted}")]
            if not found:
                raise InputError(f"{self.label} has no file '{file}'.", suggest(file, usual or paths))
        elif not (found := list(usual or (paths if len(paths) == 1 else ()))):
            raise InputError(
                f"{self.label} holds no {kind}; it has {some(paths, 12) or 'no files'}.",
                f"if one of its files is a {kind} with an unusual name, pick it with --file.",
            )
        if len(found) > 1:
            raise InputError(listed(f"{self.label} holds several {kind}s", found, 50), "pick one with --file NAME.")
        return found[0]

    def close(self) -> None:
        if "files" in vars(self):
            self.files.close()


def resolve(store: Store, ref: RefLike | Version) -> Origin:
    """Pin `ref`, and find its storage. No file is touched."""
    parsed = ref if isinstance(ref, Version) else parse_ref(ref)
    if isinstance(parsed, FileRef):
        return Origin(locate(parsed.uri, store.fence))
    if isinstance(parsed, ArtifactRef):
        return Origin(artifact_location(store, resolve_uri(store, parsed.uri)), None, parsed.uri)
    version = parsed if isinstance(parsed, Version) else get_version(store, parsed)
    return Origin(artifact_location(store, version_uri(store, version)), version, version.ref)


def resolve_version(store: Store, ref: RefLike, purpose: str) -> Version:
    """Look up a ref that must name a registry version. `purpose`, such as "hold an alias", goes in the error."""
    if not isinstance(parsed := parse_ref(ref), VersionRef):
        raise InputError(f"{parsed} is not a registry version, so it cannot {purpose}.", "write NAME@v1 or NAME@ALIAS.")
    return get_version(store, parsed)
