"""Downloading a source's files, as they are or in another format, and checking the copies."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import PurePosixPath

from modelops.checkpoint.acceptance import accepting
from modelops.checkpoint.checkpoint import UNKNOWN
from modelops.checkpoint.findings import Finding, checks_in, require_passed
from modelops.engine.runner import apply_plan
from modelops.formats.containers.container import TORCH
from modelops.formats.containers.output_format import OutputFormat
from modelops.jobs.check.behaviour import Validation
from modelops.jobs.check.copies import copy_verified
from modelops.jobs.check.losses import with_losses_checked
from modelops.jobs.check.result import check_result
from modelops.jobs.plugins.installed import catalogue
from modelops.jobs.source.source import Source
from modelops.jobs.write.derivation import Derivation, Derived
from modelops.storage.local import LocalLocation
from modelops.storage.scratch import scratch_folder


def fetch(
    source: Source, wanted: OutputFormat, folder: LocalLocation, accept: Collection[str]
) -> tuple[list[str], Sequence[Finding]]:
    """Download `source` into the empty `folder`. Returns the paths written, the checkpoint's first, and findings."""
    if wanted:
        derived = _converted(source, wanted, accept)
        if (package := derived.package) and wanted.format == TORCH.name and not package.is_folder:
            derived = replace(derived, package=replace(package, entry=PurePosixPath(package.entry).stem + TORCH.suffix))
        return _write(derived, folder)
    checks = accepting(checks_in(source.checkpoint.findings), accept) if source.purpose != "look" else ()
    require_passed(checks, f"{source.label} did not pass", "nothing was written.")
    paths, stored = copy_verified(source, folder), source.origin.stored
    if stored and stored.record.operation == "transform" and source.container.flavours and source.checkpoint.is_program:
        # Whoever pulls a result expects weights that torch.load opens without running anything.
        with scratch_folder(folder.path) as scratch:
            (entry, *_), _ = _write(_converted(source, OutputFormat(TORCH.name), accept), LocalLocation(scratch))
            (scratch / entry).replace(folder.path / entry)
        paths = list(dict.fromkeys([entry, *paths]))
    return paths, [*checks, *source.warnings()]


def _converted(source: Source, wanted: OutputFormat, accept: Collection[str]) -> Derived:
    # A faulty checkpoint can be pulled too, so its layout's checks are not run.
    checkpoint = source.checkpoint
    outcome = apply_plan(catalogue(), source.label, replace(checkpoint, layout=UNKNOWN), (), source.usable.sidecars)
    outcome = replace(outcome, result=replace(outcome.result, layout=checkpoint.layout))
    derivation = Derivation(catalogue(), source, (), {}, accept=accept)
    derived = derivation.pack(derivation.with_findings(outcome), wanted, as_one_file=not wanted.fits_a_version)
    return with_losses_checked(derived)


def _write(derived: Derived, folder: LocalLocation) -> tuple[list[str], Sequence[Finding]]:
    written = check_result(derived, folder, *derived.write(folder), Validation(samples=0))
    label = derived.derivation.source.label
    require_passed(checks_in(written.findings), f"{label} did not pass", "nothing was written.")
    return list(dict.fromkeys([written.entry, *written.files])), written.findings
