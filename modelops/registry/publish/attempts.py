"""A run's life as one attempt at a job, whether that makes a version or an export."""

import os
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Literal

from modelops.base.errors import ModelopsError
from modelops.registry.artifacts.locate import artifact_location
from modelops.registry.artifacts.own_places import OWN_EXPERIMENT_HINT, borrowed_location
from modelops.registry.client import tags
from modelops.registry.client.census import every_version
from modelops.registry.client.owners import is_alive, ownership
from modelops.registry.client.store import Store
from modelops.registry.client.versions import Version, versions_from_run
from modelops.registry.pages.refresh import refresh_page
from modelops.registry.runs import Run, search_runs
from modelops.storage.scratch import sweep_scratch

DAY_MS = 24 * 3600 * 1000


@dataclass
class Attempt:
    run: Run
    may_have_won: bool = False
    """Set once the result may have been committed. From then on its files stay, whatever fails."""

    def give_up(self, status: Literal["FAILED", "KILLED"]) -> None:
        """End the run and clean up. What cannot be cleaned up now is left for `tidy_up` after a successful rerun."""
        if not self.may_have_won:
            with suppress(ModelopsError):
                _clear_away(self.run, keep_files=False)
        with suppress(ModelopsError):
            # The run may have been finished by another process, or by a call of ours whose reply was lost.
            if (now := Run.find(self.run.store, self.run.id)) is not None and now.status == "RUNNING":
                self.run.end(status)

    def concede(self) -> None:
        """Give up because another attempt has made the job's result."""
        self.may_have_won = False
        self.give_up("KILLED")


@contextmanager
def attempt(store: Store, name: str, provenance: Mapping[str, str], run_tags: Mapping[str, str]) -> Iterator[Attempt]:
    """A new run, which is given up if the block fails. `run_tags` must hold the job and work tags."""
    with ownership() as owner:
        home = {tags.DATABASE: os.path.realpath(store.database)} if store.database else {}
        home |= {tags.REGISTRY: repr(store)} if store.registry_uri != store.tracking_uri else {}
        own = Attempt(Run.start(store, name, provenance, {**run_tags, **home, tags.OWNER: owner}))
        try:
            yield own
        except BaseException as error:
            own.give_up("FAILED" if isinstance(error, Exception) else "KILLED")
            raise


def tidy_up(store: Store, made: Version | None, work: str, job: str, parents: Iterable[Version | None]) -> list[str]:
    """After a commit, clean up abandoned attempts and refresh the parents' pages.

    It is safe to repeat, so a rerun finishes it. `made` is the job's version, or None for an export. Returns warnings.
    """
    result, warnings = made.ref if made else "The export", list[str]()
    sweep_scratch()
    with chore(result, "look up its experiment", warnings):
        warnings += filter(None, [store.experiment.remark])
        if borrowed := borrowed_location(store):
            warnings.append(f"{borrowed} To keep them apart, {OWN_EXPERIMENT_HINT}")
    with chore(result, "clean up after earlier attempts", warnings):
        _end_abandoned_runs(store, work, job)
    for parent in filter(None, parents):
        with chore(result, f"list it on the page of {parent.ref}", warnings):
            refresh_page(store, parent, made)
    return warnings


def refresh_pages(store: Store, versions: Iterable[Version | None]) -> None:
    """Refresh these versions' pages, ignoring failures: a stale page is not worth an error or a warning."""
    for version in filter(None, versions):
        with suppress(ModelopsError):
            refresh_page(store, version)


@contextmanager
def chore(result: str, action: str, warnings: list[str]) -> Iterator[None]:
    """Turn a `ModelopsError` in the block into a warning, since `result` is complete without this work."""
    try:
        yield
    except ModelopsError as error:
        warnings.append(f"{result} is complete, but modelops could not {action}: {error.message}")


def _end_abandoned_runs(store: Store, work: str, job: str) -> None:
    for listed in search_runs(store, f"tags.`{tags.WORK}` = '{work}' AND attributes.status != 'FINISHED'"):
        alive = is_alive(listed.tags.get(tags.OWNER, ""))
        if alive is None and (listed.status == "FAILED" or time.time() * 1000 - listed.started > DAY_MS):
            alive = False
        # A run on another machine may be alive. If it has this same job key, it has lost the race anyway.
        if alive or (alive is None and listed.tags.get(tags.JOB) != job):
            continue
        # Its process may have finished it and gone between the search and the check for life.
        if (run := Run.find(store, listed.id)) is None or run.status == "FINISHED":
            continue
        has_version = _has_version(run)
        if run.status == "RUNNING":
            run.end("FINISHED" if has_version else "KILLED")
        # After --force, the unforced export is still undecided, and its dead candidates can still be elected.
        may_be_elected = tags.EXPORT in run.tags and job != work and run.tags.get(tags.JOB) == work
        if not has_version and was_made_here(run):
            _clear_away(run, keep_files=alive is None or may_be_elected)


def _has_version(run: Run) -> bool:
    if versions_from_run(run.store, run.id):
        return True
    # The search can hide a version. Ruling that out takes the whole registry, so it is done only if files are at stake.
    return bool(_logged_models(run)) and any(version.run_id == run.id for version in every_version(run.store))


def _logged_models(run: Run) -> list[Any]:
    if tags.EXPORT in run.tags:
        return []
    with run.store.client("clean up after a run") as client:
        return list(client.search_logged_models([run.experiment_id], f"source_run_id = '{run.id}'"))


def was_made_here(run: Run) -> bool:
    """Whether the run was made in this store, and not in one that this store was copied from.

    A store copied in mid-job shows the run as unfinished, while in the original its files may be a version by now.
    """
    database, recorded = run.store.database, run.tags.get(tags.DATABASE)
    if database is None or recorded is not None:
        return recorded == (database and os.path.realpath(database))
    return run.artifact_uri.startswith(f"{(database.parent / 'mlruns').as_uri()}/")


def disown_runs(store: Store) -> None:
    """Mark a copied store's runs as made elsewhere before it is served, since clients cannot tell that it is a copy."""
    for run in search_runs(store, f"tags.`{tags.WORK}` != ''", everywhere=True):
        if tags.DATABASE not in run.tags:
            run.log({}, run_tags={tags.DATABASE: "the store that this one was copied from"})


def _clear_away(run: Run, *, keep_files: bool) -> None:
    """Delete the export or logged model that a run left half made. With `keep_files`, only cancel its uploads."""
    is_export = tags.EXPORT in run.tags
    if is_export and not keep_files:
        # The tag goes first, so that no later election picks a run without files.
        run.log({}, run_tags={tags.DISCARDED: "true"})
    models = _logged_models(run)
    with run.store.client("clean up after a run") as client:
        for uri in [run.artifact_uri] if is_export else [model.artifact_location for model in models]:
            folder = artifact_location(run.store, uri)
            (folder.abort_uploads if keep_files else folder.remove)()
        for model in () if keep_files else models:
            client.delete_logged_model(model.model_id)
