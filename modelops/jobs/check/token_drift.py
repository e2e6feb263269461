"""Running a transformers model and its parent on the same fixed tokens, for `--drift`."""

import numpy as np

from modelops.base.errors import CannotRunError
from modelops.base.text import some
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.config import Config, is_for_transformers, setting
from modelops.checkpoint.library import EXTRA, CannotAskError, is_installed, outputs
from modelops.checkpoint.network import Network
from modelops.tensors.dtypes import Array

_SEQUENCES, _LENGTH = 4, 32
USE_EVAL = "Compare the outputs with a function of your own: --eval FILE.py:FUNCTION."


def has_transformers(checkpoint: Checkpoint) -> bool:
    return any(is_for_transformers(network.config) for network in checkpoint.anatomy.networks.values())


def outputs_on_tokens(parent: Checkpoint, child: Checkpoint, part: str | None) -> list[Array]:
    """The outputs of each, with only one in memory at a time. One without a config is run with the other's."""
    if not is_installed("transformers"):
        raise CannotRunError(f"running the model needs transformers: {EXTRA}.")
    old, new = _network(parent, part), _network(child, part)
    before, after = old.config or new.config, new.config or old.config
    tokens, found = _tokens(before, after), []
    for role, network, config in (("the parent", old, before), ("the result", new, after)):
        try:
            found.append(outputs(config, network.tensors, tokens))
        except CannotAskError as error:
            raise CannotRunError(f"{role} cannot be run on tokens: {error}. {USE_EVAL}") from None
    return found


def _network(checkpoint: Checkpoint, part: str | None) -> Network:
    networks = {network.name: network for network in checkpoint.anatomy.networks.values()}
    if len(chosen := [network for name, network in networks.items() if part in (None, name)]) != 1:
        raise CannotRunError(f"--drift runs one network, so give --eval-part one of {some(networks)}. {USE_EVAL}")
    return chosen[0]


def _tokens(parent: Config, child: Config) -> list[list[int]]:
    """Sequences of ids from all over the vocabulary that both have."""

    def least(name: str, default: int) -> int:
        found = [setting(config.get("decoder") or config, name) for config in (parent, child)]
        return min((size for size in found if isinstance(size, int) and size > 2), default=default)

    size, length = least("vocab_size", 256), min(_LENGTH, least("max_position_embeddings", _LENGTH + 2) - 2)
    # An id such as an image's stands for an input that is not given.
    special = [value for key, value in parent.items() if key.endswith(("_token_id", "_token_index"))]
    ids = np.random.RandomState(0).randint(size, size=(_SEQUENCES, length)).tolist()
    # BART's classifier reads the state at the end-of-sequence token.
    end = [last] if isinstance(last := parent.get("eos_token_id"), int) and last < size else []
    return [[token for token in row[len(end) :] if token not in special] + end for row in ids]
