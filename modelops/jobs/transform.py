"""One transform, stage by stage. docs/reference/architecture.md describes each."""

from contextlib import closing
from dataclasses import replace

from modelops.engine.fitting import Fit
from modelops.jobs.check.result import check_result
from modelops.jobs.endings import as_output, as_version, dry_run, leave_unchanged
from modelops.jobs.planning import Transform, planned
from modelops.jobs.plugins.installed import catalogue
from modelops.jobs.results import Result
from modelops.jobs.source.other_parents import Locate, Opener
from modelops.jobs.source.source import Source
from modelops.jobs.spec import CallSpec
from modelops.registry.client.store import Store


def run_transform(store: Store, source: Source, spec: CallSpec, locate: Locate, fit: Fit | None) -> Result:
    """Transform `source`, which `open_source` has resolved. `locate` controls where other models may be read."""
    with closing(Opener(locate, spec.drop_unknown, spec.keep_classes)) as opener:
        job = planned(store, source, spec, opener, fit)
        if spec.dry_run:
            return _reported(job, dry_run(job))
        if spec.output is None and job.changes_nothing:
            return _reported(job, leave_unchanged(job))
        return _reported(job, _make(job))


def _make(job: Transform) -> Result:
    output = job.spec.output
    if output is None and (reused := job.registration.reuse()):
        return reused
    outcome = job.apply()
    derived = job.pack(outcome)
    # A draft is cleaned up on any failure.
    with as_version(job, derived) if output is None else as_output(job, output, derived) as (folder, commit):
        table, seen = derived.write(folder)
        written = check_result(derived, folder, table, seen, job.validation)
        return commit(written)


def _reported(job: Transform, result: Result) -> Result:
    """The result, with what this command has to say whether or not it made the result itself."""
    problems = (text[0].upper() + text[1:] for text in catalogue().problems)
    notes = dict.fromkeys([*(note.text for note in job.skipped), *result.notes])
    named = dict.fromkeys([*job.validation.gated_metrics, *result.asked_for])
    asked_for = [name for name in named if name in result.metrics]
    return replace(result, warnings=[*result.warnings, *problems], notes=list(notes), asked_for=asked_for)
