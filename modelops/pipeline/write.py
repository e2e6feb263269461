"""Streaming a transform's result to its place, and checking it on the way and once it is there."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace

from modelops.core.checkpoint import Checkpoint
from modelops.core.errors import CheckError, InputError
from modelops.core.file_formats import Writer
from modelops.core.findings import Check, Finding, StreamCheck, failures_in, metrics_in, warning
from modelops.core.ledger import Contents, Ledger
from modelops.core.manifest import Manifest
from modelops.core.runner import Outcome, measure
from modelops.core.streams import ByteSource
from modelops.core.tensor_stream import scan
from modelops.core.text import counted
from modelops.formats.torch_write import write_torch
from modelops.pipeline.behaviour import Validation, behaviour, sample
from modelops.pipeline.plugins import TORCH
from modelops.pipeline.source import Source, index
from modelops.storage.location import Location

_READS_BACK = "the written file reads back"


@dataclass(frozen=True)
class Written:
    findings: Sequence[Finding]
    ledger: Ledger
    manifest: Manifest | None = None
    """None if a structural check had failed, so that nothing was written."""


def write_checked(
    source: Source, outcome: Outcome, validation: Validation, target: Location, writer: Writer = TORCH
) -> Written:
    """Write the result to `target`. The caller keeps the file only if no check among the findings failed."""
    findings = [*outcome.findings, *map(warning, source.flavour_warnings())]
    if failures_in(findings):
        return Written(findings, outcome.planned_ledger)

    tensors = dict(outcome.after.tensors)
    watchers = [finding.start(tensors) for finding in findings if isinstance(finding, StreamCheck)]
    observers = [watcher.see for watcher in watchers]
    with target.create() as sink:
        if writer is TORCH:
            findings += map(warning, write_torch(outcome.result.tree, sink, observers))
        else:
            findings += map(warning, writer.write(outcome.result, sink))
            scan(tensors.values(), "Checking", observers)
    findings += [watcher.verdict() for watcher in watchers]
    findings += [source.check_intact(outcome.before), *measure(outcome)]
    manifest = Manifest.of(outcome.after)

    with closing(target.open()) as file:
        result = outcome.result
        if writer is TORCH:
            check, result = _read_back(file, outcome)
            findings.append(check)
        if not failures_in(findings):
            findings += sample(result, validation.samples)
            findings += behaviour(validation, result, parent_for(source, result))
            findings += validation.gates(metrics_in(findings))
    return Written(findings, outcome.ledger, manifest)


def parent_for(source: Source, child: Checkpoint) -> Checkpoint:
    """The source as it can be run beside `child`. Without sidecars of its own, it borrows the child's."""
    parent = source.checkpoint
    return parent if parent.sidecars else replace(parent, sidecars=child.sidecars)


def _read_back(file: ByteSource, outcome: Outcome) -> tuple[Check, Checkpoint]:
    try:
        stored = replace(index(file, drop_unknown=False)[0], sidecars=outcome.result.sidecars)
    except (InputError, CheckError) as error:
        return Check(_READS_BACK, "failed", error.message), outcome.result
    expected, found = _outline(outcome.after), _outline(Contents.of(stored))
    detail = f"the paths, types and shapes of {counted(len(expected.tensors), 'tensor')}, and the other values"
    return Check.of(_READS_BACK, expected.differences(found), detail), stored


def _outline(contents: Contents) -> Manifest:
    tensors = {path: (tensor.dtype.name, tensor.shape, "") for path, tensor in contents.tensors.items()}
    return Manifest(tensors, contents.values, contents.sidecars)
