"""Holding a result that exists already to today's checks and gates."""

from dataclasses import replace

from modelops.core.findings import Finding, checks_in, metrics_in, notes_in, pictures_in, require_passed
from modelops.pipeline.behaviour import Validation, behaviour, parent_for, sample
from modelops.pipeline.evaluation import evaluate_stored
from modelops.pipeline.results import Result
from modelops.pipeline.source import Source
from modelops.registry.evaluations import log_evaluation
from modelops.registry.own_places import borrowed_location
from modelops.registry.runs import Run
from modelops.registry.store import Store


def revalidate(
    store: Store, result: Result, run: Run | None, stored: Source, parent: Source | None, validation: Validation
) -> Result:
    """Measure on a stored checkpoint, which has been verified, what is asked for. Log that, and enforce the gates."""
    # What is asked for is measured again, since a recorded figure may be of other data or of another part.
    known = validation.standing({**result.metrics, **(run.metrics if run else {})})
    findings, version = _measure(stored, parent, validation), stored.origin.version
    measured, notes = metrics_in(findings), notes_in(findings, warnings=False)
    if run is not None and measured:
        run.log(measured, model_id=version.model_id if version else None)
    if run is not None and (pictures := pictures_in(findings)) and not borrowed_location(run.store):
        run.log_files({picture.file_name: picture.png for picture in pictures})
    checks = [*checks_in(findings), *validation.gates(known | measured, lambda: (parent or stored).checkpoint)]
    hint, report = "it stays as it is, and no alias was moved.", None
    if version is not None and validation.function is not None:
        report = log_evaluation(store, version, validation.function.name, checks, measured, notes).id
        notes.append(where := f"The evaluation's report is in run {report}.")
        hint = f"{hint} {where}"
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
