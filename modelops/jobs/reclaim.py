"""Deciding which of modelops' stored folders are unused, and deleting them."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from typing import Literal, TypeAlias

from modelops.base.errors import CheckError, InputError, ModelopsError, PermanentError, StoreError, listed
from modelops.base.progress import track
from modelops.base.text import some, without_credentials
from modelops.registry.client.store import Store
from modelops.registry.client.versions import HIDDEN_HINT, Version
from modelops.registry.client.visibility import why_partial
from modelops.registry.gc.holdings import (
    Holding,
    delete_holding,
    find_holdings,
    why_busy,
    why_not_here,
    withdraw_export,
)
from modelops.registry.gc.references import References, registries_of
from modelops.registry.publish.attempts import refresh_pages

Prune: TypeAlias = Callable[[Store, int, bool], tuple[dict[str, int], list[str]]]
"""Prunes what lies outside the store. It returns counts by a singular noun such as `hook job`, and warnings."""


@dataclass(frozen=True, kw_only=True)
class StoredFolder:
    """One folder that `gc` examined, with its size and what became of it."""

    kind: Literal["model", "unfinished model", "unfinished export"]
    name: str
    """The version that it was registered as, such as `jasper@v2`, or else the name of its run."""
    status: Literal["unused", "deleted", "spared", "failed"]
    reason: str | None = None
    """Why it was spared, or what failed."""
    bytes: int = 0
    """The total size of its files and unfinished uploads."""
    files: int = 0
    uploads: int = 0
    model_id: str | None
    run_id: str
    location: str
    changed: str


@dataclass(frozen=True, kw_only=True)
class Cleanup:
    """The result of `gc`: the stored folders that are unused or were deleted, and those that were spared."""

    deleted: bool
    """False if this is only a listing."""
    bytes: int
    """How many bytes were freed or, in a listing, would be freed."""
    unused: Sequence[StoredFolder]
    spared: Sequence[StoredFolder]
    """Folders whose own version is gone or was never made, but which must stay."""
    in_use: int
    """How many stored models still have their own version."""
    pruned: dict[str, int]
    """How many hook jobs and lock files were pruned, or would be."""
    warnings: Sequence[str]


def reclaim(store: Store, older_than: timedelta, prune: Prune, *, delete: bool) -> tuple[Cleanup, ModelopsError | None]:
    """Find the unused folders, and delete them if `delete` is set.

    Returns the report, and the error that the command should end with, if any.
    """
    before = round((time.time() - older_than.total_seconds()) * 1000)
    # Runs are listed before versions, so that the version of any job that has finished is in the list.
    holdings, running = find_holdings(store)
    registries = registries_of(store)
    partial = next(filter(None, map(why_partial, registries)), None)
    work = _Work(References(registries, is_partial=partial is not None))
    work.references.read()
    loose = [holding for holding in holdings if not work.has_own_version(holding)]
    with track("Measuring", len(loose), "items") as advance:
        for holding in loose:
            young = "it is newer than --older-than." if older_than and holding.changed > before else None
            work.weigh(holding, registries, work.why_referred_to(holding) or why_busy(holding, running) or young)
            advance(1)
    deletes = delete and partial is None and not work.references.hidden
    if deletes:
        work.delete_unused()
        refresh_pages(store, work.stale_pages())
    hidden = work.why_hidden()
    try:
        pruned, warnings = prune(store, before, deletes and hidden is None)
    except ModelopsError as failure:  # the report of what was done to the store must not be lost over this
        pruned, warnings = {}, [f"Pruning the hooks failed: {failure.message}"]
    doubts = [f"This list may be wrong: {partial}."] if partial else []
    if hidden and not delete:
        doubts.append(f"--yes would delete nothing: {hidden}. {HIDDEN_HINT}")
    folders = [folder for _, folder in work.folders.values()]
    cleanup = Cleanup(
        deleted=deletes,
        bytes=sum(folder.bytes for folder in folders if folder.status == ("deleted" if deletes else "unused")),
        unused=[folder for folder in folders if folder.status != "spared"],
        spared=[folder for folder in folders if folder.status == "spared"],
        in_use=len(holdings) - len(loose),
        pruned=dict.fromkeys(pruned, 0) if deletes and hidden else pruned,
        warnings=[*doubts, *warnings],
    )
    if delete and partial:
        return cleanup, InputError(f"nothing was deleted: {partial}.", "run it as an admin, or on the database's URI.")
    error = work.error()
    if delete and hidden and error is None:
        error = InputError(f"{'gc stopped' if deletes else 'nothing was deleted'}: {hidden}.", HIDDEN_HINT)
    return cleanup, error


@dataclass
class _Work:
    references: References
    folders: dict[str, tuple[Holding, StoredFolder]] = field(default_factory=dict)
    """Each folder with its report entry, keyed by run id."""
    failures: list[ModelopsError] = field(default_factory=list)
    orphaned: list[str] = field(default_factory=list)
    """The versions that were registered on a folder while it was being deleted."""

    def has_own_version(self, holding: Holding) -> bool:
        versions = self.references.to(holding.uri, holding.ids)
        return any(version.is_ours and version.run_id == holding.run.id for version in versions)

    def why_hidden(self) -> str | None:
        hidden = self.references.hidden
        return f"the registry has {some(hidden)}, which its search for versions leaves out" if hidden else None

    def why_referred_to(self, holding: Holding) -> str | None:
        refs = [version.ref for version in self.references.to(holding.uri, holding.ids)]
        return f"{some(refs)} {'refers' if len(refs) == 1 else 'refer'} to it." if refs else None

    def weigh(self, holding: Holding, registries: Sequence[Store], reason: str | None) -> None:
        """Record the folder's size and status.

        It is spared if `reason` is given, or if it may belong to another store.
        """
        folder = _describe(holding)
        try:
            if elsewhere := why_not_here(holding, registries):
                reason = reason or elsewhere
            else:
                files = holding.file_sizes()
                uploads = [] if holding.run.status == "FINISHED" else holding.folder.upload_sizes()
                folder = replace(folder, bytes=sum(files) + sum(uploads), files=len(files), uploads=len(uploads))
        except ModelopsError as error:
            if reason is None:
                self.folders[holding.run.id] = holding, self._failed(folder, error)
                return
        is_cleared_export = holding.model_id is None and holding.run.status != "RUNNING"
        if folder.files or folder.uploads or not is_cleared_export:
            self.folders[holding.run.id] = (
                holding,
                replace(folder, status="spared" if reason else "unused", reason=reason),
            )

    def delete_unused(self) -> None:
        unused = [pair for pair in self.folders.values() if pair[1].status == "unused"]
        if not unused:
            return
        try:
            self.references.read()
            with track("Deleting", len(unused), "items") as advance:
                for holding, folder in unused:
                    self.references.catch_up()
                    if self.references.hidden:
                        break
                    self.folders[holding.run.id] = holding, self._delete(holding, folder)
                    advance(1)
            # MLflow has no lock against a version being made in the moment between that last look and a deletion.
            self.references.read()
        except ModelopsError as error:
            self.failures.append(error)
        for holding, _ in unused:
            if self.folders[holding.run.id][1].status in ("deleted", "failed"):
                self.orphaned += [version.ref for version in self.references.to(holding.uri, holding.ids)]

    def stale_pages(self) -> list[Version]:
        """The versions that may still list a deleted child, since MLflow tells nobody of a deletion."""
        gone = [run_id for run_id, (_, folder) in self.folders.items() if folder.status == "deleted"]
        return list({version.id: version for run_id in gone for version in self.references.pages[run_id]}.values())

    def _delete(self, holding: Holding, folder: StoredFolder) -> StoredFolder:
        if reason := self.why_referred_to(holding):
            return replace(folder, status="spared", reason=reason)
        try:
            if holding.model_id is None and not withdraw_export(holding.run):
                return replace(folder, status="spared", reason="its job is being run again.")
            delete_holding(holding)
        except ModelopsError as error:
            return self._failed(folder, error)
        return replace(folder, status="deleted")

    def _failed(self, folder: StoredFolder, error: ModelopsError) -> StoredFolder:
        self.failures.append(error)
        return replace(folder, status="failed", reason=error.message)

    def error(self) -> ModelopsError | None:
        if self.orphaned:
            return CheckError(
                f"files were deleted just as they were being registered, as {some(dict.fromkeys(self.orphaned))}.",
                "make that again from its source, or restore its files from a backup.",
            )
        if not self.failures:
            return None
        kind = StoreError if any(error.retryable for error in self.failures) else PermanentError
        return kind(listed("gc did not finish", (error.message for error in self.failures)), self.failures[0].hint)


def _describe(holding: Holding) -> StoredFolder:
    run = holding.run
    return StoredFolder(
        kind="unfinished export" if holding.model_id is None else "model" if holding.made else "unfinished model",
        name=holding.made[1] if holding.made else run.tags.get("mlflow.runName", run.id),
        status="unused",
        model_id=holding.model_id,
        run_id=run.id,
        location=without_credentials(holding.uri),
        changed=datetime.fromtimestamp(holding.changed / 1000, UTC).isoformat(timespec="seconds"),
    )
