"""The four ways in which a transform ends: as a version, as an output, as a dry run, or with nothing to change."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace

from modelops.base.errors import InputError
from modelops.base.text import command
from modelops.checkpoint.findings import (
    Check,
    Finding,
    StreamCheck,
    checks_in,
    metrics_in,
    notes_in,
    require_passed,
    warning,
)
from modelops.engine.ledger import Ledger
from modelops.engine.left_out import with_left_out
from modelops.engine.runner import Outcome, measure
from modelops.jobs.check.integrity import check_source
from modelops.jobs.planning import Transform
from modelops.jobs.register import Delivery, with_tags_and_alias
from modelops.jobs.results import Result, Status
from modelops.jobs.revalidation import revalidate
from modelops.jobs.write.derivation import Derived
from modelops.jobs.write.output import Output
from modelops.records.manifest import Manifest
from modelops.records.written import Written
from modelops.registry.runs import Run


def as_version(job: Transform, derived: Derived) -> AbstractContextManager[Delivery]:
    result, arrangement = derived.outcome.result, derived.package or job.source.container
    description = job.registration.job("transform", result, arrangement, job.steps, job.derivation.into)
    description = replace(description, planned_ledger=_planned_ledger(job, derived.outcome))
    return job.registration.draft(description, result, arrangement)


@contextmanager
def as_output(job: Transform, output: Output, derived: Derived) -> Iterator[Delivery]:
    def commit(written: Written) -> Result:
        _require_passed(job, written.findings)
        assert written.manifest is not None and written.ledger is not None
        findings = [*written.findings, *publish(written)]
        return replace(
            _result(job, "unchanged" if job.changes_nothing else "written", derived.outcome, findings),
            digest=written.manifest.digest,
            ledger=written.ledger.overview,
            output=output.path,
            asked_for=written.evaluated,
        )

    with (output.staging_file if job.writes_one_file else output.staging_folder)(derived) as (folder, publish):
        yield folder, commit


def dry_run(job: Transform) -> Result:
    outcome, validation = job.pack(job.apply()).outcome, job.validation
    unmeasured = [finding.name for finding in outcome.findings if isinstance(finding, StreamCheck)]
    unmeasured += [validation.function.check_name] if validation.function else []
    unmeasured += [requirement.title for requirement in validation.requirements]
    findings = [*outcome.findings, *(Check(name, "not run", "a dry run reads no data") for name in unmeasured)]
    _require_passed(job, findings)
    status: Status = "unchanged" if job.changes_nothing else "planned"
    result, ledger = _result(job, status, outcome, [*findings, *job.source.warnings()]), _planned_ledger(job, outcome)
    return replace(result, name=job.name, metrics={**ledger.counts(), **result.metrics}, ledger=ledger.overview)


def leave_unchanged(job: Transform) -> Result:
    """Evaluate the source and offer it the alias, as if it were the result."""
    source, alias, validation, outcome = job.source, job.spec.alias, job.validation, job.apply()
    job.pack(outcome)  # refuses a --max-shard-size that means nothing here
    findings, digest = list(outcome.findings), source.origin.recorded_digest
    own = source.origin.version
    version = own if own and own.name == job.name else None
    if version is None:
        how = f"to register it as it is, use {command('import', source.label, '--name', job.name or 'NAME')}."
        if alias is not None and not job.spec.hook_tags:
            raise InputError(f"{source.label} needs no change, so there is no version to take the alias.", how)
        findings.append(warning(f"{source.label} needs no change, so nothing was registered; {how}"))
    if digest is None or alias is not None or validation.runs_the_network:
        findings += [check_source(source, outcome.before), *measure(outcome)]
        digest = digest or Manifest.of(outcome.before).digest
    _require_passed(job, findings)
    result = replace(_result(job, "unchanged", outcome, findings), digest=digest)
    run = Run.find(job.store, own.run_id) if own and own.is_ours else None
    result = revalidate(job.store, result, run, source, source, validation)
    if version is None:
        return result
    result = replace(result, name=version.name, version=version.number, run_id=version.run_id)
    return with_tags_and_alias(job.store, version, result, job.spec, validation, file=source.file)


def _planned_ledger(job: Transform, outcome: Outcome) -> Ledger:
    return with_left_out(outcome.planned_ledger, job.source.checkpoint.reading.left_out)


def _require_passed(job: Transform, findings: Sequence[Finding]) -> None:
    require_passed(checks_in(findings), f"{job.source.label} did not pass", "nothing was written.")


def _result(job: Transform, status: Status, outcome: Outcome, findings: Sequence[Finding]) -> Result:
    return Result(
        status=status,
        layout=outcome.result.layout.name,
        metrics=metrics_in(findings),
        warnings=notes_in(findings, warnings=True),
        notes=notes_in(findings, warnings=False),
        checks=checks_in(findings),
        source=job.source.label,
        source_layout=job.source.layout,
        steps=job.steps,
    )
