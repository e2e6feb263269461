"""Streaming a checkpoint to its place, and checking it on the way and once it is there."""

import posixpath
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import replace

from modelops.core.checkpoint import Checkpoint
from modelops.core.errors import InputError, StoreError
from modelops.core.file_table import StoredFile
from modelops.core.findings import Check, Finding, Metric, StreamCheck, failures_in, metrics_in, warning
from modelops.core.ledger import Contents, sidecar_hashes
from modelops.core.left_out import with_left_out
from modelops.core.manifest import Manifest
from modelops.core.non_finite import non_finite_findings
from modelops.core.runner import Outcome, layout_findings, measure
from modelops.core.written import Written
from modelops.formats.containers import Container, Packing
from modelops.pipeline.behaviour import Validation, behaviour, bundle_of, parent_for, sample
from modelops.pipeline.integrity import check_source
from modelops.pipeline.read_back import read_back
from modelops.pipeline.source import Source, read_packed
from modelops.storage.files import Files
from modelops.storage.location import Location
from modelops.storage.transfer import copy_file


def write_checked(
    source: Source, outcome: Outcome, validation: Validation, container: Container, folder: Location
) -> Written:
    """Write a transform's result into `folder`, read it back, and measure what `validation` asks for."""
    findings = [*outcome.findings, *source.flavour_warnings()]
    if failures_in(findings):
        return Written(findings, outcome.planned_ledger)

    result = outcome.result.map_tensors(lambda path, _: outcome.after.tensors[path])  # with origins in the source
    result = replace(result, reading=source.checkpoint.reading)  # which a step that builds a new checkpoint loses
    watchers = [finding.start(dict(outcome.after.tensors)) for finding in findings if isinstance(finding, StreamCheck)]
    packed = container.write(result, source.packing, folder, [watcher.see for watcher in watchers])
    findings += map(warning, packed.warnings)
    findings += [*(watcher.verdict() for watcher in watchers), check_source(source, outcome.before)]
    with closing(Files(folder)) as files:
        read, stored, held = read_back(files, packed, result)
        is_whole = held is result
        described = outcome if is_whole else replace(outcome, after=Contents.of(held), result=held)
        findings += [*measure(outcome, described), *read]
        if not failures_in(findings):
            # A format that keeps only a part of the checkpoint may have left out what the network needs to run.
            network = stored if stored and is_whole else result
            findings += sample(network, validation.samples)
            findings += behaviour(validation, network, parent_for(source.checkpoint, network))
            findings += validation.gates(metrics_in(findings))
    return Written(
        findings,
        with_left_out(described.ledger, source.checkpoint.reading.left_out),
        packed.packing.entry,
        packed.weight_files,
        Manifest.of(described.after),
        result.sidecars,
        source.origin.recorded_digest or Manifest.of(outcome.before).digest,
    )


def with_bundle(written: Written, checkpoint: Checkpoint, *, opens_with_torch_load: bool = True) -> Written:
    """For a version: the code that serves it, or a note on why there is none."""
    if failures_in(written.findings):
        return written
    bundle, note = bundle_of(checkpoint, opens_with_torch_load)
    return replace(written, findings=[*written.findings, note], bundle=bundle)


def copy_checked(source: Source, sidecars: Mapping[str, bytes], folder: Location) -> Written:
    """Copy an import's file into `folder`. Its digest is taken from the copy, so it describes what was written."""
    entry = posixpath.basename(source.entry)
    with folder.child(entry).create() as sink:
        if copy_file(source.opened, sink, "Copying") != source.file_sha256:
            raise StoreError(f"{source.label} changed while it was being read.", "run it again.")
    with closing(Files(folder)) as files:
        stored = replace(read_packed(files, Packing(entry), source.policy)[0], sidecars=sidecars)
        contents = Contents.of(stored)
        as_found = replace(contents, sidecars=sidecar_hashes(source.checkpoint.sidecars))
        if (intact := check_source(source, as_found)).outcome == "failed":
            return Written([intact], None)
        findings = [
            *source.checkpoint.findings,
            *source.flavour_warnings(),
            intact,
            Check("the stored copy reads back", "passed", "every tensor was read from it and hashed"),
            *_as_advice(stored.without_unknown()),
            Metric("tensors", len(contents.tensors)),
            *non_finite_findings(contents),
        ]
        table = {entry: StoredFile(source.opened.size, source.file_sha256)}
        written = Written(findings, None, entry, table, Manifest.of(contents), sidecars, Manifest.of(as_found).digest)
        return with_bundle(written, stored, opens_with_torch_load=source.packing.opens_with_torch_load)


def _as_advice(checkpoint: Checkpoint) -> Iterator[Finding]:
    """The layout's checks. Importing is how a faulty checkpoint comes to be mended, so they only warn."""
    try:
        for finding in layout_findings(checkpoint):
            if isinstance(finding, Check) and finding.outcome == "failed":
                yield warning(f"It fails the check '{finding.name}': {finding.detail}")
            else:
                yield finding
    except InputError as error:
        yield warning(f"Its layout could not be checked: {error.message}")
