"""`modelops pull`: get a checkpoint and its sidecars back as plain files."""

import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from modelops.core.errors import CheckError, InputError
from modelops.core.file_formats import Writer
from modelops.core.findings import notes_in
from modelops.core.ledger import Contents
from modelops.formats.containers import Packing
from modelops.pipeline.integrity import imported_sha256, require_contents
from modelops.pipeline.output import local_output
from modelops.pipeline.plugins import catalogue
from modelops.pipeline.resolve import RefLike
from modelops.pipeline.source import Source, open_source, read_packed
from modelops.registry.store import Store
from modelops.storage.atomic import move_into_place, refuse_existing
from modelops.storage.files import Files
from modelops.storage.local import LocalLocation
from modelops.storage.scratch import scratch_folder
from modelops.storage.transfer import copy_file


@dataclass(frozen=True, kw_only=True)
class Pulled:
    source: str
    checkpoint: Path
    files: Sequence[Path]
    """The checkpoint, then its sidecars."""
    warnings: Sequence[str]


def pull(
    ref: RefLike,
    output: str | os.PathLike[str],
    *,
    output_format: str | None = None,
    overwrite: bool = False,
    file: str | None = None,
    tracking_uri: str | None = None,
) -> Pulled:
    """Copy the checkpoint and its sidecars into the folder `output`, checked against the recorded digest.

    `output_format` is `--as`. Without it, the file's bytes are those that were stored.
    """
    folder = local_output(output)
    writer = None if output_format is None else catalogue().writer(output_format)
    with open_source(Store.at(tracking_uri), ref, file, drop_unknown=True) as source:
        name = Path(source.entry).name if writer is None else Path(source.entry).stem + writer.suffix
        sidecars = source.checkpoint.sidecars
        if name in sidecars:
            raise InputError(f"{source.label} has a sidecar with the checkpoint's own name, {name}.")
        targets = [folder / file_name for file_name in (name, *sidecars)]
        refuse_existing(targets, overwrite)
        with scratch_folder(folder) as scratch:
            staged = LocalLocation(scratch / name)
            warnings = _copy(source, staged) if writer is None else _convert(source, staged, writer)
            for file_name, content in sidecars.items():
                LocalLocation(scratch / file_name).write_bytes(content)
            for target in reversed(targets):
                move_into_place(scratch / target.name, target, overwrite)
    return Pulled(source=source.label, checkpoint=targets[0], files=targets, warnings=warnings)


def _copy(source: Source, target: LocalLocation) -> list[str]:
    with target.create() as sink:
        sha256 = copy_file(source.opened, sink, "Copying")
    with closing(Files(target)) as files:
        copy = replace(read_packed(files, Packing(target.name), True)[0], sidecars=source.checkpoint.sidecars)
        require_contents(source.origin, Contents.of(copy))
    if imported_sha256(source.origin) not in (None, sha256):
        raise CheckError(
            f"the file of {source.label} is not the one that was imported.", "restore it from a good copy."
        )
    return []


def _convert(source: Source, target: LocalLocation, writer: Writer) -> list[str]:
    with target.create() as sink:
        warnings = list(writer.write(source.checkpoint.without_unknown(), sink))
    require_contents(source.origin, Contents.of(source.checkpoint))
    return [*notes_in(source.checkpoint.findings, warnings=True), *warnings]
