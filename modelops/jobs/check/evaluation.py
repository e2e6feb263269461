"""Giving a user's function what `pull` would give. It gets a copy, so nothing that it does can harm a version."""

from collections.abc import Collection

from modelops.checkpoint.findings import Finding, failures_in
from modelops.formats.containers.container import Package
from modelops.jobs.check.behaviour import NoParent
from modelops.jobs.check.copies import copy_verified
from modelops.jobs.check.own_metrics import Evaluator
from modelops.jobs.source.source import Source
from modelops.storage.files import Files
from modelops.storage.local import LocalLocation
from modelops.storage.scratch import scratch_folder


def evaluate_written(
    function: Evaluator,
    files: Files,
    package: Package,
    parent: Source | NoParent,
    taken: Collection[str],
) -> list[Finding]:
    """Evaluate a result that is written but not yet registered, and then its parent.

    `taken` has the names of the metrics that the result has already.
    """
    with scratch_folder() as scratch:
        for path in files.paths:
            files.copy(path, LocalLocation(scratch).child(path))
        findings = function.measure(package.path_to_load(scratch), taken)
    return _with_parent(function, findings, parent, taken)


def evaluate_stored(
    function: Evaluator, stored: Source, parent: Source | NoParent, taken: Collection[str]
) -> list[Finding]:
    """Evaluate a stored result and its parent."""
    return _with_parent(function, _measure(function, stored, taken), parent, taken)


def _with_parent(
    function: Evaluator, findings: list[Finding], parent: Source | NoParent, taken: Collection[str]
) -> list[Finding]:
    if failures_in(findings) or isinstance(parent, NoParent):
        return findings
    return [*findings, *function.as_of_the_parent(_measure(function, parent, taken))]


def _measure(function: Evaluator, source: Source, taken: Collection[str]) -> list[Finding]:
    with scratch_folder() as scratch:
        copy_verified(source, LocalLocation(scratch))
        return function.measure(source.container.path_to_load(scratch), taken)
