"""`modelops pull`: get a checkpoint and its sidecars, or a model folder, back as plain files."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from modelops.base.arguments import checked_arguments
from modelops.base.text import some
from modelops.checkpoint.acceptance import check_ids
from modelops.checkpoint.findings import Check, checks_in, notes_in
from modelops.formats.containers.container import TORCH
from modelops.formats.containers.earlier import earlier_files, holds_weights
from modelops.formats.containers.output_format import OutputFormat, parse_size
from modelops.jobs.fetch import fetch
from modelops.jobs.plugins.installed import catalogue
from modelops.jobs.source.resolve import RefLike
from modelops.jobs.source.source import Purpose, Source, open_source, purpose_to_show
from modelops.jobs.write.output import local_output
from modelops.jobs.write.replacing import refuse_losing_a_program, require_replaceable_files
from modelops.registry.client.store import Store
from modelops.storage.local import LocalLocation, os_errors
from modelops.storage.publish import staged_for


@dataclass(frozen=True, kw_only=True)
class Pulled:
    """The result of `pull`: the local files that were written."""

    source: str
    checkpoint: Path
    """The checkpoint's file or, for a model folder, its weight file or index."""
    files: Sequence[Path]
    """Every file that was written, starting with `checkpoint`."""
    checks: Sequence[Check]
    warnings: Sequence[str]


@checked_arguments
def pull(
    ref: RefLike,
    output: str | os.PathLike[str],
    *,
    output_format: str | None = None,
    max_shard_size: str | int | None = None,
    overwrite: bool = False,
    file: str | None = None,
    accept: str | Sequence[str] = (),
    tracking_uri: str | None = None,
) -> Pulled:
    """Copy a checkpoint and its sidecars, or a model folder's files, to a local folder, checking their hashes.

    Without `output_format` and `max_shard_size`, the copies have exactly the bytes that were stored.

    Args:
        ref: A version such as `jasper@v2`, a path or a URI.
        output: The local folder to write to.
        output_format: A format to convert to, such as `safetensors`. This is `--as` on the command line.
        max_shard_size: Reshard a model folder to this size, in bytes or as text such as `2GB`.
        overwrite: Replace the earlier model in `output`, and any other file there that has a new file's name.
        file: Which checkpoint to read, if `ref` holds several.
        accept: Checks that may fail, by the ids that their refusals give.
        tracking_uri: The MLflow store. By default, `MLFLOW_TRACKING_URI` or else `./mlflow.db`.

    Raises:
        InputError: `ref` cannot be read or does not fit the format, or a file exists and `overwrite` is not set.
        CheckError: The stored files do not match what was recorded.
        StoreError: The registry or the storage failed.
    """
    folder, accepted = local_output(output), check_ids(accept)
    name = None if output_format is None else catalogue().writer(output_format).name
    wanted = OutputFormat(name, None if max_shard_size is None else parse_size(max_shard_size))
    purpose: Purpose = "use" if wanted else purpose_to_show(ref)
    with open_source(Store.at(tracking_uri), ref, file, drop_unknown=True, purpose=purpose) as source:
        if not wanted:  # the names are known, so a refusal need not wait for the copy
            _displaced(source, folder, [source.container.own_entry], overwrite)
        with staged_for(folder, inside=True) as staged:
            paths, findings = fetch(source, wanted, LocalLocation(staged.path), accepted)
            order = sorted(paths, key=lambda path: (path != paths[0], not holds_weights(path)))
            replaced = staged.add_to_target(order, lambda: _displaced(source, folder, paths, overwrite))
    warnings = notes_in(findings, warnings=True)
    if (kept := source.origin.kept_classes) and wanted.format in (None, TORCH.name):
        warnings.append(
            f"The file names Python code that torch.load will import and run, if allowed to: {', '.join(kept)}."
        )
    if deleted := [path for path in replaced if path not in paths]:
        warnings.append(
            f"A loader would use these files of the earlier model, so they went with it: {some(deleted, 30)}."
        )
    targets = [folder / path for path in paths]
    return Pulled(
        source=source.label, checkpoint=targets[0], files=targets, checks=checks_in(findings), warnings=warnings
    )


def _displaced(source: Source, folder: Path, arriving: Sequence[str], overwrite: bool) -> list[str]:
    """The files in `folder` that must make way, in the order in which they are to go."""
    with os_errors("write", folder):
        paths = dict.fromkeys([*earlier_files(folder, arriving), *arriving])
    leaving = [path for path in paths if os.path.lexists(folder / path)]
    require_replaceable_files([folder / path for path in leaving], overwrite)
    refuse_losing_a_program(source, [folder / path for path in leaving])
    return leaving
