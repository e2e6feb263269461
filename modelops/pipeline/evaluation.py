"""Giving a user's function what `pull` would give. It gets a copy, so nothing that it does can harm a version."""

from collections.abc import Mapping

from modelops.core.findings import Finding, failures_in
from modelops.formats.containers import Packed
from modelops.pipeline.copies import copy_verified
from modelops.pipeline.own_metrics import Evaluator
from modelops.pipeline.source import Source
from modelops.storage.files import Files
from modelops.storage.local import LocalLocation
from modelops.storage.scratch import scratch_folder


def evaluate_written(
    function: Evaluator, files: Files, packed: Packed, sidecars: Mapping[str, bytes], parent: Source
) -> list[Finding]:
    """Evaluate a result that is written but not yet registered, and then its parent."""
    with scratch_folder() as scratch:
        folder = LocalLocation(scratch)
        for path in packed.files:
            files.copy(path, folder.child(path))
        for name, content in sidecars.items():
            if name not in packed.files:
                folder.child(name).write_bytes(content)
        findings = function.measure(scratch if packed.is_folder else scratch / packed.packing.entry)
    return _with_parent(function, findings, parent)


def evaluate_stored(function: Evaluator, stored: Source, parent: Source | None) -> list[Finding]:
    """Evaluate a stored result and its parent.

    `parent` is None if no step ran; the result's metrics then count for both.
    """
    return _with_parent(function, _measure(function, stored), parent)


def _with_parent(function: Evaluator, findings: list[Finding], parent: Source | None) -> list[Finding]:
    if failures_in(findings):
        return findings
    return [*findings, *function.as_of_the_parent(findings if parent is None else _measure(function, parent))]


def _measure(function: Evaluator, source: Source) -> list[Finding]:
    with scratch_folder() as scratch:
        entry, *_ = copy_verified(source, LocalLocation(scratch))
        return function.measure(scratch if source.model else scratch / entry)
