"""The last stage of an import or a transform: a version, new or reused, its gates, and then its alias."""

from collections.abc import Callable
from dataclasses import replace

from modelops.core.checkpoint import Checkpoint
from modelops.core.errors import InputError
from modelops.core.findings import Finding, checks_in, metrics_in, notes_in, pictures_in
from modelops.core.ledger import Contents
from modelops.core.record import Record
from modelops.pipeline.behaviour import Validation, behaviour, sample
from modelops.pipeline.results import Result, Status, require_passed
from modelops.pipeline.source import Source, open_source
from modelops.pipeline.write import parent_for
from modelops.registry.aliases import move_alias
from modelops.registry.publish import Job, Staged, publish, settle
from modelops.registry.runs import Run
from modelops.registry.store import Store
from modelops.registry.versions import Version
from modelops.storage.location import Location


def create(store: Store, source: Source, job: Job, write: Callable[[Location], Staged]) -> tuple[Version, Result]:
    if job.file_name in job.sidecars:
        raise InputError(f"a sidecar has the checkpoint's own name, {job.file_name}.", "rename it, or leave it out.")
    published = publish(store, job, write)
    record, ledger, version = published.staged.record, published.staged.ledger, published.version
    hint = f"no version was made. The report is in run {published.run.id}."
    require_passed(record.checks, f"{source.label} did not pass", hint)
    assert version is not None
    is_own = version.run_id == published.run.id
    run = published.run if is_own else Run.find(store, version.run_id)
    chores = settle(store, version, run, job.work, job.parent)
    result = _result("created" if is_own else "reused", source, version, record)
    return version, replace(result, warnings=[*record.warnings, *chores], ledger=ledger.groups() if ledger else ())


def reuse(store: Store, source: Source, version: Version, work: str, validation: Validation) -> Result:
    """The version that this job made earlier, held to today's gates."""
    run = Run.find(store, version.run_id)
    chores = settle(store, version, run, work, source.version) if version.is_ours else []
    with open_source(store, version, drop_unknown=True) as child:
        if child.folder is None:
            raise InputError(f"{version.ref} has this job's key, but not the files that it made.", "pass --force.")
        result = _result("reused", source, version, child.folder.record)
        result = replace(result, warnings=[*result.warnings, *chores])
        return revalidate(result, run, child, lambda: parent_for(source, child.checkpoint), validation)


def revalidate(
    result: Result, run: Run | None, stored: Source, parent: Callable[[], Checkpoint | None], validation: Validation
) -> Result:
    """Measure on a stored checkpoint what is asked for and missing, log that to its `run`, and enforce the gates."""
    # What is asked for is measured again, since a recorded figure may be of other data or of another part.
    known = validation.standing({**result.metrics, **(run.metrics if run else {})})
    findings: list[Finding] = []
    if validation.evaluate or validation.drift or validation.samples:
        stored.require_intact(Contents.of(stored.checkpoint))
        checkpoint = stored.checkpoint.without_unknown()
        findings += sample(checkpoint, validation.samples) if validation.samples else ()
        findings += behaviour(validation, checkpoint, parent())
    measured = metrics_in(findings)
    if run is not None and findings:
        run.log(measured, model_id=stored.version.model_id if stored.version else None)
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


def _result(status: Status, source: Source, version: Version, record: Record) -> Result:
    return Result(
        status=status,
        name=version.name,
        version=version.number,
        run_id=version.run_id,
        layout=record.layout,
        digest=record.digest,
        metrics=record.metrics,
        warnings=record.warnings,
        notes=record.notes,
        checks=record.checks,
        source=source.label,
        source_layout=record.parent.layout or record.layout,
        steps=record.steps,
    )
