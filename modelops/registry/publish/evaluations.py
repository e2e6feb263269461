"""Measurements of a version that exists already. Each has a run of its own, so that none overwrites another."""

import re
from collections.abc import Sequence

from modelops.base.text import number_text, some
from modelops.checkpoint.findings import Check, Finding, checks_in, failures_in, metrics_in, pictures_in
from modelops.engine.gates import PARENT
from modelops.registry.client import tags
from modelops.registry.client.provenance import provenance
from modelops.registry.client.store import Store
from modelops.registry.client.versions import Version
from modelops.registry.pages import report
from modelops.registry.runs import Run, search_runs

_FAILED_GATE = re.compile(r"failed: (requires \S+): (.*?)(?=, failed: | and [0-9]+ more|; |$)")


def log_evaluation(
    store: Store,
    version: Version,
    what: str,
    findings: Sequence[Finding],
    parent: Version | None,
) -> Run:
    """Log an evaluation of `version` as a new run.

    `what` names the data or the function. If a check failed, the run is also listed as a failed attempt on the page of
    `parent`.
    """
    metrics, pictures, failures = metrics_in(findings), pictures_in(findings), failures_in(findings)
    figures = some((f"{name[:250]} {number_text(value)}" for name, value in metrics.items()), 8)
    summary = "; ".join(filter(None, [report.failure_text(failures)[:2000], figures])) or "passed"
    run_tags = {tags.EVALUATED: version.id, tags.PARENT: version.ref, tags.SUMMARY: summary}
    run_tags |= {tags.PICTURE: pictures[0].file_name} if pictures else {}
    pages = {version.id: tags.AN_EVALUATION if metrics or not failures else tags.A_FAILURE}
    pages |= {parent.id: tags.A_FAILURE} if parent and failures else {}
    run = Run.start(store, f"{version.ref}: {what}", provenance(), run_tags)
    is_logged = False
    try:
        files = {picture.file_name: picture.png for picture in pictures}
        run.log_files(files | {"report.md": report.evaluation_report(version, what, findings, run).encode()})
        shown = {"mlflow.note.content": report.evaluation_note(version, checks_in(findings), run)}
        listed = {tags.LISTED + page: kind for page, kind in pages.items()}
        run.log(metrics, {"version": version.ref, "evaluation": what}, shown | listed)
        is_logged = True
    finally:
        run.end("FINISHED" if is_logged and not failures else "FAILED")
    return run


def failed_gates(store: Store, version: Version) -> list[Check]:
    """The gates that the version's latest evaluation failed. One that broke off before any gate does not count."""
    for run in reversed(search_runs(store, f"tags.`{tags.EVALUATED}` = '{version.id}'", everywhere=True)):
        found = _FAILED_GATE.findall(run.tags.get(tags.SUMMARY, ""))
        if found or run.status == "FINISHED":
            return [Check(gate, "failed", f"{detail.rstrip('.')}, in run {run.id}") for gate, detail in found]
    return []


def later_metrics(store: Store, version: Version) -> list[dict[str, float]]:
    """The figures of each evaluation of this version, oldest first.

    Only our own experiment is searched, since anyone who can create another could otherwise make a gate pass.
    """
    return [
        {
            key: value
            for key, value in run.metrics.items()
            if not (key.startswith(PARENT) and tags.OWN_PARENT in run.tags)
        }
        for run in search_runs(store, f"tags.`{tags.EVALUATED}` = '{version.id}'")
    ]
