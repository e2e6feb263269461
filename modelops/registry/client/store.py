"""Finding the MLflow store, and connecting to it."""

from __future__ import annotations

import copy
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING
from urllib.parse import unquote

from modelops.base.errors import ModelopsError, StoreError
from modelops.base.text import without_credentials
from modelops.registry.client import servers
from modelops.registry.client.experiments import Experiment, Experiments
from modelops.registry.client.failures import NotFoundError as NotFoundError
from modelops.registry.client.failures import explain
from modelops.registry.client.provenance import user
from modelops.storage.atomic import move_into_place
from modelops.storage.fence import NO_FENCE, Fence
from modelops.storage.local import os_errors
from modelops.storage.scratch import locked, scratch_folder

if TYPE_CHECKING:
    from mlflow import MlflowClient
    from mlflow.tracking._model_registry.client import ModelRegistryClient


@dataclass(frozen=True)
class Store:
    """An MLflow store. Nothing is imported, opened or created until it is used."""

    tracking_uri: str
    registry_uri: str
    fence: Fence
    """The places whose files may be reached through this store."""
    places: Mapping[str, str] = field(default_factory=dict, compare=False)
    """The storage URIs of the versions that the fence was built for, by id, to save looking them up again."""

    @classmethod
    def at(cls, tracking_uri: str | None = None, folder: str | None = None) -> Store:
        """The store at `tracking_uri`, else the environment's, else `mlflow.db`. A path starts at `folder`, or here."""
        tracking = _absolute(tracking_uri or os.environ.get("MLFLOW_TRACKING_URI") or "sqlite:///mlflow.db", folder)
        registry = None if tracking_uri else os.environ.get("MLFLOW_REGISTRY_URI")
        return cls(tracking, _absolute(registry, folder) if registry else tracking, NO_FENCE)

    def within(self, prefixes: Sequence[str], places: Mapping[str, str] | None = None) -> Store:
        """The same store and connection, for a job that may read only below these paths and URIs."""
        fenced = copy.copy(self)
        object.__setattr__(fenced, "fence", Fence(tuple(prefixes)))
        object.__setattr__(fenced, "places", places or {})
        return fenced

    def __repr__(self) -> str:
        return without_credentials(self.registry_uri)

    @property
    def is_server(self) -> bool:
        return servers.is_server(self.registry_uri)

    @property
    def database(self) -> Path | None:
        """The file of a SQLite store."""
        return sqlite_path(self.tracking_uri)

    @property
    def exists(self) -> bool:
        return not self._missing_files()

    def create(self) -> None:
        """Make the SQLite files that are missing. Only commands that write call this."""
        for path in self._missing_files():
            with os_errors("create", path):
                path.parent.mkdir(parents=True, exist_ok=True)
                # MLflow's migrations break when run twice at once or cut short, hence the lock and the rename.
                with locked(path.parent), scratch_folder(path.parent) as folder:
                    if path in self._missing_files():
                        with self._errors("create the store"):
                            _create_database(folder / path.name, path.parent / "mlruns")
                        move_into_place(folder / path.name, path, overwrite=True)

    @contextmanager
    def client(self, action: str, right: str | None = None) -> Iterator[MlflowClient]:
        """The client, for calls that `action` describes, such as "create the run". A refusal names the `right`."""
        with self._errors(action, right):
            yield self._client

    @contextmanager
    def registry(self, action: str, right: str | None = None) -> Iterator[ModelRegistryClient]:
        """Like `client`, but yields the lower-level registry client that `registry_of` returns."""
        with self.client(action, right) as client:
            yield registry_of(client)

    def upsert(self, action: str, write: Callable[[MlflowClient], object], right: str | None = None) -> None:
        """Make an idempotent write, with one retry.

        MLflow checks and then inserts, so one of two concurrent writes can fail.
        """
        try:
            with self.client(action, right) as client:
                write(client)
        except StoreError as error:
            if not error.retryable:
                raise
            with self.client(action, right) as client:
                write(client)

    @property
    def experiments(self) -> Experiments:
        login = servers.login_name(self.tracking_uri) or user()
        # An id means nothing in another store than its own, and `mlflow.set_experiment` leaves one in the environment.
        is_usual_store = _absolute(os.environ.get("MLFLOW_TRACKING_URI") or self.tracking_uri) == self.tracking_uri
        wanted_id = os.environ.get("MLFLOW_EXPERIMENT_ID", "").strip() if is_usual_store else None
        # Left to MLflow, a SQLite store's artifacts would go under whichever folder is current.
        location = None if self.database is None else (self.database.parent / "mlruns" / "modelops").as_uri()
        return Experiments(self.client, login, servers.is_http(self.tracking_uri), wanted_id, location)

    @cached_property
    def experiment(self) -> Experiment:
        """The experiment that runs go to, which is created if need be."""
        return self.experiments.find_or_create()

    def planned_experiment(self) -> Experiment:
        """The experiment that runs would go to, without creating it."""
        return self.experiment if "experiment" in vars(self) else self.experiments.find()

    @property
    def experiment_id(self) -> str:
        return str(self.experiment.id)

    @cached_property
    def _client(self) -> MlflowClient:
        servers.require_supported(self.registry_uri)
        servers.require_supported(self.tracking_uri)
        if missing := self._missing_files():
            raise NotFoundError(
                f"there is no MLflow store at {missing[0]}.",
                "set MLFLOW_TRACKING_URI or --tracking-uri, or start a store with `modelops import`.",
            )
        for uri in {self.tracking_uri, self.registry_uri}:
            servers.require_reachable(uri)
        from mlflow import MlflowClient

        return MlflowClient(self.tracking_uri, self.registry_uri)

    def _missing_files(self) -> list[Path]:
        paths = filter(None, map(sqlite_path, dict.fromkeys((self.tracking_uri, self.registry_uri))))
        return [path for path in paths if not path.is_file() or not path.stat().st_size]

    @contextmanager
    def _errors(self, action: str, right: str | None = None) -> Iterator[None]:
        try:
            yield
        except ModelopsError:
            raise
        except Exception as error:  # MLflow lets errors of SQLAlchemy, requests and the system through
            if type(error).__module__ == "builtins" and not isinstance(error, OSError | ImportError):
                raise  # a TypeError or the like is a bug, which no retry mends
            raise explain(error, action, repr(self), servers.login_name(self.registry_uri), right) from error


def registry_of(client: MlflowClient) -> ModelRegistryClient:
    """The client's lower layer, which does not hide prompts, and so need not load a whole model for each call."""
    registry: ModelRegistryClient = client._get_registry_client()
    return registry


def import_mlflow() -> None:
    """Import MLflow before starting threads, since threads that import it at once can see it half initialised."""
    import mlflow  # noqa: F401


def _forget_connections() -> None:
    """MLflow keeps a pool of connections for each database, which a forked child must not share with its parent."""
    for kind in ("tracking", "model_registry"):
        store_class = getattr(sys.modules.get(f"mlflow.store.{kind}.sqlalchemy_store"), "SqlAlchemyStore", None)
        for engine in getattr(store_class, "_engine_map", {}).values():
            engine.dispose(close=False)


os.register_at_fork(after_in_child=_forget_connections)


def sqlite_path(uri: str) -> Path | None:
    return Path(unquote(uri.removeprefix("sqlite:///").partition("?")[0])) if uri.startswith("sqlite:///") else None


def _absolute(uri: str, folder: str | None = None) -> str:
    # MLflow caches stores by URI, so a relative one would keep its meaning after a change of folder.
    uri = uri.strip()
    if not uri.startswith("sqlite:///") or uri.startswith("sqlite:////"):
        return uri
    return f"{_sqlite_uri(folder or os.getcwd())}/{uri.removeprefix('sqlite:///')}"


def _sqlite_uri(path: str | Path) -> str:
    return "sqlite:///" + str(path).replace("%", "%25").replace("?", "%3F")


def _create_database(path: Path, artifacts: Path) -> None:
    from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

    SqlAlchemyStore(_sqlite_uri(path), artifacts.as_uri()).engine.dispose()
