"""`modelops export poses`: generated and reference pose sequences to windows for a Fréchet gesture distance."""

import os

from modelops.core.arguments import checked_arguments
from modelops.exports.poses.chunks import Chunking
from modelops.pipeline.export import Destination, Exported, run_pose_export
from modelops.pipeline.resolve import RefLike
from modelops.registry.store import Store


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
    tracking_uri: str | None = None,
) -> Exported:
    """Write `generated/` and `reference/` chunks and a manifest, as the artifacts of a run or to the folder `output`.

    `source` is the file that `torch.save` wrote, or a folder or version from which `file` picks it.
    `reference` is a second file that holds the true sequences, keyed by clip id. It may be any ref.
    """
    chunking = Chunking(chunk_frames, pck_threshold, coords, preview, metrics, drop_unknown)
    store = Store.at(tracking_uri)
    destination = Destination.of(store, model, output, overwrite, force)
    return run_pose_export(store, source, file, chunking, destination, reference)
