"""`modelops pull`: get a checkpoint and its sidecars, or a model folder, back as plain files."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from modelops.core.arguments import checked_arguments
from modelops.core.refs import VersionRef, parse_ref
from modelops.core.text import some
from modelops.formats.containers import TORCH
from modelops.formats.folders.sharding import Repack
from modelops.pipeline.fetch import fetch, leftovers
from modelops.pipeline.output import local_output
from modelops.pipeline.request import repack_of
from modelops.pipeline.resolve import RefLike
from modelops.pipeline.source import Purpose, open_source
from modelops.registry.store import Store
from modelops.storage.atomic import move_into_place, refuse_existing
from modelops.storage.local import LocalLocation, os_errors
from modelops.storage.scratch import scratch_folder


@dataclass(frozen=True, kw_only=True)
class Pulled:
    """The result of `pull`: the local files that were written."""

    source: str
    checkpoint: Path
    """The checkpoint's file or, for a model folder, its weight file or index."""
    files: Sequence[Path]
    """Every file that was written, starting with `checkpoint`."""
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
    tracking_uri: str | None = None,
) -> Pulled:
    """Copy a checkpoint and its sidecars, or a model folder's files, to a local folder, checking their hashes.

    Without `output_format` and `max_shard_size`, the copies have exactly the bytes that were stored.

    Args:
        ref: A version such as `jasper@v2`, a path or a URI.
        output: The local folder to write to.
        output_format: A format to convert to, such as `safetensors`. This is `--as` on the command line.
        max_shard_size: Reshard a model folder to this size, in bytes or as text such as `2GB`.
        overwrite: Replace files that are in `output`, and delete an earlier model's weight files there.
        file: Which checkpoint to read, if `ref` holds several.
        tracking_uri: The MLflow store. By default, `MLFLOW_TRACKING_URI` or else `./mlflow.db`.

    Raises:
        InputError: `ref` cannot be read or does not fit the format, or a file exists and `overwrite` is not set.
        CheckError: The stored files do not match what was recorded.
        StoreError: The registry or the storage failed.
    """
    folder, repack = local_output(output), repack_of(output_format, max_shard_size)
    # A version can always be pulled unchanged, even if it holds only a piece of a model.
    purpose: Purpose = "look" if repack == Repack() and isinstance(parse_ref(ref), VersionRef) else "use"
    with open_source(Store.at(tracking_uri), ref, file, drop_unknown=True, purpose=purpose) as source:
        if repack == Repack():  # the names are known, so a refusal need not wait for the copy
            refuse_existing([folder / (source.entry if source.model else Path(source.entry).name)], overwrite)
        with scratch_folder(folder) as scratch:
            paths, warnings = fetch(source, repack, LocalLocation(scratch))
            targets, stale = [folder / path for path in paths], leftovers(folder, paths) if source.model else []
            refuse_existing([*targets, *stale], overwrite)
            for path in reversed(paths):
                move_into_place(scratch / path, folder / path, overwrite)
    for old in stale:
        with os_errors("delete", old):
            old.unlink()
    if (kept := source.origin.kept_classes) and repack.format in (None, TORCH.name):
        warnings.append(
            f"The file names Python code that torch.load will import and run, if allowed to: {', '.join(kept)}."
        )
    if stale:
        warnings.append(
            f"The earlier model's weights could hide the new ones, so they were deleted: {some(stale, 30)}."
        )
    return Pulled(source=source.label, checkpoint=targets[0], files=targets, warnings=warnings)
