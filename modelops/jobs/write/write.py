"""Streaming a checkpoint to its place, and checking it on the way and once it is there."""

import logging
import posixpath
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import replace

from modelops.base.errors import InputError, StoreError
from modelops.base.limits import MAX_SIDECAR_BYTES
from modelops.base.text import some
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.findings import (
    Check,
    Finding,
    Note,
    failures_in,
    metrics_in,
    observers_of,
    start_watchers,
    warning,
)
from modelops.engine.ledger import Contents, sidecar_hashes
from modelops.engine.left_out import with_left_out
from modelops.engine.non_finite import non_finite_findings
from modelops.engine.runner import layout_findings, measure, size_metrics
from modelops.formats.containers.container import Packing
from modelops.formats.containers.folders.finding import FolderPacking
from modelops.formats.containers.mlmodel import MLMODEL
from modelops.jobs.check.behaviour import Validation, behaviour, bundle_of, sample
from modelops.jobs.check.copies import copy_files
from modelops.jobs.check.evaluation import evaluate_written
from modelops.jobs.check.integrity import check_source
from modelops.jobs.check.read_back import read_back, read_written
from modelops.jobs.source.source import Source, kept_classes
from modelops.jobs.write.packing import Package
from modelops.records.file_table import StoredFile
from modelops.records.manifest import Manifest
from modelops.records.written import Written
from modelops.storage.files import Files
from modelops.storage.location import Location

log = logging.getLogger(__name__)


def write_checked(source: Source, package: Package, validation: Validation, folder: Location) -> Written:
    """Write a transform's result into `folder`, read it back, and measure what `validation` asks for."""
    outcome = package.outcome
    findings = [*outcome.findings, *source.warnings()]
    if failures_in(findings):
        return Written(findings, outcome.planned_ledger)

    # A step that builds a new checkpoint loses how its source was read.
    reading = replace(source.checkpoint.reading, kept_classes=kept_classes([source, *package.other_parents]))
    result = replace(outcome.traced, reading=reading)
    watchers = start_watchers(findings, outcome.after.tensors)
    log.info("writing the result of %s to %s", source.label, folder)
    packed = package.container.write(result, package.like, folder, observers_of(watchers))
    findings += map(warning, packed.warnings)
    findings += [*(watcher.verdict() for watcher in watchers), check_source(source, outcome.before)]
    others = [(other, Contents.of(other.checkpoint)) for other in package.other_parents]
    findings += [check_source(other, contents, other.label) for other, contents in others]
    parents = [(source, outcome.before), *others]
    evaluated: list[Finding] = []
    with closing(Files(folder)) as files:
        log.info("checking what was written")
        read, stored, held = read_back(files, packed, result)
        is_whole = held is result
        described = outcome if is_whole else replace(outcome, after=Contents.of(held), result=held)
        findings += [*measure(outcome, described), *read]
        if not failures_in(findings):
            # A format that keeps only a part of the checkpoint may have left out what the network needs to run.
            network = stored if stored and is_whole and not packed.is_folder else result
            network = (
                replace(network, sidecars={**network.sidecars, **source.lent_sidecars}) if packed.is_folder else network
            )
            findings += sample(network, validation.samples)
            base = validation.parent or source
            evaluated += behaviour(validation, network, base)
            if validation.function is not None:
                taken = metrics_in([*findings, *evaluated])
                evaluated += evaluate_written(validation.function, files, packed, result.sidecars, base, taken)
            findings += evaluated
            findings += validation.gates(metrics_in(findings), base)
    return Written(
        findings,
        with_left_out(described.ledger, source.checkpoint.reading.left_out),
        packed.packing.entry,
        packed.files,
        Manifest.of(described.after),
        _still_to_store(result.sidecars, packed.is_folder),
        [parent.origin.recorded_digest or Manifest.of(contents).digest for parent, contents in parents],
        evaluated=tuple(metrics_in(evaluated)),
    )


def _still_to_store(sidecars: Mapping[str, bytes], is_folder: bool) -> Mapping[str, bytes]:
    return {name: content for name, content in sidecars.items() if name == MLMODEL or not is_folder}


def with_loading_note(written: Written, checkpoint: Checkpoint, like: Packing, *, is_torch_file: bool) -> Written:
    """Add a note on how the version is loaded, and the code that serves it if modelops has any."""
    if failures_in(written.findings):
        return written
    if not isinstance(like, FolderPacking):
        bundle, note = bundle_of(checkpoint, is_torch_file)
    elif like.flavours:
        bundle, note = None, Note(f"This version keeps the MLflow flavour {some(like.flavours)}.")
    else:
        bundle, note = None, Note(f"This version is a {like.kind} folder, which `modelops pull` gives back.")
    return replace(written, findings=[*written.findings, note], bundle=bundle)


def copy_checked(source: Source, given: Mapping[str, bytes], folder: Location) -> Written:
    """Copy an import's files into `folder`. Its digest is taken from the copy, so it describes what was written."""
    log.info("copying %s to %s", source.label, folder)
    table, is_folder = copy_files(source, folder), source.model is not None
    entry = source.entry if is_folder else posixpath.basename(source.entry)
    for path, file in table.items():
        is_rewritten = path == MLMODEL and source.origin.folder is not None
        if not is_rewritten and file.sha256 != source.files.sha256(path if is_folder else source.entry):
            raise StoreError(f"{source.label} changed while it was being read.", "run it again.")
    for name, content in given.items() if is_folder else ():
        folder.child(name).write_bytes(content)
        table[name] = StoredFile.of(content)
    with closing(Files(folder, is_read_once=True)) as files:
        stored = read_written(files, entry, is_folder, source.checkpoint.with_sidecars(given), source.policy)
        contents, original = Contents.of(stored), source.checkpoint
        as_found = replace(
            contents,
            sidecars=sidecar_hashes(original.sidecars),
            carried=original.carried if given else contents.carried,
        )
        if (intact := check_source(source, as_found)).outcome == "failed":
            return Written([intact], None)
        findings = [
            *original.findings,
            *source.warnings(),
            intact,
            Check("the stored copy reads back", "passed", "every tensor was read from it and hashed"),
            *(advice := list(_as_advice(stored.without_unknown().with_sidecars(source.lent_sidecars)))),
            *size_metrics(contents, advice),
            *non_finite_findings(contents),
        ]
        sidecars = _still_to_store(stored.sidecars, is_folder)
        if is_folder and sidecars:
            sidecars = {MLMODEL: files.location(MLMODEL).read_bytes(MAX_SIDECAR_BYTES)}
        written = Written(findings, None, entry, table, Manifest.of(contents), sidecars, [Manifest.of(as_found).digest])
        return with_loading_note(written, stored, source.packing, is_torch_file=source.packing.opens_with_torch_load)


def _as_advice(checkpoint: Checkpoint) -> Iterator[Finding]:
    """Run the layout's checks, with failures as warnings: a faulty checkpoint must be importable to be mended."""
    try:
        for finding in layout_findings(checkpoint):
            if isinstance(finding, Check) and finding.outcome == "failed":
                yield warning(f"It fails the check '{finding.name}': {finding.detail}")
            else:
                yield finding
    except InputError as error:
        yield warning(f"Its layout could not be checked: {error.message}")
