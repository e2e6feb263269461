"""Getting a source's files onto this machine, as they are or packed otherwise, and checking the copies."""

import posixpath
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from pathlib import Path

from modelops.core.checkpoint import UNKNOWN
from modelops.core.errors import InputError
from modelops.core.findings import checks_in, notes_in, require_passed
from modelops.core.ledger import Contents, sidecar_hashes
from modelops.core.runner import apply_plan
from modelops.formats.containers import TORCH, Packing
from modelops.formats.folders.finding import CHECKPOINT
from modelops.formats.folders.mlmodel import MLMODEL
from modelops.formats.folders.networks import SHARD, Naming
from modelops.formats.folders.sharding import Repack
from modelops.pipeline.behaviour import Validation
from modelops.pipeline.integrity import file_problems, require_intact, source_problems
from modelops.pipeline.packing import FOLDER_FORMATS, package
from modelops.pipeline.plugins import catalogue
from modelops.pipeline.read_back import read_written
from modelops.pipeline.source import Source
from modelops.pipeline.write import copy_files, write_checked
from modelops.storage.files import Files
from modelops.storage.local import LocalLocation


def fetch(source: Source, repack: Repack, folder: LocalLocation) -> tuple[list[str], list[str]]:
    """Fill `folder`. Returns the paths in it, the checkpoint's first, and warnings."""
    if repack != Repack():
        return _convert(source, repack, folder)
    paths, stored = _copy(source, folder), source.origin.stored
    is_child = stored is not None and stored.record.operation == "transform"
    if is_child and source.model and source.model.kind == CHECKPOINT and source.checkpoint.is_program:
        # Whoever pulls a result expects weights that torch.load opens without running anything.
        paths = [_convert(source, Repack(TORCH.name), folder, keeps_name=True)[0][0], *paths]
    return list(dict.fromkeys(paths)), notes_in(source.warnings() if source.model else (), warnings=True)


def leftovers(folder: Path, paths: list[str]) -> list[Path]:
    """Weights of an earlier model in `folder`, which a loader could take instead of those at `paths`, or with them."""
    new = {posixpath.dirname(path): naming for path in paths if (naming := Naming.of(posixpath.basename(path)))}
    found = [
        path for inner in new for path in (folder / inner).glob("*") if path.relative_to(folder).as_posix() not in paths
    ]
    return sorted(path for path in found if Naming.of(path.name) or SHARD.fullmatch(path.name))


def _copy(source: Source, folder: LocalLocation) -> list[str]:
    """It is the copy that is checked, so that what the user gets is what was recorded."""
    table, stored, is_folder = copy_files(source, folder), source.origin.stored, source.model is not None
    entry = source.entry if is_folder else posixpath.basename(source.entry)
    paths = [entry, *table, *([] if is_folder else _write_sidecars(source, source.sidecars, entry, folder))]
    is_as_imported = stored and table[entry].sha256 == stored.record.file_sha256
    if stored and is_as_imported and sidecar_hashes(source.sidecars) == stored.manifest.sidecars:
        return paths
    with closing(Files(folder)) as files:
        problems = []
        if stored is not None:
            start = stored.prefix + (
                posixpath.dirname(source.file) + "/" if is_folder and source.file and "/" in source.file else ""
            )
            copied = (
                {path: start + path for path in table if path != MLMODEL}
                if is_folder
                else {entry: stored.prefix + source.entry}
            )
            problems = file_problems(stored, files, copied)
        if not (is_folder and stored and stored.record.operation == "import"):  # those are hashed whole
            copy = read_written(files, entry, is_folder, source.checkpoint, source.policy)
            problems += source_problems(source, Contents.of(copy))
        require_intact(source.origin, problems)
    return paths


def _convert(
    source: Source, repack: Repack, folder: LocalLocation, keeps_name: bool = False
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
    paths = [written.entry, *written.files, *_write_sidecars(source, written.sidecars, written.entry, folder)]
    return list(dict.fromkeys(paths)), notes_in(written.findings, warnings=True)


def _write_sidecars(source: Source, sidecars: Mapping[str, bytes], entry: str, folder: LocalLocation) -> list[str]:
    if entry in sidecars:
        raise InputError(f"{source.label} has a sidecar with the checkpoint's own name, {entry}.")
    for name, content in sidecars.items():
        folder.child(name).write_bytes(content)
    return list(sidecars)
