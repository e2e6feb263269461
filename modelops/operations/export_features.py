"""`modelops export features`: Kaldi archives to the input batches of a CTC speech model."""

import hashlib
import os
from contextlib import closing

from modelops.core.limits import MAX_SIDECAR_BYTES
from modelops.exports.features.batches import Batching, FeatureExporter, Remainder
from modelops.exports.features.config import parse_config
from modelops.exports.features.recipe import KaldiRecipe
from modelops.exports.manifest import ExportInput
from modelops.pipeline.export import Destination, Exported
from modelops.pipeline.export_inputs import RecipeRoot, find_config
from modelops.pipeline.resolve import RefLike
from modelops.registry.store import Store
from modelops.registry.versions import Version


def export_features(
    conf: RefLike | Version,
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
    found = find_config(store, conf, file, root)
    content = found.location.read_bytes(MAX_SIDECAR_BYTES)
    config = parse_config(content, found.name)
    origin = ExportInput("config", found.name, found.location.uri, f"sha256:{hashlib.sha256(content).hexdigest()}")
    with closing(KaldiRecipe(config, origin, RecipeRoot.of(store, root, found, config.valid_scp_path))) as recipe:
        return destination.deliver(FeatureExporter(recipe, batching), found.version)
