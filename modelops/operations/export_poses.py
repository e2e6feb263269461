"""`modelops export poses`: cut generated and reference poses into windows for a Fréchet gesture distance."""

import os
from collections.abc import Iterable

from modelops.base.arguments import checked_arguments
from modelops.checkpoint.reading import class_patterns
from modelops.exports.poses.chunks import Chunking
from modelops.jobs.export import Destination, Exported, run_pose_export
from modelops.jobs.source.resolve import RefLike
from modelops.registry.client.store import Store


@checked_arguments
def export_poses(
    source: RefLike,
    *,
    reference: RefLike | None = None,
    chunk_frames: int = 64,
    pck_threshold: float = 0.1,
    coords: int = 2,
    model: str | None = None,
    output: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    preview: bool = True,
    metrics: bool = True,
    file: str | None = None,
    force: bool = False,
    drop_unknown: bool = False,
    keep_classes: str | Iterable[str] = (),
    tracking_uri: str | None = None,
) -> Exported:
    """Cut pose sequences into `generated/` and `reference/` chunks with a manifest, in an MLflow run or a folder.

    Args:
        source: The file of sequences that `torch.save` wrote, or a folder or version that holds it.
        reference: A second file with the true sequences, keyed by clip id. It may be any ref.
        chunk_frames: How many frames go in each chunk.
        pck_threshold: For the `pck` metric, a joint is correct if it is nearer than this to its reference.
        coords: The number of coordinates per joint, for frames that have no joint axis.
        model: The registry version that the export is for. By default, the version that the input is read from.
        output: A local folder to write instead of a run.
        overwrite: Replace the export that is in `output`.
        preview: Also write `preview.png`.
        metrics: Also measure the generated poses against the references.
        file: Which pose file to read, if `source` holds several.
        force: Make a new run even if an earlier one could be reused.
        drop_unknown: Leave out values of classes that modelops does not know.
        keep_classes: Glob patterns for such classes to read as inert records instead.
        tracking_uri: The MLflow store. By default, `MLFLOW_TRACKING_URI` or else `./mlflow.db`.

    Raises:
        InputError: An argument or a pose file is invalid, or `output` holds something else.
        CheckError: The source is corrupt, or an earlier run of this export has lost files.
        StoreError: The registry or the storage failed.
    """
    chunking = Chunking(
        chunk_frames, pck_threshold, coords, preview, metrics, drop_unknown, class_patterns(keep_classes)
    )
    store = Store.at(tracking_uri)
    destination = Destination.of(store, model, output, overwrite, force)
    return run_pose_export(store, source, file, chunking, destination, reference)
