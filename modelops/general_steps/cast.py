"""The step that changes the weights' precision."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from modelops.base.errors import InputError, NothingToDoError
from modelops.base.forms import raise_all
from modelops.base.text import some
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.findings import Headline, Metric
from modelops.checkpoint.network import Network
from modelops.checkpoint.places import Place, patterns_for, tensors_in
from modelops.checkpoint.tree import path_of
from modelops.engine.step import Effects, Params, sidecar_patterns, step
from modelops.formats.containers.stated_dtype import typed_sidecars, with_dtype
from modelops.general_steps.patterns import Patterns, matches_nothing, matching_keys
from modelops.general_steps.reach import optimizer_warnings, require_networks, skipped_warnings
from modelops.general_steps.rounding import Rounding, underflow_check
from modelops.tensors.dtypes import FLOATS
from modelops.tensors.tensor import Tensor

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
    return Effects(changes=(*patterns_for(*checkpoint.anatomy.networks), *sidecar_patterns(typed_sidecars(checkpoint))))


@step("cast", revision=3, effects=_effects)
def cast(checkpoint: Checkpoint, params: Cast) -> Checkpoint:
    """Convert the floating-point weights to another precision, rounding as torch does.

    Integer buffers and optimizer state keep their types, and tied weights stay tied. A value that overflows
    fails the job, and a tensor that underflows to all zeros gets a warning. A model folder's configs get the new type.
    """
    networks = require_networks(checkpoint)
    floats = [
        (path_of(*place, key), key, tensor)
        for place, network in networks.items()
        for key, tensor in network.tensors.items()
        if tensor.dtype.is_floating
    ]
    kept = {pattern: _floats_matching(pattern, networks) for pattern in params.keep}
    keys, unused = [key for _, key, _ in floats], [pattern for pattern in kept if not kept[pattern]]
    raise_all("the patterns do not fit", [matches_nothing("--keep", pattern, keys) for pattern in unused])
    # Keeping one name of a tied weight keeps them all.
    spared = {tensor.data for tensors in kept.values() for tensor in tensors}
    other = {
        path: tensor for path, _, tensor in floats if tensor.data not in spared and tensor.dtype.name != params.dtype
    }
    chosen = {path: tensor for path, tensor in other.items() if tensor.dtype.name in FLOATS}
    if not chosen:
        raise NothingToDoError(f"it matched nothing: no floating-point weight is left to convert to {params.dtype}.")
    if params.dtype == "bfloat16" and (arrays := [path for path, item in chosen.items() if item.form.kind == "array"]):
        raise InputError(f"NumPy has no bfloat16, and these are NumPy arrays: {some(arrays, 3)}.", "use float16.")

    roundings = {tensor.data: Rounding(tensor, params.dtype) for tensor in chosen.values()}
    result = checkpoint
    for place, network in networks.items():
        due = {key: tensor for key, tensor in network.tensors.items() if tensor.data in roundings}
        result = result.with_items(
            place, {key: replace(old, data=roundings[old.data].data) for key, old in due.items()}
        )
    entries = {path.partition("/")[0] for path in chosen}
    result = with_dtype(result, params.dtype, entries)
    result = result.with_findings(
        Headline(f"Cast to {params.dtype}"),
        Metric("cast.bytes_saved", sum(old.size - new.data.size for old, new in roundings.items())),
        underflow_check([(path, key, roundings[tensor.data]) for path, key, tensor in floats if path in chosen]),
        *skipped_warnings(checkpoint, "cast"),
    )
    mixed = entries.intersection(path.partition("/")[0] for path, _, tensor in floats if tensor.data in spared)
    if (mixed and checkpoint.configs) or (spared and None in checkpoint.configs.values()):
        result = result.with_warning(
            f"The config now says {params.dtype}, so its library may convert the kept weights too as it loads them."
        )
    if checkpoint.anatomy.configs.is_quantised:
        result = result.with_warning("The model is quantised, and its scales were cast too. Check that it still works.")
    if skipped := [path for path in other if path not in chosen]:
        result = result.with_warning(f"The 8-bit weights were left as they are: {some(skipped, 3)}.")
    if loose := _loose(checkpoint, {path for path, _, _ in floats}, params.dtype):
        result = result.with_warning(f"Tensors outside the state dicts were left as they are: {some(loose, 3)}.")
    return result.with_findings(*optimizer_warnings(result, "was not cast, and belongs to the weights as they were."))


def _floats_matching(pattern: str, networks: Mapping[Place, Network]) -> list[Tensor]:
    items = (networks[place].state[key] for place, key in matching_keys(pattern, networks))
    return [item for item in items if isinstance(item, Tensor) and item.dtype.is_floating]


def _loose(checkpoint: Checkpoint, weights: set[str], dtype: str) -> list[str]:
    """List the uncast float tensors outside the state dicts, except single numbers.

    A user may think of them as weights, as with an EMA that is kept as a list.
    """
    strays = checkpoint.anatomy.strays.items()
    known = weights | {path for place, state in strays for path in tensors_in(state, place)}
    return [
        path
        for path, tensor in checkpoint.anatomy.outside_training_state.items()
        if path not in known and tensor.dtype.is_floating and tensor.dtype.name != dtype and tensor.numel > 1
    ]
