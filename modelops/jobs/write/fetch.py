"""Downloading a source's files, as they are or in another format, and checking the copies."""

from dataclasses import replace
from pathlib import Path

from modelops.checkpoint.checkpoint import UNKNOWN
from modelops.checkpoint.findings import checks_in, notes_in, require_passed
from modelops.engine.runner import apply_plan
from modelops.formats.containers.container import TORCH, Packing
from modelops.formats.containers.folders.finding import CHECKPOINT
from modelops.formats.containers.output_format import OutputFormat
from modelops.jobs.check.behaviour import Validation
from modelops.jobs.check.copies import copy_verified, write_sidecars
from modelops.jobs.plugins.installed import catalogue
from modelops.jobs.source.source import Source
from modelops.jobs.write.packing import FOLDER_FORMATS, package
from modelops.jobs.write.write import write_checked
from modelops.storage.local import LocalLocation


def fetch(source: Source, repack: OutputFormat, folder: LocalLocation) -> tuple[list[str], list[str]]:
    """Download `source` into `folder`. Returns the paths written, the checkpoint's first, and warnings."""
    if repack != OutputFormat():
        return _convert(source, repack, folder)
    paths, stored = copy_verified(source, folder), source.origin.stored
    is_child = stored is not None and stored.record.operation == "transform"
    if is_child and source.model and source.model.kind == CHECKPOINT and source.checkpoint.is_program:
        # Whoever pulls a result expects weights that torch.load opens without running anything.
        paths = [_convert(source, OutputFormat(TORCH.name), folder, keeps_name=True)[0][0], *paths]
    return list(dict.fromkeys(paths)), notes_in(source.warnings() if source.model else (), warnings=True)


def _convert(
    source: Source, repack: OutputFormat, folder: LocalLocation, keeps_name: bool = False
) -> tuple[list[str], list[str]]:
    # A faulty checkpoint can be pulled too, so its layout's checks are not run.
    checkpoint = source.checkpoint
    outcome = apply_plan(catalogue(), source.label, replace(checkpoint, layout=UNKNOWN), (), source.lent_sidecars)
    outcome = replace(outcome, result=replace(outcome.result, layout=checkpoint.layout))
    packaged = package(source, outcome, repack, as_one_file=repack.format not in (None, *FOLDER_FORMATS))
    if repack.format == TORCH.name and not (packaged.is_folder or keeps_name):
        packaged = replace(packaged, like=Packing(Path(packaged.like.entry).stem + TORCH.suffix))
    written = write_checked(source, packaged, Validation(samples=0), folder)
    require_passed(checks_in(written.findings), f"{source.label} did not pass", "nothing was written.")
    paths = [written.entry, *written.files, *write_sidecars(source, written.sidecars, written.entry, folder)]
    return list(dict.fromkeys(paths)), notes_in(written.findings, warnings=True)
