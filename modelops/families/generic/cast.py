"""The step that changes the weights' precision."""

import re
from dataclasses import replace
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator, Field

from modelops.core.checkpoint import Checkpoint
from modelops.core.data import Data
from modelops.core.dtypes import Array
from modelops.core.errors import CheckError, InputError
from modelops.core.findings import Metric
from modelops.core.plan import raise_all
from modelops.core.step import Effects, Params, step
from modelops.core.tensor import Tensor
from modelops.core.text import some
from modelops.core.tree import path_of
from modelops.families.generic.patterns import Patterns, matches_nothing
from modelops.families.generic.weights import (
    find_weights,
    optimizer_warnings,
    outside_training_state,
    patterns_for,
    require_weights,
)

_CASTABLE = ("float64", "float32", "float16", "bfloat16")
_ALIASES = {"fp32": "float32", "fp16": "float16", "half": "float16", "bf16": "bfloat16"}


def _spelled_out(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    name = value.strip().lower().removeprefix("torch.")
    return _ALIASES.get(name, name)


class Cast(Params):
    dtype: Annotated[Literal["float32", "float16", "bfloat16"], BeforeValidator(_spelled_out)] = Field(
        description="The new type."
    )
    keep: Patterns = Field((), description="Leave the weights whose keys contain this regular expression. Repeatable.")


def _effects(checkpoint: Checkpoint, params: Cast) -> Effects:
    return Effects(changes=patterns_for(*find_weights(checkpoint)))


@step("cast", revision=1, effects=_effects)
def cast(checkpoint: Checkpoint, params: Cast) -> Checkpoint:
    """Convert the floating-point weights to another precision, rounding as torch does.

    Integer buffers and optimizer state keep their types, and tied weights stay tied. A value that overflows
    fails the job.
    """
    floats = [
        (path_of(*place, key), key, tensor)
        for place, state in require_weights(checkpoint).items()
        for key, tensor in state.items()
        if isinstance(tensor, Tensor) and tensor.dtype.is_floating
    ]
    keys = [key for _, key, _ in floats]
    unused = [pattern for pattern in params.keep if not any(re.search(pattern, key) for key in keys)]
    raise_all("the patterns do not fit", [matches_nothing("--keep", pattern, keys) for pattern in unused])
    # Keeping one name of a tied weight keeps them all.
    spared = {tensor.data for _, key, tensor in floats if any(re.search(pattern, key) for pattern in params.keep)}
    other = {
        path: tensor for path, _, tensor in floats if tensor.data not in spared and tensor.dtype.name != params.dtype
    }
    chosen = {path: tensor for path, tensor in other.items() if tensor.dtype.name in _CASTABLE}
    if not chosen:
        raise CheckError(f"it matched nothing: no floating-point weight is left to convert to {params.dtype}.")
    if params.dtype == "bfloat16" and (arrays := [path for path, item in chosen.items() if item.form.kind == "array"]):
        raise InputError(f"NumPy has no bfloat16, and these are NumPy arrays: {some(arrays, 3)}.", "use float16.")

    converted: dict[Data, Data] = {}
    for tensor in chosen.values():
        converted.setdefault(tensor.data, tensor.map_elements(_through_float32, params.dtype).data)
    result = checkpoint.map_tensors(
        lambda path, tensor: replace(tensor, data=converted[tensor.data]) if path in chosen else tensor
    ).with_findings(Metric("cast.bytes_saved", sum(old.size - new.size for old, new in converted.items())))
    if skipped := [path for path in other if path not in chosen]:
        result = result.with_warning(f"The 8-bit weights were left as they are: {some(skipped, 3)}.")
    if loose := _loose(checkpoint, {path for path, _, _ in floats}, params.dtype):
        result = result.with_warning(f"Tensors outside the state dicts were left as they are: {some(loose, 3)}.")
    return result.with_findings(*optimizer_warnings(result, "was not cast, and belongs to the weights as they were."))


def _loose(checkpoint: Checkpoint, weights: set[str], dtype: str) -> list[str]:
    """What a user may have counted among the weights, such as an EMA kept as a list. A single number is not."""
    return [
        path
        for path, tensor in outside_training_state(checkpoint.tree)
        if path not in weights and tensor.dtype.is_floating and tensor.dtype.name != dtype and tensor.numel > 1
    ]


def _through_float32(values: Array) -> Array:
    """torch takes float64 to the 16-bit types by way of float32, which now and then rounds differently."""
    with np.errstate(over="ignore", invalid="ignore"):  # the runner reports a new infinity
        return values.astype("<f4", copy=False)
