"""Finding the versions that refer to a stored folder. In case of doubt, a version counts as referring to it.

A folder's path holds an id that MLflow drew at random. Searching for that id finds references to the folder or to
anything in it, under any scheme, host or mount point. Only a source above the folder has to be compared as a path.
"""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote, urlsplit

from modelops.base.errors import PermanentError, StoreError
from modelops.base.text import some
from modelops.registry.client.census import Census
from modelops.registry.client.failures import NotFoundError
from modelops.registry.client.store import Store
from modelops.registry.client.versions import Version, download_uri
from modelops.storage.fence import authority

_ID = re.compile(r"(?<![0-9a-f])[0-9a-f]{32}(?![0-9a-f])")
_PROXY = re.compile(r"(?:mlflow-artifacts:(?://[^/]*)?|https?://.*?/mlflow-artifacts/artifacts)(/.*)?", re.I)
_MAX_LISTINGS = 6


def registries_of(store: Store) -> list[Store]:
    """One `Store` for each registry that is known to be used with this store, starting with its own."""
    # --tracking-uri overrides MLFLOW_REGISTRY_URI, which must not make that registry's versions look deleted.
    named = [Store.at().registry_uri] if os.environ.get("MLFLOW_REGISTRY_URI") else []
    others = [uri for uri in dict.fromkeys([store.tracking_uri, *named]) if uri != store.registry_uri]
    return [store, *(replace(store, registry_uri=uri) for uri in others)]


class References:
    """What the versions of some registries refer to. A version that has been seen once counts from then on."""

    def __init__(self, registries: Sequence[Store], *, is_partial: bool) -> None:
        self.hidden: dict[str, None] = {}
        """The refs of the versions that exist although the search left them out, in order."""
        self._censuses = [Census(registry) for registry in registries]
        self._is_partial = is_partial
        """Whether some versions may be hidden anyway.

        If so, being unable to follow a version's source is not an error.
        """
        self._seen: set[Hashable] = set()
        self._versions: defaultdict[Hashable, list[Version]] = defaultdict(list)
        self.pages: defaultdict[str, list[Version]] = defaultdict(list)
        """For a run's id, the versions whose pages link to it. Such a link is no reference to its files."""

    def to(self, folder: str, ids: Iterable[str]) -> list[Version]:
        """The versions that name one of these runs or logged models, or whose source holds the folder."""
        marks = [*(name.removeprefix("m-") for name in ids), *_place_and_parents(folder)]
        return list({version.ref: version for mark in marks for version in self._versions.get(mark, ())}.values())

    def read(self) -> None:
        """List and index every version."""
        for census in self._censuses:
            self._read(census)

    def catch_up(self) -> None:
        """Index the versions made since `read`. If there are none, this costs three requests for each registry."""
        for census in self._censuses:
            if any(_key(census.store, version) not in self._seen for version in census.newest()):
                self._read(census)

    def _read(self, census: Census) -> None:
        """List a registry's versions until a listing has lost none of the previous one's, and check it for gaps.

        Pages are offsets, so a deletion between two pages hides another version. The next listing reveals that
        deletion.
        """
        registry = census.store
        earlier: set[Hashable] | None = None
        for _ in range(_MAX_LISTINGS):
            versions = census.search()
            unknown = [version.ref for version in versions if not self._learn(registry, version)]
            listed = {_key(registry, version) for version in versions}
            if earlier is not None and earlier <= listed and not unknown:
                for version in census.missing_from(versions):
                    self.hidden[version.ref] = None
                    self._learn(registry, version)
                return
            earlier = listed
        if unknown:
            raise PermanentError(f"{registry!r} lists {some(unknown)}, but does not say where the files are.")
        raise StoreError(
            f"versions in {registry!r} were deleted or renamed each time that they were listed.",
            "run it again when that has stopped.",
        )

    def _learn(self, registry: Store, version: Version) -> bool:
        """Index what a version refers to. Returns False if it has been deleted or renamed since it was listed."""
        if _key(registry, version) in self._seen:
            return True
        uris = [version.source]
        try:
            uris += _behind(registry, version)
        except (NotFoundError, PermanentError) as error:
            if not self._is_partial:
                if isinstance(error, PermanentError):
                    raise
                return False
        uris += [target for uri in uris for path in _local_paths(uri) for target in _link_targets(path)]
        ids = {found for text in (*uris, version.run_id or "") for found in _ID.findall(_decoded(text).lower())}
        for mark in {*ids, *(place for uri in uris for place in _places(uri))}:
            self._versions[mark].append(version)
        for run_id in set(_ID.findall(version.description)):
            self.pages[run_id].append(version)
        self._seen.add(_key(registry, version))
        return True


def _key(registry: Store, version: Version) -> Hashable:
    return registry.registry_uri, version.name, version.id


def _behind(registry: Store, version: Version) -> list[str]:
    """The URIs that a `models:` or `runs:` source leads to."""
    uri = version.source.strip()
    if uri.lower().startswith("models:"):
        # The registry noted the place when it made the version, so it outlasts a copy's original and that one's name.
        uri = download_uri(registry, version)
    if found := re.fullmatch(r"runs:(?://[^/]*)?/+([0-9a-f]{32})(/.*)?", uri, re.I):
        with suppress(NotFoundError), registry.client(f"find the files of {version.ref}") as client:
            run = client.get_run(found[1].lower())
            # runs:/RUN/NAME can also mean a model that the run has as an output.
            outputs = [output.model_id for output in run.outputs.model_outputs] if run.outputs else []
            return [uri, run.info.artifact_uri + (found[2] or ""), *(f"models:/{model_id}" for model_id in outputs)]
    return [uri]


def _decoded(text: str) -> str:
    while (plainer := unquote(text)) != text:
        text = plainer
    return text


def _local_paths(uri: str) -> set[str]:
    """Each path on this machine that `uri` can be read as."""
    if found := re.fullmatch(r"file:(?://[^/]*)?(.*)", uri, re.I | re.S):
        uri = found[1]
    elif re.match(r"[A-Za-z][\w+.\-]+:", uri):
        return set()
    return {os.path.expanduser(path) for path in (uri, unquote(uri)) if path and "\0" not in path}


def _link_targets(path: str) -> set[str]:
    """Where a path really is, and where the symbolic links below it lead."""
    targets = {os.path.realpath(path)}
    pending, entered = list(targets), set()
    while pending:
        if (folder := pending.pop()) in entered:
            continue
        entered.add(folder)
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                if entry.is_symlink():
                    targets.add(target := os.path.realpath(entry.path))
                    pending.append(target)
                elif entry.is_dir():
                    pending.append(entry.path)
    return targets


def _places(uri: str) -> Iterator[Hashable]:
    """Values that are equal for all spellings of one place."""
    if paths := _local_paths(uri):
        yield from _inodes(paths)
    elif segments := _segments(uri):
        yield segments


def _place_and_parents(uri: str) -> Iterator[Hashable]:
    for path in _local_paths(uri):
        for folder in {Path(path), Path(os.path.realpath(path))}:
            yield from _inodes([folder, *folder.parents])
    segments = _segments(uri)
    yield from (segments[:length] for length in range(1, len(segments) + 1))


def _inodes(paths: Iterable[str | Path]) -> Iterator[Hashable]:
    for path in paths:
        with suppress(OSError):
            status = os.stat(path)
            yield status.st_dev, status.st_ino


def _segments(uri: str) -> tuple[str, ...]:
    """Split a remote URI into its storage and then its folders. Empty for any other URI."""
    if found := _PROXY.fullmatch(uri):
        storage, path = "proxy", found[1] or ""
    else:
        try:
            url = urlsplit(uri)
        except ValueError:
            return ()
        if url.scheme in ("", "file", "models", "runs"):
            return ()
        scheme = "s3" if url.scheme in ("s3a", "s3n") else url.scheme
        storage, path = f"{scheme}://{authority(url)}", url.path
    return storage, *filter(None, posixpath.normpath(f"/{_decoded(path)}").split("/"))
