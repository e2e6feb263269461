"""`modelops export features`: turn Kaldi archives into the input batches of a CTC speech model."""

import os

from modelops.base.arguments import checked_arguments
from modelops.exports.features.batches import Batching, Remainder
from modelops.jobs.export import Destination, Exported, run_feature_export
from modelops.jobs.source.resolve import RefLike
from modelops.registry.client.store import Store


@checked_arguments
def export_features(
    conf: RefLike,
    *,
    batchsize: int,
    pad_frames: int | None = None,
    remainder: Remainder | None = None,
    root: RefLike | None = None,
    model: str | None = None,
    output: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    preview: bool = True,
    file: str | None = None,
    force: bool = False,
    tracking_uri: str | None = None,
) -> Exported:
    """Turn a recipe's Kaldi archives into `batches/inputs_N.bin` and a manifest, in an MLflow run or a folder.

    Args:
        conf: The recipe's YAML config, or a folder or version that holds it.
        batchsize: How many utterances go in each file.
        pad_frames: Pad every batch to this many frames. By default, each is padded to its longest utterance.
        remainder: What to do with a last batch that is not full: `drop` it, `keep` it, or `pad` it with zero rows.
            By default, such a batch is an error.
        root: Where the recipe's relative paths start. By default, within the folder or version that `conf` names, or
            else in the working folder.
        model: The registry version that the export is for. By default, the version that the input is read from.
        output: A local folder to write instead of a run.
        overwrite: Replace the export that is in `output`.
        preview: Also write `preview.png`.
        file: Which config to read, if `conf` holds several.
        force: Make a new run even if an earlier one could be reused.
        tracking_uri: The MLflow store. By default, `MLFLOW_TRACKING_URI` or else `./mlflow.db`.

    Raises:
        InputError: An argument, the config or a file that it names is invalid, or `output` holds something else.
        CheckError: The source version is corrupt, or an earlier run of this export has lost files.
        StoreError: The registry or the storage failed.
    """
    batching, store = Batching(batchsize, pad_frames, remainder, preview), Store.at(tracking_uri)
    destination = Destination.of(store, model, output, overwrite, force)
    return run_feature_export(store, conf, file, batching, destination, root)
