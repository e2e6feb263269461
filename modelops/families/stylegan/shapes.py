"""The tensors that a network's settings call for, worked out without torch."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any, TypeAlias

import numpy as np

from modelops.engine import fitting
from modelops.families.stylegan.settings import (
    USUAL_TAPS,
    AnySettings,
    DiscriminatorSettings,
    GeneratorSettings,
    MappingSettings,
)
from modelops.tensors.dtypes import FLOATS, Array
from modelops.tensors.tensor import Tensor

Shape: TypeAlias = tuple[int, ...]
_Entries: TypeAlias = Iterator[tuple[str, Shape]]
FILTER = "resample_filter"
_DERIVED = (FILTER, "noise_const", "w_avg")


def shapes(settings: AnySettings) -> dict[str, Shape]:
    """Every key of the state dict, in order."""
    entries = _generator(settings) if isinstance(settings, GeneratorSettings) else _discriminator(settings)
    return {key: filter_for(key, settings).shape if key.endswith(FILTER) else shape for key, shape in entries}


def filter_for(key: str, settings: AnySettings) -> Array:
    """The value of a filter buffer. Layers that keep their size hold the usual filter, which they never use."""
    layer = key.split(".")[-2]
    if isinstance(settings, GeneratorSettings):
        return low_pass(USUAL_TAPS if layer == "conv1" else settings.resample_filter)
    return low_pass(USUAL_TAPS if layer in ("fromrgb", "conv0", "conv") else settings.block_kwargs.resample_filter)


def low_pass(taps: Sequence[float]) -> Array:
    row = np.array(taps, np.float64) / sum(taps)
    return np.asarray(row if len(row) >= 8 else np.outer(row, row), np.float32)


def misfits(found: Mapping[str, Any], wanted: Mapping[str, Shape]) -> list[str]:
    """Why `found` would not load strictly into a network that has the `wanted` tensors."""
    odd = [key for key, item in found.items() if isinstance(item, Tensor) and item.dtype.name not in FLOATS]
    return fitting.misfits(fitting.shapes_of(found), wanted) + [f"{key} is not a floating-point tensor" for key in odd]


def parameter_count(state: Mapping[str, Tensor]) -> int:
    return sum(tensor.numel for key, tensor in state.items() if not key.endswith(_DERIVED))


def _generator(settings: GeneratorSettings) -> _Entries:
    w_dim, mapping = settings.w_dim, settings.mapping_kwargs
    for size in settings.sizes:
        block, width, before = f"synthesis.b{size}", settings.width(size), settings.width(size // 2)
        if size == 4:
            yield f"{block}.const", (width, 4, 4)
        yield f"{block}.{FILTER}", ()
        if size > 4:
            yield from _styled_conv(f"{block}.conv0", before, size, settings)
        yield from _styled_conv(f"{block}.conv1", width, size, settings)
        if settings.architecture == "skip" or size == settings.img_resolution:
            yield f"{block}.torgb.weight", (settings.img_channels, width, 1, 1)
            yield f"{block}.torgb.bias", (settings.img_channels,)
            yield from _dense(f"{block}.torgb.affine", w_dim, width)
        if settings.architecture == "resnet" and size > 4:
            yield from _conv(f"{block}.skip", before, width, 1, bias=False)
    if settings.c_dim and settings.sg2_labels:
        yield "mapping.label_matrix", (settings.label_features, settings.c_dim)
    if mapping.w_avg_beta is not None:
        yield "mapping.w_avg", (w_dim,)
    if settings.c_dim and not settings.sg2_labels:
        yield from _dense("mapping.embed", settings.c_dim, settings.label_features)
    yield from _mapping_layers(mapping, settings.z_dim + settings.label_features, w_dim)


def _discriminator(settings: DiscriminatorSettings) -> _Entries:
    def from_rgb(size: int) -> _Entries:
        if settings.architecture == "skip" or size == settings.img_resolution:
            yield from _conv(f"b{size}.fromrgb", settings.img_channels, settings.width(size), 1)

    for size in settings.sizes[:0:-1]:
        width, after = settings.width(size), settings.width(size // 2)
        yield f"b{size}.{FILTER}", ()
        yield from from_rgb(size)
        yield from _conv(f"b{size}.conv0", width, width, 3)
        yield from _conv(f"b{size}.conv1", width, after, 3)
        if settings.architecture == "resnet":
            yield from _conv(f"b{size}.skip", width, after, 1, bias=False)
    if settings.c_dim and not settings.sg2_labels:
        embedded = settings.mapping_kwargs.embed_features or settings.outputs
        yield from _dense("mapping.embed", settings.c_dim, embedded)
        yield from _mapping_layers(settings.mapping_kwargs, embedded, settings.outputs)
    width, epilogue = settings.width(4), settings.epilogue_kwargs
    yield from from_rgb(4)
    yield from _conv("b4.conv", width + epilogue.mbstd_num_channels, width, 3)
    yield from _dense("b4.fc", 16 * width, epilogue.fc_features or width)
    yield from _dense("b4.out", epilogue.fc_features or width, settings.outputs)


def _styled_conv(name: str, inputs: int, size: int, settings: GeneratorSettings) -> _Entries:
    outputs = settings.width(size)
    yield f"{name}.weight", (outputs, inputs, 3, 3)
    if settings.use_noise:
        yield f"{name}.noise_strength", ()
    yield f"{name}.bias", (outputs,)
    yield f"{name}.{FILTER}", ()
    if settings.use_noise:
        yield f"{name}.noise_const", (size, size)
    yield from _dense(f"{name}.affine", settings.w_dim, inputs)


def _conv(name: str, inputs: int, outputs: int, size: int, bias: bool = True) -> _Entries:
    yield f"{name}.weight", (outputs, inputs, size, size)
    if bias:
        yield f"{name}.bias", (outputs,)
    yield f"{name}.{FILTER}", ()


def _dense(name: str, inputs: int, outputs: int) -> _Entries:
    yield f"{name}.weight", (outputs, inputs)
    yield f"{name}.bias", (outputs,)


def _mapping_layers(mapping: MappingSettings, inputs: int, outputs: int) -> _Entries:
    hidden = [mapping.layer_features or outputs] * (mapping.num_layers - 1)
    for index, (before, after) in enumerate(pairwise([inputs, *hidden, outputs] if mapping.num_layers else [])):
        yield from _dense(f"mapping.fc{index}", before, after)
