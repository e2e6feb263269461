"""The folders that modelops has filled in a store: finding them, checking that it may delete them, and doing so."""

import os
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from modelops.base.errors import MissingError, PermanentError
from modelops.base.text import counted
from modelops.registry.artifacts.locate import artifact_location
from modelops.registry.client import tags
from modelops.registry.client.owners import is_alive
from modelops.registry.client.servers import is_http
from modelops.registry.client.store import Store
from modelops.registry.client.versions import paged
from modelops.registry.publish.attempts import DAY_MS, was_made_here
from modelops.registry.runs import Run, search_runs
from modelops.storage.local import LocalLocation, os_errors
from modelops.storage.location import Location

_DATABASE_SUFFIXES = (".db", ".sqlite", ".sqlite3")
_USES = """
    SELECT 1 FROM model_versions WHERE current_stage != 'Deleted_Internal'
    AND (run_id = :run OR source LIKE :folder OR storage_location LIKE :folder)
"""


@dataclass(frozen=True)
class Holding:
    """A logged model that a run of ours made, or the files of an export that did not finish."""

    run: Run
    is_run_deleted: bool
    model_id: str | None
    uri: str
    changed: int
    """When the logged model or its run last changed, in milliseconds since 1970."""

    @property
    def ids(self) -> list[str]:
        return [self.run.id, *filter(None, [self.model_id])]

    @property
    def made(self) -> tuple[str, str] | None:
        """The id and the ref of the version that this was registered as, or None."""
        version_id, _, ref = self.run.tags.get(tags.MADE, "").partition(" ")
        return (version_id, ref) if ref else None

    @cached_property
    def folder(self) -> Location:
        return artifact_location(self.run.store, self.uri)

    def file_sizes(self) -> list[int]:
        with suppress(MissingError):
            return list((self.folder.files() or {}).values())
        return []


def find_holdings(store: Store) -> tuple[list[Holding], list[Run]]:
    """List the holdings of all experiments, deleted ones too, oldest first, and the runs that may still be running."""
    with store.client("search the runs") as client:
        from mlflow.entities import ViewType

        experiments = paged(lambda token: client.search_experiments(ViewType.ALL, page_token=token))
        ids, condition = [experiment.experiment_id for experiment in experiments], f"tags.`{tags.WORK}` != ''"
        order = ["attributes.start_time ASC"]
        pages = paged(lambda token: client.search_runs(ids, condition, ViewType.ALL, 1000, order, token))
        runs = {run.info.run_id: run for run in pages} if ids else {}
        used = sorted({run.info.experiment_id for run in runs.values()})
        models = list(paged(lambda token: client.search_logged_models(used, page_token=token))) if used else []
    # A run of ours logs one model, before anyone else can know of the run.
    newest_first = sorted(filter(_looks_ours, models), key=lambda model: -model.creation_timestamp)
    own_models = {model.source_run_id: model for model in newest_first}
    holdings, running = [], []
    for found in runs.values():
        run, is_deleted = Run.of(store, found), found.info.lifecycle_stage != "active"
        changed = max(run.started or 0, found.info.end_time or 0)
        if tags.EXPORT not in run.tags and (model := own_models.get(run.id)):
            changed = max(changed, model.last_updated_timestamp)
            holdings.append(Holding(run, is_deleted, model.model_id, model.artifact_location, changed))
        elif tags.EXPORT in run.tags and not is_deleted and not _has_won(run):
            holdings.append(Holding(run, is_deleted, None, run.artifact_uri, changed))
        if _may_be_running(run):
            running.append(run)
    return holdings, running


def _looks_ours(model: Any) -> bool:
    """Whether modelops logged this model.

    `log_model` in one of our runs would copy the same params, but it also tags the model with its program's name.
    """
    return {"parent", "steps"} <= model.params.keys() and "mlflow.source.name" not in model.tags


def _has_won(export: Run) -> bool:
    """Whether an export finished or was elected.

    If elected, it is its job's result even if its run was cut short or has been reopened.
    """
    return export.status == "FINISHED" or (export.id in export.params.values() and tags.DISCARDED not in export.tags)


def _may_be_running(run: Run) -> bool:
    """Whether the run's process may be alive.

    KILLED proves nothing, since a rerun on another machine sets that status without knowing.
    """
    if run.status in ("FINISHED", "FAILED"):
        return False
    alive = is_alive(run.tags.get(tags.OWNER, ""))
    return time.time() * 1000 - run.started < DAY_MS if alive is None else alive


def why_busy(holding: Holding, running: Sequence[Run]) -> str | None:
    """Why a running job may still need the holding, or None."""
    names = [*holding.ids, *(holding.made[:1] if holding.made else ())]
    for run in running:
        if run.id == holding.run.id:
            is_local = is_alive(run.tags.get(tags.OWNER, ""))
            return "its job is running." if is_local else "its job may be running on another machine."
        parents = " ".join(
            f"{key} {value}" for key, value in run.tags.items() if key.startswith((tags.PARENT, tags.OTHER_PARENT))
        )
        if any(name in parents for name in names):
            return f"the job of run {run.id} is reading it."
    return None


def why_not_here(holding: Holding, registries: Sequence[Store]) -> str | None:
    """Why the holding's files may belong to another store, or cannot be reached from this one, or None."""
    run, store = holding.run, holding.run.store
    if (registry := run.tags.get(tags.REGISTRY)) and registry not in map(repr, registries):
        return f"it was registered in {registry}; set MLFLOW_REGISTRY_URI to that."
    if (database := run.tags.get(tags.DATABASE)) and not was_made_here(run):
        return f"it was made in {database}; run gc straight on that."
    if holding.uri.startswith("mlflow-artifacts:/") and not is_http(store.tracking_uri):
        return "its files are behind the server's proxy; run gc through that server."
    if not was_made_here(run):
        return "it does not record its database, and this may be a copy; run gc through a server on the original."
    folder = holding.folder
    path = os.path.realpath(folder.path) if isinstance(folder, LocalLocation) else folder.uri.rstrip("/")
    if not path.endswith(f"/{holding.ids[-1]}/artifacts"):
        return f"its files are in {path}, which is not the folder that MLflow made for them."
    if isinstance(folder, LocalLocation):
        if not Path(path).parents[1].is_dir():
            return f"{Path(path).parents[1]} is not on this machine; run gc where it is."
        # A copy in the original's folder has the same `mlruns` beside it, and a server does not say what it serves.
        homes = [parent.parent for parent in folder.path.parents if parent.name == "mlruns" and database is None]
        if twin := next((found for home in homes for found in _databases_using(holding, home)), None):
            return f"it does not record its database, and {twin} may use it; if that is a copy, move it elsewhere."
    return None


def _databases_using(holding: Holding, folder: Path) -> Iterator[Path]:
    """The other SQLite stores in `folder` with a version that uses the holding.

    They are read with plain SQL, because MLflow's client could migrate a database that it opens.
    """
    own = holding.run.store.database
    with os_errors("read", folder):
        paths = [path for path in sorted(folder.iterdir()) if path.is_file() and not (own and path.samefile(own))]
    # SQLite's own side files are not opened, since closing one would drop the locks that this process has on it.
    for path in (path for path in paths if not path.name.endswith(("-wal", "-shm", "-journal"))):
        try:
            with closing(sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True)) as other:
                is_used = other.execute(_USES, {"run": holding.run.id, "folder": f"%{holding.ids[-1]}%"}).fetchone()
        except sqlite3.Error as error:
            if error.sqlite_errorname == "SQLITE_CANTOPEN":
                is_used = path.suffix in _DATABASE_SUFFIXES
            else:  # unless this is not an MLflow database at all, assume that it uses the holding
                is_used = error.sqlite_errorname != "SQLITE_NOTADB" and "no such table" not in str(error)
        if is_used:
            yield path


def withdraw_export(export: Run) -> bool:
    """Take an unfinished export out of its job's election.

    Returns False if a rerun has elected it or may be doing so.
    """
    export.log({}, run_tags={tags.DISCARDED: "true"})
    # A rerun that read the run before that tag is either still running, or has finished the run by now.
    rivals = search_runs(export.store, f"tags.`{tags.JOB}` = '{export.tags[tags.JOB]}'", everywhere=True)
    now = Run.find(export.store, export.id)
    if now is not None and now.status == "FINISHED":
        with export.store.client("untag the run") as client:
            client.delete_tag(export.id, tags.DISCARDED)
        return False
    return not any(map(_may_be_running, rivals))


def delete_holding(holding: Holding) -> None:
    """Delete a holding's files and logged model, but keep its run and report.

    The logged model goes last, so that a rerun finds whatever is left.
    """
    run = holding.run
    holding.folder.remove()
    if left := holding.file_sizes():
        raise PermanentError(f"{holding.folder} still has {counted(len(left), 'file')} after it was deleted.")
    if run.status == "RUNNING" and not holding.is_run_deleted and holding.made is None:
        run.end("KILLED")
    if holding.model_id is not None:
        with run.store.client("delete the logged model") as client:
            client.delete_logged_model(holding.model_id)
