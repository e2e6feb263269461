"""Telling whether a value is a weight, and whether a dict is a state dict."""

from collections.abc import Mapping
from typing import Any, TypeAlias

from modelops.checkpoint.inert import Object
from modelops.checkpoint.places import words_in
from modelops.tensors.tensor import Tensor

State: TypeAlias = Mapping[str, Any]

AVERAGE_WORDS = frozenset({"ema", "emas", "swa", "shadow", "average", "averaged", "averaging", "polyak"})


def is_weight(value: Any) -> bool:
    """Whether `value` is a tensor, or the inert record of one: sparse, quantized, on the meta device and the like."""
    if isinstance(value, Object):
        return value.maker.name.startswith(("_rebuild_", "_reconstruct", "_frombuffer"))
    return isinstance(value, Tensor)


def is_array(value: Any) -> bool:
    """Whether `value` is a tensor with axes, unlike the decay and the step that an EMA keeps among its weights."""
    return isinstance(value, Tensor) and value.shape != ()


def is_named_average(*keys: Any) -> bool:
    return not AVERAGE_WORDS.isdisjoint(words_in(*keys))


def is_by_name(value: Any) -> bool:
    return isinstance(value, Mapping) and all(isinstance(key, str) for key in value)


def is_state(value: Any) -> bool:
    """Whether `value` maps names to weights. Modules may keep a few other values among them."""
    if not is_by_name(value):
        return False
    return 2 * sum(is_weight(item) or "_packed_params" in key for key, item in value.items()) > len(value)


def is_modules_state(value: Any) -> bool:
    return is_state(value) and has_module_keys(value)


def has_module_keys(state: State) -> bool:
    return any("." in key or key.endswith(("weight", "bias")) for key, value in state.items() if is_weight(value))
