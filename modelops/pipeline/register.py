"""The ending that imports and transforms share: a version, reused or new, its gates, and then its alias."""

import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from modelops.core.checkpoint import Checkpoint
from modelops.core.errors import InputError
from modelops.core.findings import Finding, checks_in, metrics_in, notes_in, pictures_in, require_passed
from modelops.core.keys import job_key
from modelops.core.ledger import Contents, Ledger
from modelops.core.record import Record
from modelops.pipeline.behaviour import Validation, behaviour, parent_for, sample
from modelops.pipeline.integrity import require_contents
from modelops.pipeline.request import Request
from modelops.pipeline.results import Result, Status
from modelops.pipeline.source import Source, open_source
from modelops.registry import tags
from modelops.registry.aliases import move_alias
from modelops.registry.attempts import chore, tidy_up
from modelops.registry.drafts import Draft, Job, finish_run
from modelops.registry.provenance import provenance
from modelops.registry.runs import Run
from modelops.registry.store import Store
from modelops.registry.versions import Version, job_versions


@dataclass(frozen=True)
class Registration:
    """A request for a version of the model `name`. Try `reuse`; else draft and commit its `job`, and `finish`."""

    store: Store
    source: Source
    request: Request
    name: str
    work: str
    """The job key, by which an earlier result is found."""

    def reuse(self) -> Result | None:
        """The version that this job made earlier, held to today's gates."""
        for version in () if self.request.force else job_versions(self.store, self.name, self.work):
            run = Run.find(self.store, version.run_id)
            with open_source(self.store, version, drop_unknown=True) as child:
                if child.origin.stored is None:
                    raise InputError(
                        f"{version.ref} has this job's key, but not the files that it made.", "pass --force."
                    )
                result = self._result("reused", version, run, child.origin.stored.record)
                result = revalidate(result, run, child, self.source, self.request.validation)
            return with_alias(self.store, version, result, self.request.alias)
        return None

    def job(
        self,
        operation: Literal["import", "transform"],
        entry: str,
        result: Checkpoint,
        steps: Sequence[Mapping[str, Any]] = (),
    ) -> Job:
        """The job that stores `result` under the file name `entry`."""
        source, request = self.source, self.request
        if entry in result.sidecars:
            raise InputError(f"a sidecar has the checkpoint's own name, {entry}.", "rename it, or leave it out.")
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
        )
        return Job(record, self.work, source.origin.version, source.label, request.given, tags=request.tags)

    def finish(self, draft: Draft, version: Version, ledger: Ledger | None) -> Result:
        is_own = version.run_id == draft.run.id
        run = draft.run if is_own else Run.find(self.store, version.run_id)
        result = self._result("created" if is_own else "reused", version, run, draft.record)
        return with_alias(
            self.store, version, replace(result, ledger=ledger.groups() if ledger else ()), self.request.alias
        )

    def _result(self, status: Status, version: Version, run: Run | None, record: Record) -> Result:
        warnings = list(record.warnings)
        if version.is_ours:
            if run is not None and run.status != "FINISHED":
                with chore(version.ref, "finish its run", warnings):
                    finish_run(version, run)
            warnings += tidy_up(self.store, version.ref, self.work, version.tags[tags.JOB], self.source.origin.version)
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


def revalidate(
    result: Result, run: Run | None, stored: Source, parent: Source | None, validation: Validation
) -> Result:
    """Measure on a stored checkpoint what is asked for and missing, log that to its `run`, and enforce the gates."""
    # What is asked for is measured again, since a recorded figure may be of other data or of another part.
    known = validation.standing({**result.metrics, **(run.metrics if run else {})})
    findings: list[Finding] = []
    if validation.evaluate or validation.drift or validation.samples:
        require_contents(stored.origin, Contents.of(stored.checkpoint))
        checkpoint = stored.checkpoint.without_unknown()
        findings += sample(checkpoint, validation.samples) if validation.samples else ()
        findings += behaviour(validation, checkpoint, parent_for(parent.checkpoint, checkpoint) if parent else None)
    measured = metrics_in(findings)
    if run is not None and findings:
        run.log(measured, model_id=stored.origin.version.model_id if stored.origin.version else None)
        run.log_files({picture.file_name: picture.png for picture in pictures_in(findings)})
    checks = [*checks_in(findings), *validation.gates(known | measured)]
    require_passed(checks, f"{stored.label} did not pass", "it stays as it is, and no alias was moved.")
    return replace(
        result,
        metrics=known | measured,
        checks=list({check.name: check for check in (*result.checks, *checks)}.values()),
        notes=list(dict.fromkeys([*result.notes, *notes_in(findings, warnings=False)])),
        warnings=list(dict.fromkeys([*result.warnings, *notes_in(findings, warnings=True)])),
    )


def with_alias(store: Store, version: Version, result: Result, alias: str | None) -> Result:
    if alias is not None:
        move_alias(store, version, alias)
    return replace(result, alias=alias)
