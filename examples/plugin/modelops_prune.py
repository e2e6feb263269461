"""A modelops plug-in with one layout and one step, which prunes a language model. No rule can compute that."""

from fnmatch import fnmatchcase

import numpy as np
from pydantic import Field

from modelops import Checkpoint, Effects, Layout, Metric, Params, step

PROJECTIONS = "*_proj.weight"
"""The matrices of attention and of the feed-forward layers, as Llama and its kin name them."""

LANGUAGE_MODEL = Layout("text:decoder", lambda checkpoint: "model.embed_tokens.weight" in checkpoint.tensors())


class Prune(Params):
    share: float = Field(gt=0, lt=1, description="The share of each row to set to zero.")


@step("prune", revision=1, effects=Effects(changes=PROJECTIONS), accepts="text:decoder")
def prune(checkpoint: Checkpoint, params: Prune) -> Checkpoint:
    """Set the values of least magnitude in each row of each projection to zero."""

    def pruned(rows):
        smallest = np.argsort(np.abs(rows), axis=1, kind="stable")[:, : int(params.share * rows.shape[1])]
        np.put_along_axis(rows, smallest, 0, axis=1)
        return rows

    # Tied tensors share their `data`, and stay tied if they get the same new tensor.
    new = {item.data: item.map(pruned) for path, item in checkpoint.tensors().items() if fnmatchcase(path, PROJECTIONS)}
    result = checkpoint.map_tensors(lambda path, tensor: new.get(tensor.data, tensor))
    return result.with_findings(Metric("pruned.matrices", len(new)))
