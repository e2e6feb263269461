"""Copying a source's files as they are, and checking the copy."""

import posixpath
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import replace

from modelops.base.errors import InputError, StoreError
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.findings import Check, Finding, warning
from modelops.engine.ledger import Contents, sidecar_hashes
from modelops.engine.non_finite import non_finite_findings
from modelops.engine.runner import layout_findings, size_metrics
from modelops.formats.containers.container import FileTable, with_small_files
from modelops.formats.containers.finding import found_again
from modelops.formats.containers.mlmodel import MLMODEL
from modelops.jobs.check.integrity import check_source, file_problems, require_intact, source_problems
from modelops.jobs.check.load import load_findings
from modelops.jobs.source.source import Source
from modelops.jobs.source.wrapping import Wrapping
from modelops.records.manifest import Manifest
from modelops.records.written import Written
from modelops.registry.artifacts.version_files import own_mlmodel
from modelops.storage.files import Files
from modelops.storage.location import Location


def copy_source(source: Source, folder: Location, given: Mapping[str, bytes]) -> FileTable:
    """Copy a source's files, with the `given` ones, and without anything that modelops added to them."""
    return source.container.copy_to(folder, {**_as_before_modelops(source), **given})


def _as_before_modelops(source: Source) -> dict[str, bytes]:
    ours = source.origin.folder
    return {MLMODEL: ours.own_mlmodel()} if ours and source.container.flavours and not source.file else {}


def _copied(source: Source, given: Mapping[str, bytes]) -> dict[str, str]:
    """The path among the source's files of each file that was copied byte for byte, by its path in the copy."""
    changed = {**_as_before_modelops(source), **given}
    return {name: path for name, path in source.container.own_files.items() if name not in changed}


def copy_verified(source: Source, folder: Location) -> list[str]:
    """Copy a source into `folder` and check the copy against the record. Returns the paths, the checkpoint's first."""
    table, stored, container = copy_source(source, folder, {}), source.origin.stored, source.container
    hashes = {path: file.sha256 for path, file in table.items()}
    paths = list(dict.fromkeys([container.own_entry, *table]))
    if stored and hashes == {container.own_entry: stored.record.file_sha256, **stored.manifest.sidecars}:
        return paths
    with closing(Files(folder)) as files:
        places = {name: source.prefix + path for name, path in _copied(source, {}).items()}
        problems = file_problems(stored, files, places) if stored else []
        if problems or not (stored and stored.record.operation == "import"):  # an import's files are hashed whole
            copy = found_again(files, container, container.decoder)
            problems += source_problems(source, Contents.of(copy.checkpoint))
        require_intact(source.origin, problems)
    return paths


def write_import(source: Source, given: Mapping[str, bytes], folder: Location, wrapping: Wrapping) -> Written:
    """Copy a source and check the copy. The digest is taken from the copy, so it describes what was written."""
    container, original, inner = source.container, source.checkpoint, wrapping.folder
    table = copy_source(source, folder.child(inner) if inner else folder, given)
    if any(table[name].sha256 != container.files.sha256(path) for name, path in _copied(source, given).items()):
        raise StoreError(f"{source.label} changed while it was being read.", "run it again.")
    table = with_small_files({posixpath.join(inner, name): table[name] for name in table}, wrapping.files, folder)
    with closing(Files(folder)) as files:
        copy = found_again(files, wrapping.arrangement, container.decoder)
        contents = Contents.of(copy.checkpoint)
        carried = original.carried if given or inner else contents.carried
        as_found = replace(contents, sidecars=sidecar_hashes(original.sidecars), carried=carried)
        if (intact := check_source(source, as_found)).outcome == "failed":
            return Written([intact], None)
        findings = [
            *original.findings,
            *source.warnings(),
            intact,
            Check("the stored copy reads back", "passed", "every tensor was read from it and hashed"),
            *(advice := list(_structure(copy.usable.without_unknown(), is_served=bool(inner)))),
            *size_metrics(contents, advice),
            *non_finite_findings(contents),
        ]
        mlmodel, digests = own_mlmodel(files, copy), [Manifest.of(as_found).digest]
        written = Written(findings, None, copy.entry, table, Manifest.of(contents), mlmodel, digests)
        return replace(written, format=copy.format, is_program=copy.checkpoint.is_program)


def _structure(checkpoint: Checkpoint, *, is_served: bool) -> Iterator[Finding]:
    """Run the structural checks. A faulty checkpoint must be importable to be mended, so a failure is a warning.

    That does not hold for one that `is_served`, which would make its predictions with random weights.
    """
    try:
        for finding in (*layout_findings(checkpoint), *load_findings(checkpoint)):
            if isinstance(finding, Check) and finding.outcome == "failed" and not is_served:
                yield warning(f"It fails the check '{finding.name}': {finding.detail}")
            else:
                yield finding
    except InputError as error:
        yield warning(f"Its layout could not be checked: {error.message}")
