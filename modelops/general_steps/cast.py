"""The step that changes the weights' precision."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from modelops.base.errors import InputError, NothingToDoError
from modelops.base.forms import raise_all
from modelops.base.text import some
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.findings import Check, Headline, Metric, Note
from modelops.checkpoint.library import CannotAskError, kept_in_float32
from modelops.checkpoint.network import Network
from modelops.checkpoint.places import Place, patterns_for, tensors_in
from modelops.checkpoint.tree import path_of
from modelops.engine.step import Effects, Params, sidecar_patterns, step
from modelops.formats.containers.stated_dtype import typed_sidecars, with_dtype
from modelops.general_steps.numbered import key_patterns
from modelops.general_steps.patterns import Patterns, matches_nothing, matching_keys
from modelops.general_steps.reach import optimizer_warnings, require_networks, skipped_warnings
from modelops.general_steps.rounding import Rounding, underflow_check
from modelops.tensors.dtypes import FLOATS
from modelops.tensors.tensor import Tensor

_ALIASES = {"fp32": "float32", "fp16": "float16", "half": "float16", "bf16": "bfloat16"}
_SCALE = re.compile(r"(scale|zero_point|zeros|absmax|amax|quant_map|codebook|SCB)[^.]*$")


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
    class_keep: Patterns = Field(
        (), description="The same, for the weights that the model's class keeps in float32. Default: ask its library."
    )


def _settle(checkpoint: Checkpoint, params: Cast) -> Cast:
    if params.class_keep or params.dtype == "float32":
        return params
    patterns: list[str] = []
    networks = checkpoint.anatomy.networks.values()
    for network in networks:
        with suppress(CannotAskError):
            keys = kept_in_float32(network.config, network.tensors, params.dtype)
            start = f"^{re.escape(network.name)}/" if len(networks) > 1 else "^"
            patterns += [start + each.removeprefix("^") for each in key_patterns(keys, network.tensors)]
    return params.model_copy(update={"class_keep": tuple(patterns)})


def _effects(checkpoint: Checkpoint, params: Cast) -> Effects:
    return Effects(changes=(*patterns_for(*checkpoint.anatomy.networks), *sidecar_patterns(typed_sidecars(checkpoint))))


@step("cast", revision=4, effects=_effects, settle=_settle)
def cast(checkpoint: Checkpoint, params: Cast) -> Checkpoint:
    """Convert the floating-point weights to another precision, rounding as torch does.

    Integer buffers, optimizer state, and quantised weights with their scales keep their types, and tied weights stay
    tied. A value that overflows fails the job, and so does a tensor that underflows to all zeros. A model folder's
    configs get the new type.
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
    asked = {tensor.data for tensors in kept.values() for tensor in tensors}
    by_class = {tensor.data for pattern in params.class_keep for tensor in _floats_matching(pattern, networks)}
    scales = {place: _scales(network) for place, network in networks.items()}
    spared = asked | by_class | {networks[place].tensors[key].data for place in scales for key in scales[place]}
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
        # A library would convert a kept weight as it loads the folder, and so make zeros of it all the same.
        underflow_check(
            [(path, key, roundings[tensor.data]) for path, key, tensor in floats if path in chosen],
            can_keep=not checkpoint.configs,
        ),
        *skipped_warnings(checkpoint, "cast"),
    )
    mixed = {
        path.partition("/")[0] for path, _, tensor in floats if tensor.data in asked and tensor.data not in by_class
    }
    if (mixed & entries and checkpoint.configs) or (mixed and None in checkpoint.configs.values()):
        result = result.with_warning(
            f"The config now says {params.dtype}, so its library may convert the kept weights too as it loads them."
        )
    if named := [path for path, _, tensor in floats if tensor.data in by_class]:
        result = result.with_findings(Note(f"The model's class keeps these in float32: {some(named, 3)}."))
    if named := [key for keys in scales.values() for key in keys]:
        result = result.with_findings(Note(f"The quantised weights' scales keep their types: {some(named, 3)}."))
    if unknown := [
        net.name for at, net in networks.items() if net.config.get("quantization_config") and not scales[at]
    ]:
        problems = [f"{name} is quantised, and modelops cannot tell which tensors are its scales" for name in unknown]
        hint = "Cast the model that it was made from, and quantise the result."
        result = result.with_findings(Check.of("no scale is rounded", problems, id="quantised", hint=hint))
    if skipped := [path for path in other if path not in chosen]:
        result = result.with_warning(f"The 8-bit weights were left as they are: {some(skipped, 3)}.")
    if loose := _loose(checkpoint, {path for path, _, _ in floats}, params.dtype):
        result = result.with_warning(f"Tensors outside the state dicts were left as they are: {some(loose, 3)}.")
    return result.with_findings(*optimizer_warnings(result, "was not cast, and belongs to the weights as they were."))


def _scales(network: Network) -> list[str]:
    """The keys of what turns quantised weights back into values. Rounding one would be an error in a whole block."""
    packed = {
        key
        for key, tensor in network.tensors.items()
        if tensor.dtype.name not in FLOATS and len(tensor.shape) > 1 and "weight" in key.rpartition(".")[2]
    }
    if not (packed or network.config.get("quantization_config")):
        return []
    return [key for key in network.tensors if _SCALE.search(key) or key.rpartition(".")[0] in packed]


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
