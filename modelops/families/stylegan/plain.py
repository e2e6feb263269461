"""Settings as values that `torch.load(weights_only=True)` accepts."""

from dataclasses import replace
from typing import Any

import numpy as np

from modelops.checkpoint.inert import Dropped
from modelops.checkpoint.tree import map_tensors
from modelops.tensors.tensor import PLAIN, Tensor

_MAX_LISTED_ELEMENTS = 4096


def plain(value: Any, described: set[str]) -> Any:
    """`value` in built-in types and tensors. Any other object becomes text, which is added to `described`."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, str | int | float | bytes | Dropped | None):
        return value
    if isinstance(value, Tensor):
        return replace(value, form=PLAIN)
    if isinstance(value, dict):
        return {plain(key, described): plain(item, described) for key, item in value.items()}
    if isinstance(value, list):
        return [plain(item, described) for item in value]
    if isinstance(value, tuple):
        return tuple(plain(item, described) for item in value)
    if isinstance(value, set | frozenset):
        return tuple(sorted((plain(item, described) for item in value), key=repr))
    name = getattr(value, "class_name", None) or getattr(value, "maker", value)
    arguments = [repr(item) for item in getattr(value, "args", ()) if isinstance(item, str | int | float)]
    described.add(text := f"{name}({', '.join(arguments)})" if arguments else str(name))
    return text


def literal(value: Any, described: set[str]) -> Any:
    """Like `plain`, with arrays as lists: a filter's taps are a setting, however they were given."""

    def listed(path: str, tensor: Tensor) -> Any:
        if max((tensor.numel, *tensor.shape)) > _MAX_LISTED_ELEMENTS or not tensor.numel:
            described.add(repr(tensor))
            return repr(tensor)
        return plain(tensor.numpy().tolist(), described)

    return map_tensors(plain(value, described), listed)
