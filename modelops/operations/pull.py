"""`modelops pull`: get a checkpoint and its sidecars back as plain files."""

import os
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from modelops.core.errors import InputError
from modelops.core.file_formats import Writer
from modelops.core.findings import checks_in, notes_in, require_passed, warning
from modelops.core.ledger import Contents, sidecar_hashes
from modelops.core.refs import VersionRef, parse_ref
from modelops.formats.containers import TORCH, Packing
from modelops.pipeline.integrity import content_problems, file_problems, require_intact
from modelops.pipeline.output import local_output
from modelops.pipeline.plugins import catalogue, container
from modelops.pipeline.read_back import read_back
from modelops.pipeline.resolve import RefLike
from modelops.pipeline.source import Purpose, Source, open_source, read_packed
from modelops.registry.store import Store
from modelops.storage.atomic import move_into_place, refuse_existing
from modelops.storage.files import Files
from modelops.storage.local import LocalLocation, os_errors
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
    # A version's own bytes can always be had back, even if they are only a piece of a model.
    purpose: Purpose = "look" if writer is None and isinstance(parse_ref(ref), VersionRef) else "use"
    with open_source(Store.at(tracking_uri), ref, file, drop_unknown=True, purpose=purpose) as source:
        name = Path(source.entry).name if writer is None else Path(source.entry).stem + writer.suffix
        sidecars = source.sidecars
        if name in sidecars:
            raise InputError(f"{source.label} has a sidecar with the checkpoint's own name, {name}.")
        targets = [folder / file_name for file_name in (name, *sidecars)]
        refuse_existing(targets, overwrite)
        with scratch_folder(folder) as scratch:
            staged = LocalLocation(scratch)
            warnings = _copy(source, staged, name) if writer is None else _convert(source, staged, name, writer)
            warnings += _of_kept_classes(source, writer)
            for file_name, content in sidecars.items():
                staged.child(file_name).write_bytes(content)
            for target in reversed(targets):
                move_into_place(scratch / target.name, target, overwrite)
    return Pulled(source=source.label, checkpoint=targets[0], files=targets, warnings=warnings)


def _of_kept_classes(source: Source, writer: Writer | None) -> list[str]:
    if not (kept := source.origin.kept_classes) or writer not in (None, TORCH):
        return []
    return [f"The file names Python code that torch.load will import and run, if allowed to: {', '.join(kept)}."]


def _copy(source: Source, folder: LocalLocation, name: str) -> list[str]:
    """It is the copy that is checked, so that what the user gets is what was recorded."""
    origin, stored = source.origin, source.origin.stored
    with folder.child(name).create() as sink:
        sha256 = copy_file(source.opened, sink, "Copying")
    if stored and sha256 == stored.record.file_sha256 and sidecar_hashes(source.sidecars) == stored.manifest.sidecars:
        return []
    packing = replace(source.packing, entry=name)
    with closing(Files(folder)) as files:
        copy = replace(read_packed(files, packing, source.policy)[0], sidecars=source.sidecars)
        problems = content_problems(origin, Contents.of(copy))
        require_intact(origin, [*(file_problems(stored, files, {name: source.entry}) if stored else ()), *problems])
    return []


def _convert(source: Source, folder: LocalLocation, name: str, writer: Writer) -> list[str]:
    checkpoint, origin = source.checkpoint.without_unknown(), source.origin
    packed = container(writer.name).write(checkpoint, Packing(name), folder, ())
    require_intact(origin, content_problems(origin, Contents.of(source.checkpoint)))
    with closing(Files(folder)) as files:
        findings = [
            *source.checkpoint.findings,
            *map(warning, packed.warnings),
            *read_back(files, packed, checkpoint)[0],
        ]
    require_passed(checks_in(findings), f"{source.label} did not pass", "nothing was written.")
    with os_errors("write", name):
        (folder.path / packed.packing.entry).rename(folder.path / name)
    return notes_in(findings, warnings=True)
