"""Applying a request's checks and gates to a result that already exists."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from modelops.base.errors import PermanentError
from modelops.checkpoint.findings import (
    checks_in,
    failures_in,
    metrics_in,
    notes_in,
    pictures_in,
    require_passed,
    warning,
)
from modelops.engine.gates import BASELINE, PARENT, is_gate
from modelops.jobs.check.behaviour import Validation
from modelops.jobs.check.evaluation import THE_BASELINE_IS, Subject, evaluate
from modelops.jobs.check.own_metrics import STRUCTURAL
from modelops.jobs.results import Result
from modelops.jobs.source.source import Source
from modelops.registry.client.store import Store
from modelops.registry.client.versions import Version
from modelops.registry.publish.attempts import refresh_pages
from modelops.registry.publish.evaluations import failed_gates, later_metrics, log_evaluation
from modelops.registry.runs import Run, safe_key

_ON = " on "
"""Joins a metric's name and an evaluation's label. No gate can name the result, since it has a space."""


def revalidate(
    store: Store, result: Result, run: Run | None, stored: Source, source: Source, validation: Validation
) -> Result:
    """Measure what `validation` asks for on a stored, verified checkpoint, log the results, and enforce the gates.

    `source` is the job's, and is `stored` itself if no step had to run.
    """
    version, subject = stored.origin.version, Subject.stored(stored)
    known = _earlier_metrics(store, result, run, stored, validation)
    findings = evaluate(validation, subject, source, known, _taken_names(result, stored))
    if validation.fit is not None:
        findings.insert(0, validation.fit.check(subject.network()))
    measured, checks, notes = metrics_in(findings), checks_in(findings), notes_in(findings, warnings=False)
    is_news = measured or pictures_in(findings) or failures_in(findings)
    has_passed_a_gate = any(is_gate(check) and check.outcome == "passed" for check in checks)
    hint, report = "it stays as it is, and no alias was moved.", None
    if version is not None and (is_news or (has_passed_a_gate and failed_gates(store, version))):
        base = None if source is stored else source.origin.version
        try:
            report = log_evaluation(store, version, validation.describe(), findings, base).id
            notes.append(where := f"The report is in run {report}.")
            hint = f"{hint} {where}"
        except PermanentError as error:
            findings.append(warning(f"What was measured could not be logged: {error.message}"))
        if run is not None and measured:
            _add_to_own_run(run, version, measured, validation.label)
        refresh_pages(store, [version, base if failures_in(findings) else None])
    own_notes = [note for note in result.notes if not note.startswith(THE_BASELINE_IS)]
    require_passed(checks, f"{stored.label} did not pass", hint, report)
    return replace(
        result,
        metrics=known | measured,
        asked_for=tuple(measured),
        checks=list({check.name: check for check in (*result.checks, *checks)}.values()),
        notes=list(dict.fromkeys([*own_notes, *notes])),
        warnings=list(dict.fromkeys([*result.warnings, *notes_in(findings, warnings=True)])),
    )


def _add_to_own_run(run: Run, version: Version, measured: Mapping[str, float], label: str) -> None:
    """Let MLflow compare versions by these figures, but only with figures that were measured in the same way."""
    label = re.sub("[(),]", "", label)
    figures = {f"{name}{_ON}{label}": value for name, value in measured.items() if not name.startswith(BASELINE)}
    if run.metrics.keys().isdisjoint(map(safe_key, figures)):
        with suppress(PermanentError):
            run.log(figures, model_id=version.model_id)


def _earlier_metrics(
    store: Store, result: Result, run: Run | None, stored: Source, validation: Validation
) -> dict[str, float]:
    """The figures that a gate may use if this command does not measure them."""
    version, record = stored.origin.version, stored.origin.stored.record if run and stored.origin.stored else None
    known = {**result.metrics, **(record.metrics if record else {})}
    # In a store of release 2, a function's figure may stand under one of our names.
    for name in STRUCTURAL.intersection(record.evaluated if record else ()):
        del known[name]
    if validation.function is not None:
        # A figure that the function no longer returns must not pass its gate on an old value.
        return validation.standing({name: known[name] for name in known if not record or name not in record.evaluated})
    logged = [{key: value for key, value in run.metrics.items() if _ON not in key}] if run else []
    if run is not None and version is not None and validation.requirements:
        logged += later_metrics(store, version)
    spellings = {safe_key(name): name for name in (*validation.gated_metrics, *known)}  # a run has `acc_1` for `acc@1`
    for figures in logged:
        named = {spellings.get(key, key): value for key, value in figures.items() if key not in STRUCTURAL}
        # A parent's figure is comparable only with the one that was measured along with it.
        known = {name: value for name, value in known.items() if name.removeprefix(PARENT) not in named} | named
    return validation.standing(known)


def _taken_names(result: Result, stored: Source) -> set[str]:
    """The metrics that come from the result's structure and steps, which no evaluation may replace."""
    if stored.origin.stored is None:
        return set(result.metrics)
    record = stored.origin.stored.record
    return {*result.metrics, *record.metrics}.difference(record.evaluated)
