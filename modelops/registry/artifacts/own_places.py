"""The registry's own artifact locations, as opposed to places that somebody has merely told it about.

Whoever can register a version can also create an experiment at any location, so an experiment's location proves
nothing. A run's or logged model's folder does: its path ends in an id that MLflow drew at random.
"""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from urllib.parse import unquote, urlsplit

from modelops.registry.artifacts.locate import version_uri
from modelops.registry.client.failures import DeniedError, NotFoundError
from modelops.registry.client.servers import is_http
from modelops.registry.client.store import Store
from modelops.registry.client.versions import Version
from modelops.storage.fence import Fence

_ID_FOLDER = re.compile(r"/((?:m-)?[0-9a-f]{32})/artifacts(?=/|$)")
_BUCKET_SCHEMES = ("s3", "gs")
OWN_EXPERIMENT_HINT = "set MLFLOW_EXPERIMENT_NAME to a new name, and new files go beside this database."


def fenced_to_source(store: Store, version: Version, allowed: Sequence[str]) -> Store:
    """A store that may read only `allowed`, the registry's artifact roots and the version's own folder.

    Whoever registered `version` chose where it points, so its source is not trusted.
    """
    prefixes, places = [*allowed, *artifact_roots(store)], {}
    with suppress(NotFoundError, DeniedError):  # reading the version will report it
        places[version.id] = uri = version_uri(store, version)
        if not Fence(prefixes).allows(uri):
            prefixes += filter(None, [_own_folder_at(store, version, uri)])
    return store.within(prefixes, places)


def widened_to_results(store: Store) -> Store:
    """A fenced store that also reaches the place where the job writes its result."""
    return store.within([*(store.fence.prefixes or ()), str(store.experiment.location)])


def widened_to(store: Store, result: Version) -> Store:
    """A store that also reaches a result that another process made, perhaps in another experiment."""
    with suppress(NotFoundError, DeniedError):
        if store.fence.prefixes is not None and (folder := _own_folder_at(store, result, version_uri(store, result))):
            return store.within([*store.fence.prefixes, folder])
    return store


def artifact_roots(store: Store) -> list[str]:
    """The places that the store's operator chose: its default artifact root, and a server's proxy."""
    roots = []
    if root := default_root(store):
        roots.append(root)
    if database := store.database:
        roots.append(str(database.parent / "mlruns"))
    if is_http(store.tracking_uri):
        roots += ["mlflow-artifacts:/", f"{store.tracking_uri.rstrip('/')}/api/2.0/mlflow-artifacts/artifacts"]
    return roots


def default_root(store: Store) -> str | None:
    """Where the store puts an experiment that names no location, if MLflow's first experiment may be read."""
    with suppress(NotFoundError, DeniedError), store.client("find the default artifact root") as client:
        location = str(client.get_experiment("0").artifact_location)
        return location.removesuffix("0") if location.endswith("/0") else None
    return None


def future_location(store: Store) -> str | None:
    """The experiment's location, or the root that it will be created under, found without creating it."""
    if location := store.planned_experiment().location:
        return location
    database = store.database
    return default_root(store) if database is None else (database.parent / "mlruns").as_uri()


def _own_folder_at(store: Store, version: Version, uri: str) -> str | None:
    """The folder of the run or logged model that holds the version's files, if that is on a disk or in a bucket."""
    if not (ids := _ID_FOLDER.findall(uri)):
        return None
    with store.client(f"find the files of {version.ref}") as client:
        if ids[0].startswith("m-"):
            folder = str(client.get_logged_model(ids[0]).artifact_location)
        else:
            folder = str(client.get_run(ids[0]).info.artifact_uri)
    return folder if _real_path(folder).endswith(f"/{ids[0]}/artifacts") else None


def _real_path(uri: str) -> str:
    """The path in a local or bucket URI, with local links resolved.

    Empty for other URLs, whose host could be anything.
    """
    with suppress(ValueError):
        url = urlsplit(uri)
        if url.scheme in ("", "file"):
            return os.path.realpath(unquote(url.path) if url.scheme else uri)
        if url.scheme in _BUCKET_SCHEMES:
            return url.path
    return ""


def borrowed_location(store: Store) -> str | None:
    """A warning if this SQLite store writes into another folder's `mlruns`, as a copied or moved one does.

    Else None.
    """
    if store.database is None or (location := future_location(store)) is None:
        return None
    found = (
        re.fullmatch(r"(.*)/mlruns/(modelops|[0-9]+)", _real_path(location))
        if location.startswith(("file:", "/"))
        else None
    )
    if found is None or os.path.realpath(store.database.parent / "mlruns") == f"{found[1]}/mlruns":
        return None
    return (
        f"This store is in {store.database.parent}, but its files go to {found[0]}. MLflow records absolute paths, "
        "so a store that was copied or moved goes on using the original's folder."
    )
