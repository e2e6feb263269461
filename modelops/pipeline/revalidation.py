"""Holding a result that exists already to today's checks and gates."""

from contextlib import suppress
from dataclasses import replace

from modelops.core.errors import PermanentError
from modelops.core.findings import (
    Finding,
    Note,
    checks_in,
    failures_in,
    metrics_in,
    notes_in,
    pictures_in,
    require_passed,
    warning,
)
from modelops.pipeline.behaviour import Validation, behaviour, parent_for, sample
from modelops.pipeline.evaluation import evaluate_stored
from modelops.pipeline.results import Result
from modelops.pipeline.source import Source
from modelops.registry.attempts import refresh_pages
from modelops.registry.evaluations import later_metrics, log_evaluation
from modelops.registry.runs import Run
from modelops.registry.store import Store


def revalidate(
    store: Store, result: Result, run: Run | None, stored: Source, parent: Source | None, validation: Validation
) -> Result:
    """Measure on a stored checkpoint, which has been verified, what is asked for. Log that, and enforce the gates."""
    version = stored.origin.version
    recorded = {**result.metrics, **(run.metrics if run else {})}
    if version is not None and run is not None and validation.requirements:
        recorded |= later_metrics(store, version)
    # What is asked for is measured again, since a recorded figure may be of other data or of another part.
    known, findings = validation.standing(recorded), _measure(stored, parent, validation)
    measured = metrics_in(findings)
    findings += validation.gates(known | measured, lambda: (parent or stored).checkpoint)
    hint, report = "it stays as it is, and no alias was moved.", None
    if version is not None and (measured or pictures_in(findings) or failures_in(findings)):
        base = parent.origin.version if parent else None
        try:
            report = log_evaluation(store, version, validation.describe(), findings, base).id
            findings.append(Note(where := f"The report is in run {report}."))
            hint = f"{hint} {where}"
        except PermanentError as error:
            findings.append(warning(f"What was measured could not be logged: {error.message}"))
        if run is not None and measured and measured.keys().isdisjoint(run.metrics):
            with suppress(PermanentError):  # a first measurement overwrites nothing, and lets MLflow compare versions
                run.log(measured, model_id=version.model_id)
        refresh_pages(store, [version, base if failures_in(findings) else None])
    checks, notes = checks_in(findings), notes_in(findings, warnings=False)
    require_passed(checks, f"{stored.label} did not pass", hint, report)
    return replace(
        result,
        metrics=known | measured,
        asked_for=tuple(measured),
        checks=list({check.name: check for check in (*result.checks, *checks)}.values()),
        notes=list(dict.fromkeys([*result.notes, *notes])),
        warnings=list(dict.fromkeys([*result.warnings, *notes_in(findings, warnings=True)])),
    )


def _measure(stored: Source, parent: Source | None, validation: Validation) -> list[Finding]:
    if not (validation.runs_the_network or validation.fit):
        return []
    checkpoint = stored.checkpoint.without_unknown().with_sidecars(stored.lent_sidecars)
    findings: list[Finding] = [*validation.structure(checkpoint)]
    if validation.runs_the_network:
        findings += sample(checkpoint, validation.samples) if validation.samples else ()
        findings += behaviour(validation, checkpoint, parent_for(parent.checkpoint, checkpoint) if parent else None)
    if validation.function is not None:
        findings += evaluate_stored(validation.function, stored, parent)
    return findings
