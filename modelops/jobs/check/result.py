"""Checking a result that has just been written: its parents, its files, its behaviour and the gates."""

import logging
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace

from modelops.checkpoint.findings import Finding, failures_in, metrics_in
from modelops.engine.ledger import Contents
from modelops.engine.left_out import with_left_out
from modelops.engine.runner import measure
from modelops.formats.containers.container import FileTable
from modelops.jobs.check.behaviour import Validation
from modelops.jobs.check.evaluation import Subject, evaluate
from modelops.jobs.check.integrity import check_source
from modelops.jobs.check.read_back import read_back
from modelops.jobs.write.derivation import Derived
from modelops.records.manifest import Manifest
from modelops.records.written import Written
from modelops.registry.artifacts.version_files import own_mlmodel
from modelops.storage.files import Files
from modelops.storage.location import Location

log = logging.getLogger(__name__)


def check_result(
    derived: Derived, folder: Location, table: FileTable, seen: Sequence[Finding], validation: Validation
) -> Written:
    """Check the files of `table` in `folder`. `seen` is what was found while they were written."""
    source, outcome, package = derived.derivation.source, derived.outcome, derived.package
    findings = [*outcome.findings, *source.warnings(), *seen]
    if package is None:
        return Written(findings, outcome.planned_ledger)

    others = [(other, Contents.of(other.checkpoint)) for other in derived.derivation.others]
    findings.append(check_source(source, outcome.before))
    findings += [check_source(other, contents, other.label) for other, contents in others]
    evaluated: list[Finding] = []
    with closing(Files(folder)) as files:
        log.info("checking what was written")
        read, stored, held = read_back(files, package)
        is_whole = held is package.checkpoint
        described = outcome if is_whole else replace(outcome, after=Contents.of(held), result=held)
        findings += [*measure(outcome, described), *read]
        if not failures_in(findings):
            # A format that keeps only a part of the checkpoint may have left out what the network needs to run.
            subject = Subject.written(stored.usable if stored and is_whole else outcome.result, files, package)
            known = metrics_in(findings)
            evaluated = evaluate(validation, subject, source, known, taken=known)
        mlmodel = own_mlmodel(files, package)
    parents = [(source, outcome.before), *others]
    return Written(
        [*findings, *evaluated],
        with_left_out(described.ledger, source.checkpoint.reading.left_out),
        package.entry,
        table,
        Manifest.of(described.after),
        mlmodel,
        [parent.origin.recorded_digest or Manifest.of(contents).digest for parent, contents in parents],
        evaluated=tuple(metrics_in(evaluated)),
        format=stored.format if stored else "",
        is_program=bool(stored and stored.checkpoint.is_program),
    )
