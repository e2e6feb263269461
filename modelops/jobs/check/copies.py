"""Copying a source's files as they are."""

import posixpath
from collections.abc import Mapping
from contextlib import closing

from modelops.base.errors import InputError
from modelops.engine.ledger import Contents, sidecar_hashes
from modelops.formats.containers.mlmodel import MLMODEL
from modelops.jobs.check.integrity import file_problems, require_intact, source_problems
from modelops.jobs.check.read_back import read_written
from modelops.jobs.source.source import Source
from modelops.records.file_table import StoredFile
from modelops.storage.files import Files
from modelops.storage.local import LocalLocation
from modelops.storage.location import Location


def copy_files(source: Source, folder: Location) -> dict[str, StoredFile]:
    """Copy a source's file, or all those of a model folder, without anything that modelops added to it."""
    if source.model is None:
        name = posixpath.basename(source.entry)
        return {name: source.files.copy(source.entry, folder.child(name))}
    table = {}
    for path in source.files.paths:
        if path == MLMODEL and source.origin.folder and not source.file:
            folder.child(path).write_bytes(content := source.origin.folder.own_mlmodel())
            table[path] = StoredFile.of(content)
        else:
            table[path] = source.files.copy(path, folder.child(path))
    return table


def copy_verified(source: Source, folder: LocalLocation) -> list[str]:
    """Copy a source into `folder` and check the copy against the record. Returns the paths, the checkpoint's first."""
    table, stored, is_folder = copy_files(source, folder), source.origin.stored, source.model is not None
    entry = source.entry if is_folder else posixpath.basename(source.entry)
    paths = [entry, *table, *([] if is_folder else write_sidecars(source, source.sidecars, entry, folder))]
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
        if not (is_folder and stored and stored.record.operation == "import"):  # imported folders are hashed whole
            copy = read_written(files, entry, is_folder, source.checkpoint, source.policy)
            problems += source_problems(source, Contents.of(copy))
        require_intact(source.origin, problems)
    return paths


def write_sidecars(source: Source, sidecars: Mapping[str, bytes], entry: str, folder: LocalLocation) -> list[str]:
    if entry in sidecars:
        raise InputError(f"{source.label} has a sidecar with the checkpoint's own name, {entry}.")
    for name, content in sidecars.items():
        folder.child(name).write_bytes(content)
    return list(sidecars)
