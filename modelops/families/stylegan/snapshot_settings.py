"""Working out a pickled module's settings from its attributes and its tensors' shapes.

Its recorded constructor arguments come second, because plain classes record none, and NVIDIA's two repositories give
the same classes different defaults. They are used only to choose among settings that give the same network.
"""

import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from pydantic import ValidationError

from modelops.base.text import some
from modelops.families.stylegan.settings import (
    MAX_RESOLUTION,
    MAX_TAPS,
    USUAL_TAPS,
    AnySettings,
    DiscriminatorSettings,
    GeneratorSettings,
    block_sizes,
    problems_in,
)
from modelops.families.stylegan.shapes import FILTER, low_pass, misfits, shapes
from modelops.tensors.tensor import Tensor

_NESTED = ("mapping_kwargs", "block_kwargs", "epilogue_kwargs")
_HARMLESS = {"fp16_channels_last", "channels_last", "kernel_size"}
_OPTIONAL_WIDTHS = ("cmap_dim", "embed_features", "layer_features")
"""Width options for which None means the default width."""


class NotStyleGan2Error(Exception):
    """A module has StyleGAN2's class name, but is another network."""


@dataclass(frozen=True)
class Pickled:
    """One top-level module: its tensors, and the attributes of each module within it by path."""

    class_name: str
    attributes: Mapping[str, Mapping[str, Any]]
    state: Mapping[str, Tensor]

    @cached_property
    def given(self) -> dict[str, Any]:
        """The module's recorded constructor arguments, with stylegan2-ada-pytorch's `synthesis_kwargs` flattened."""
        arguments = dict(self.attributes[""].get("_init_kwargs", {}))
        return {**arguments.pop("synthesis_kwargs", {}), **arguments}

    def common(self, paths: str, name: str, default: Any) -> Any:
        """An attribute on which all the modules that match the pattern `paths` must agree."""
        values = [found[name] for path, found in self.attributes.items() if re.fullmatch(paths, path)]
        if any(value != values[0] for value in values):
            raise NotStyleGan2Error(f"its layers differ in {name}")
        return values[0] if values else default

    def outputs(self, layer: str) -> int | None:
        weight = self.state.get(f"{layer}.weight")
        return None if weight is None else weight.shape[0]


def read_settings(module: Pickled, is_generator: bool) -> AnySettings:
    try:
        settings = _generator(module) if is_generator else _discriminator(module)
        problems = [*misfits(module.state, wanted := shapes(settings)), *_unknown_options(module.given, settings)]
    except ValidationError as error:
        raise NotStyleGan2Error(some(problems_in(error), 3)) from None
    except KeyError as error:
        raise NotStyleGan2Error(f"it has no {error.args[0]}") from None
    except (TypeError, ValueError, IndexError, AttributeError, OverflowError) as error:
        raise NotStyleGan2Error(f"its attributes are not StyleGAN2's ({error})") from None
    owners = {"", "mapping", "b4.mbstd", *(key[:at] for key in wanted for at, char in enumerate(key) if char == ".")}
    problems += [f"it has the extra module {path}" for path in module.attributes if path not in owners]
    if problems:
        raise NotStyleGan2Error(some(problems, 3))
    return settings


def ignored_options(given: Mapping[str, Any], init_kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the recorded arguments that are not in `init_kwargs`, or that the module's attributes overruled."""
    ignored: dict[str, Any] = {}
    for name, value in given.items():
        kept = init_kwargs.get(name)
        if name in _NESTED and isinstance(kept, Mapping):
            ignored |= {f"{name}.{inner}": item for inner, item in ignored_options(value, kept).items()}
        elif name in _HARMLESS or not _says_the_same(name, value, kept):
            ignored[name] = value
    return ignored


def _says_the_same(name: str, given: Any, kept: Any) -> bool:
    if name in _OPTIONAL_WIDTHS and None in (given, kept):
        return True
    return bool(kept == (list(given) if isinstance(given, tuple) else given))


def _generator(module: Pickled) -> GeneratorSettings:
    root, layers = module.attributes[""], r"synthesis\.b\d+\.conv[01]"
    widths = {size: module.state[f"synthesis.b{size}.conv1.weight"].shape[0] for size in _sizes(module)}
    mapping = _mapping(module, root["w_dim"]) | {"w_avg_beta": module.attributes["mapping"]["w_avg_beta"]}
    own = {
        "z_dim": root["z_dim"],
        "w_dim": root["w_dim"],
        "conv_clamp": module.common(rf"{layers}|synthesis\.b\d+\.torgb", "conv_clamp", None),
        "use_noise": module.common(layers, "use_noise", True),
        "activation": module.common(layers, "activation", "lrelu"),
        "resample_filter": _taps(module.state[f"synthesis.b4.{FILTER}"], module.given.get(FILTER)),
        "mapping_kwargs": mapping,
        "fused_modconv_default": module.given.get("fused_modconv_default"),
    }
    return GeneratorSettings.model_validate(_shared(module, "synthesis.", widths) | own)


def _discriminator(module: Pickled) -> DiscriminatorSettings:
    layers, sizes = r"b(?!4\.)\d+\.(fromrgb|conv0|conv1)", _sizes(module)
    widths = {size: module.state[f"b{size}.conv0.weight" if size > 4 else "b4.conv.weight"].shape[0] for size in sizes}
    outputs, given_block = module.outputs("b4.out"), module.given.get("block_kwargs", {})
    # A frozen layer keeps its weight among the buffers.
    frozen = sum("weight" in attributes["_buffers"] for attributes in module.attributes.values())
    filters = [module.state[f"b{size}.{FILTER}"] for size in sizes[1:]]
    statistics = module.attributes.get("b4.mbstd", {"group_size": None, "num_channels": 0})
    own = {
        "conv_clamp": module.common(rf"{layers}|b4\.conv", "conv_clamp", None),
        "cmap_dim": outputs if module.attributes[""]["c_dim"] and outputs != widths[4] else None,
        "block_kwargs": {
            "activation": module.common(layers, "activation", "lrelu"),
            "resample_filter": _taps(filters[0], given_block.get(FILTER)) if filters else USUAL_TAPS,
            "freeze_layers": frozen,
        },
        "mapping_kwargs": _mapping(module, outputs),
        "epilogue_kwargs": {
            "mbstd_group_size": statistics["group_size"],
            "mbstd_num_channels": statistics["num_channels"],
            "activation": module.common(r"b4\.(fromrgb|conv|fc)", "activation", "lrelu"),
        },
    }
    return DiscriminatorSettings.model_validate(_shared(module, "", widths) | own)


def _sizes(module: Pickled) -> list[int]:
    return block_sizes(min(module.attributes[""]["img_resolution"], 2 * MAX_RESOLUTION))


def _shared(module: Pickled, prefix: str, widths: Mapping[int, int]) -> dict[str, Any]:
    root, given, largest = module.attributes[""], module.given, max(widths)
    least_base = max(size * width for size, width in widths.items())
    bases, limits = (given.get("channel_base"), 32768, least_base), (given.get("channel_max"), 512, widths[4])
    channel_base, channel_max = _first(
        [(base, limit) for base in bases for limit in limits if base and limit],
        lambda pair: all(min(pair[0] // size, pair[1]) == width for size, width in widths.items()),
        "its widths do not halve from block to block",
    )
    halved = {size for size in widths if size > 4 and module.attributes[f"{prefix}b{size}"]["use_fp16"]}
    num_fp16_res = _first(
        [count for count in (given.get("num_fp16_res"), 0, 4, len(halved)) if count is not None],
        lambda count: halved == {size for size in widths if size >= max(2 * largest >> count, 8)},
        "its half-precision blocks are not the largest ones",
    )
    return {
        **{name: root[name] for name in ("c_dim", "img_resolution", "img_channels")},
        "architecture": module.common(re.escape(prefix) + r"b\d+", "architecture", None),
        "channel_base": channel_base,
        "channel_max": channel_max,
        "num_fp16_res": num_fp16_res,
    }


def _mapping(module: Pickled, outputs: int | None) -> dict[str, Any]:
    if "mapping" not in module.attributes:  # a discriminator without labels, where these options do nothing
        return dict(module.given.get("mapping_kwargs", {}))
    layers, embedded, hidden = r"mapping\.fc\d+", module.outputs("mapping.embed"), module.outputs("mapping.fc0")
    return {
        "num_layers": module.attributes["mapping"]["num_layers"],
        "embed_features": None if embedded == outputs else embedded,
        "layer_features": None if hidden == outputs else hidden,
        "activation": module.common(layers, "activation", "lrelu"),
        "lr_multiplier": module.common(layers, "bias_gain", 0.01),
    }


def _taps(stored: Tensor, given: Any) -> list[float]:
    """Return 1-D filter taps that reproduce the `stored` filter, preferring the `given` ones."""
    if not 1 <= stored.numel <= MAX_TAPS:
        raise NotStyleGan2Error(f"its filter is {stored!r}")
    values = stored.numpy()
    row = (values.sum(axis=1) if values.ndim == 2 else values).astype(float)

    def fits(taps: Any) -> bool:
        if np.ndim(taps) != 1 or not sum(taps) or (made := low_pass(taps)).shape != values.shape:
            return False
        return bool(np.allclose(made, values, rtol=1e-3 if stored.dtype.size < 4 else 0, atol=1e-6))

    with np.errstate(all="ignore"):
        return list(_first([given, USUAL_TAPS, row.tolist()], fits, "its filter is not separable"))


def _first(candidates: Iterable[Any], fits: Callable[[Any], bool], otherwise: str) -> Any:
    for candidate in candidates:
        if fits(candidate):
            return candidate
    raise NotStyleGan2Error(otherwise)


def _unknown_options(given: Mapping[str, Any], settings: AnySettings) -> list[str]:
    """List the recorded arguments that StyleGAN2 does not have.

    A fork's own options may change what the network computes without showing in its tensors.
    """
    known = {*_HARMLESS, *type(settings).model_fields}
    names = set(given)
    for group in _NESTED:
        if group in given and group in known:
            names |= set(given[group])
            known |= set(type(getattr(settings, group)).model_fields)
    return [f"the option {name} is unknown" for name in sorted(map(str, names - known))]
