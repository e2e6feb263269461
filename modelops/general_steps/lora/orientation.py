"""Whether a weight is stored with a row for each output, as most are, or transposed, as GPT-2's and embeddings are."""

import re
from collections.abc import Mapping, Set

from modelops.checkpoint.config import Config, nested
from modelops.checkpoint.known_classes import TRANSPOSED_LAYER, TRANSPOSING_MODELS
from modelops.checkpoint.ties import is_in_a_stack
from modelops.general_steps.lora.adapter import Layer
from modelops.tensors.tensor import Tensor


def orientations(layer: Layer, weight: Tensor) -> set[bool]:
    """The values of "is transposed" with which the layer's change has the weight's shape."""
    shape = (layer.up.shape[0], *layer.down.shape[1:])
    if layer.is_embedding:
        return {True} if len(shape) == 2 and weight.shape == shape[::-1] else set()
    options = {False: shape, True: shape[::-1] if len(shape) == 2 else None}
    return {transposed for transposed, option in options.items() if option == weight.shape}


def is_transposed(key: str, fitting: Mapping[str, Set[bool]], config: Config, flag: bool) -> bool | None:
    """Whether the linear layer `key` is stored transposed, or None if that cannot be told.

    `fitting` has the `orientations` of all the linear layers. PEFT decides by each layer's class, but saves only one
    `flag`, that of the last layer that it adapted. So no square weight is transposed on its word.
    """
    if len(fitting[key]) == 1:
        return True in fitting[key]
    has_the_name = TRANSPOSED_LAYER.fullmatch(key) is not None
    if config.get("model_type") in TRANSPOSING_MODELS:
        return has_the_name
    stack = re.split(r"\.\d+\.", key)[0] + "."
    neighbours = [options for other, options in fitting.items() if other.startswith(stack) and is_in_a_stack(other)]
    if shown := {True in options for options in neighbours if len(options) == 1}:
        return shown.pop() if len(shown) == 1 else None
    if any(part.get("model_type") in TRANSPOSING_MODELS for part in nested(config)):
        return None if has_the_name else False
    is_doubtful = flag or {True} in fitting.values() or (has_the_name and not config)
    return None if is_doubtful else False
