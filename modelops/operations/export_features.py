"""`modelops export features`: Kaldi archives to the input batches of a CTC speech model."""

import os

from modelops.core.arguments import checked_arguments
from modelops.exports.features.batches import Batching, Remainder
from modelops.pipeline.export import Destination, Exported, run_feature_export
from modelops.pipeline.resolve import RefLike
from modelops.registry.store import Store


@checked_arguments
def export_features(
    conf: RefLike,
    *,
    batchsize: int,
    pad_frames: int | None = None,
    remainder: Remainder = "drop",
    root: RefLike | None = None,
    model: str | None = None,
    output: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    preview: bool = True,
    file: str | None = None,
    force: bool = False,
    tracking_uri: str | None = None,
) -> Exported:
    """Write `batches/inputs_N.bin` and a manifest, as the artifacts of a run or to the folder `output`.

    `conf` is the recipe's YAML file, or a folder or version from which `file` picks it. Relative paths
    resolve against `root`, else within that folder or version, else against the working folder.
    """
    batching, store = Batching(batchsize, pad_frames, remainder, preview), Store.at(tracking_uri)
    destination = Destination.of(store, model, output, overwrite, force)
    return run_feature_export(store, conf, file, batching, destination, root)
