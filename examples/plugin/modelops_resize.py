"""A modelops plug-in with one layout and one step, which resizes a language model's vocabulary."""

import json

import numpy as np
from pydantic import Field

from modelops import Checkpoint, Effects, InputError, Layout, Metric, Params, step

TABLES = ("embed_tokens.weight", "lm_head.weight")
"""The tensors with a row for each token, as Llama and its kin name them."""

LANGUAGE_MODEL = Layout("text:decoder", lambda checkpoint: "model.embed_tokens.weight" in checkpoint.tensors())


class Resize(Params):
    tokens: int = Field(gt=0, description="The new size of the vocabulary.")


@step(
    "resize-embedding",
    revision=1,
    effects=Effects(changes=(*(f"*{name}" for name in TABLES), "sidecar:*config.json")),
    accepts="text:decoder",
)
def resize_embedding(checkpoint: Checkpoint, params: Resize) -> Checkpoint:
    """Cut the embedding and the head to a number of tokens, or extend them with their mean row."""
    old_size = checkpoint.get("model.embed_tokens.weight").shape[0]
    if params.tokens == old_size:
        raise InputError(f"the vocabulary has {old_size} tokens already.", "give another number with --tokens.")

    def resized(rows):
        added = np.tile(rows.mean(axis=0, dtype=np.float64), (max(params.tokens - old_size, 0), 1))
        return np.concatenate([rows[: params.tokens], added.astype(rows.dtype)])

    # Tied tensors share their `data`, and stay tied if they get the same new tensor.
    new = {
        tensor.data: tensor.map(resized, shape=(params.tokens, tensor.shape[1]))
        for path, tensor in checkpoint.tensors().items()
        if path.endswith(TABLES)
    }
    result = checkpoint.map_tensors(lambda path, tensor: new.get(tensor.data, tensor))
    for path in checkpoint.configs:
        config = {**json.loads(checkpoint.sidecars[path]), "vocab_size": params.tokens}
        result = result.with_sidecar(path, json.dumps(config, indent=2).encode())
    return result.with_findings(Metric("vocabulary.added", params.tokens - old_size))
