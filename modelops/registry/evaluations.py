"""The run that records a measurement of a version that exists already."""

from collections.abc import Mapping, Sequence

from modelops.core.findings import Check, failures_in
from modelops.registry import tags
from modelops.registry.pages.report import evaluation_report
from modelops.registry.provenance import provenance
from modelops.registry.runs import Run
from modelops.registry.store import Store
from modelops.registry.versions import Version


def log_evaluation(
    store: Store,
    version: Version,
    what: str,
    checks: Sequence[Check],
    metrics: Mapping[str, float],
    notes: Sequence[str],
) -> Run:
    """A run of its own, since the version's run may be someone else's, or hold figures from other data."""
    run_tags = {tags.EVALUATED: version.id, tags.PARENT: version.ref}
    run = Run.start(store, f"{version.ref}: {what}", provenance(), run_tags)
    try:
        run.log(metrics, {"version": version.ref, "evaluation": what}, {"mlflow.note.content": "\n\n".join(notes)})
        run.log_files({"report.md": evaluation_report(version, what, checks, metrics, notes).encode()})
    except BaseException:
        run.end("FAILED")
        raise
    run.end("FAILED" if failures_in(checks) else "FINISHED")
    return run
