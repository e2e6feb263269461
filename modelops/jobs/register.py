"""The ending that imports and transforms share: a version, reused or new, its gates, and then its alias."""

import logging
import uuid
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from modelops.base.errors import CheckError, InputError
from modelops.base.text import size_text, some
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.tree import require_distinct_paths
from modelops.engine.ledger import Ledger
from modelops.formats.containers.container import Packing
from modelops.formats.containers.folders.finding import FolderPacking
from modelops.formats.containers.mlmodel import MLMODEL
from modelops.formats.pickles.write import Pickler
from modelops.jobs.check.verification import DamageError, require_listed, require_verified
from modelops.jobs.promotion import How, move_alias
from modelops.jobs.request import Request
from modelops.jobs.results import Result, Status
from modelops.jobs.revalidation import revalidate
from modelops.jobs.source.resolve import resolve
from modelops.jobs.source.source import Source, kept_classes
from modelops.records.job_key import job_key
from modelops.records.lineage import Line, Record
from modelops.registry.artifacts.own_places import widened_to
from modelops.registry.artifacts.version_files import DATA, ModelFolder, is_ours
from modelops.registry.client import tags
from modelops.registry.client.provenance import provenance
from modelops.registry.client.store import Store
from modelops.registry.client.versions import Version, job_versions, tag_version
from modelops.registry.publish.attempts import chore, tidy_up
from modelops.registry.publish.drafts import Draft, Job, finish_run
from modelops.registry.runs import Run

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Registration:
    """A request for a version of the model `name`.

    Call `reuse` first. If that finds nothing, draft and commit `job`, and then call `finish`.
    """

    store: Store
    source: Source
    request: Request
    name: str
    work: str
    """The job key, by which an earlier result is found."""
    other_parents: Sequence[Source] = ()
    _passed_over: list[str] = field(default_factory=list)
    """Warnings about the earlier results that `reuse` had to pass over."""

    @property
    def _parents(self) -> list[Version | None]:
        return [parent.origin.version for parent in (self.source, *self.other_parents)]

    def reuse(self) -> Result | None:
        """Find an intact version that this job made earlier, and apply this request's gates and alias to it."""
        found = () if self.request.force else job_versions(self.store, self.name, self.work, self.source.origin.version)
        for version in found:
            log.info("found %s, which this job made earlier", version.ref)
            try:
                if reused := self._reuse(version):
                    return reused
            except DamageError as damage:
                self._mark(version, damage)
        return None

    def job(
        self,
        operation: Literal["import", "transform"],
        entry: str,
        result: Checkpoint,
        like: Packing,
        steps: Sequence[Mapping[str, Any]] = (),
        into: Source | None = None,
    ) -> Job:
        """The job that stores `result` as the file `entry`, or as a folder `like` its source."""
        source, request, folder = self.source, self.request, like if isinstance(like, FolderPacking) else None
        is_at_top = bool(folder and folder.flavours)
        paths = [*result.sidecars, *result.carried, *(folder.stale if folder else ())]
        if taken := [path for path in paths if is_at_top and is_ours(path)] + [
            name for name in request.given if folder and name == MLMODEL
        ]:
            raise InputError(
                f"a version needs these names for its own files: {some(taken)}.", "rename them, or leave them out."
            )
        if entry in result.sidecars:
            raise InputError(f"a sidecar has the checkpoint's own name, {entry}.", "rename it, or leave it out.")
        kept = source.checkpoint.reading.kept_classes
        record = Record(
            operation=operation,
            name=self.name,
            job=job_key(self.work, uuid.uuid4().hex) if request.force else self.work,
            ancestors=source.ancestors(),
            parent_file=source.file,
            parent_identity=source.identity,
            steps=tuple(steps),
            given_sidecars=tuple(request.given),
            recipe=request.recipe.text,
            layout=result.layout.name,
            file_sha256=source.file_sha256 if operation == "import" else None,
            provenance=provenance(),
            kept_classes=kept
            if operation == "import"
            else _still_named(kept_classes([source, *self.other_parents]), result),
            parent_kept_classes=kept,
            output_format=request.output_format.format,
            max_shard_bytes=request.output_format.max_shard_bytes,
            is_folder=folder is not None,
            parent_runs={item.id: item.run_id for item in self._parents if item and item.run_id},
            headline=self._headline(operation),
            lines=_lines(source, self.other_parents),
            into=into.origin.ref if into else None,
            plugins=tuple(plugin.code for plugin in request.own_steps.behind(step["step"] for step in steps)),
        )
        return Job(
            record,
            self.work,
            source.origin.version,
            source.label,
            request.given,
            "" if is_at_top else f"{DATA}/",
            [other.origin.version for other in self.other_parents],
            tags=request.tags,
        )

    def _headline(self, operation: str) -> str:
        """A headline for the version's description, which is used when no step supplies one."""
        repack, source = self.request.output_format, self.source
        if operation == "import":
            return f"Imported {source.origin.label.rstrip('/').rpartition('/')[2]}"
        if repack.max_shard_bytes is not None:
            return f"Resharded to {size_text(repack.max_shard_bytes)}"
        if repack.format is None and self.request.given:
            return f"Added {some(self.request.given)}"
        return f"Repacked as {repack.format}" if repack.format else "Rewritten as one torch file"

    def finish(self, draft: Draft, version: Version, ledger: Ledger | None) -> Result:
        """The result of a draft that has been committed. The alias moves last."""
        log.info("registered %s", version.ref)
        is_own = version.run_id == draft.run.id
        run = draft.run if is_own else Run.find(self.store, version.run_id)
        result = replace(
            self._result("created" if is_own else "reused", version, run, draft.record),
            ledger=ledger.overview if ledger else (),
        )
        store = self.store if is_own else widened_to(self.store, version)
        try:
            return with_alias(store, version, result, self.request, is_just_written=is_own)
        except DamageError as damage:  # another writer won the race, and its version is damaged
            self._mark(version, damage)
            raise CheckError(
                damage.message, "the alias was not moved. Run it again to make the version anew."
            ) from None

    def _reuse(self, version: Version) -> Result | None:
        store, validation = widened_to(self.store, version), self.request.validation
        run = Run.find(store, version.run_id)
        with closing(resolve(store, version)) as origin:
            folder = require_listed(origin)
            if misread := self._misread_for(folder):
                self._passed_over.append(
                    f"{version.ref} was not reused: release 1 made it, and misread {some(misread)}."
                )
                return None
            if validation.runs_the_network:
                require_verified(store, version)
            result = self._result("reused", version, run, folder.record)
            child = Source.pick(origin, None, drop_unknown=True)
            result = revalidate(store, result, run, child, self.source, validation)
        return with_alias(store, version, result, self.request)

    def _misread_for(self, folder: ModelFolder) -> Sequence[str]:
        """What release 1 misread in the source when it made this version.

        For other versions the source is not opened.
        """
        is_from_release_1 = folder.manifest.files is None
        if not is_from_release_1 or folder.record.operation == "import":
            return ()
        require_distinct_paths(self.source.checkpoint.tree, self.source.label)
        return self.source.checkpoint.reading.corrections

    def _mark(self, version: Version, damage: DamageError) -> None:
        reason = some(problem.rstrip(".") for problem in damage.problems)[:2000]
        tag_version(self.store, version, tags.DAMAGED, reason)
        self._passed_over.append(f"{version.ref} is damaged, so it was tagged {tags.DAMAGED} and not reused: {reason}.")

    def _result(self, status: Status, version: Version, run: Run | None, record: Record) -> Result:
        warnings = [*self._passed_over, *record.warnings]
        if version.is_ours:
            if run is not None and run.status != "FINISHED":
                with chore(version.ref, "finish its run", warnings):
                    finish_run(version, run)
            warnings += tidy_up(self.store, version, self.work, version.tags[tags.JOB], self._parents)
        return Result(
            status=status,
            name=version.name,
            version=version.number,
            run_id=version.run_id,
            layout=record.layout,
            digest=record.digest,
            metrics=record.metrics,
            warnings=warnings,
            notes=record.notes,
            checks=record.checks,
            source=self.source.label,
            source_layout=record.parent.layout or record.layout,
            steps=record.steps,
        )


def _lines(base: Source, others: Sequence[Source]) -> tuple[Line, ...]:
    own = (Line(other.ancestors(), other.identity, other.checkpoint.reading.kept_classes) for other in others)
    return (*own, *dict.fromkeys(line for parent in (base, *others) for line in parent.lines()))


def _still_named(classes: Sequence[str], result: Checkpoint) -> tuple[str, ...]:
    """The names in `classes` that the result's pickle still refers to after the steps."""
    named = Pickler(result.tree).names if classes else set()
    return tuple(name for name in classes if name in named)


def with_alias(
    store: Store,
    version: Version,
    result: Result,
    request: Request,
    *,
    file: str | None = None,
    is_just_written: bool = False,
) -> Result:
    if request.alias is None:
        return result
    log.info("moving the alias %s to %s", request.alias, version.ref)
    how: How = "offer" if request.offers_alias else "move"
    moved = move_alias(store, version, request.alias, how, file=file, is_just_written=is_just_written)
    alias = request.alias if moved.version == version.number else None
    return replace(result, alias=alias, warnings=[*result.warnings, *moved.warnings])
