"""`--as rosinality`: the generator as rosinality/stylegan2-pytorch loads it."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from modelops.base.errors import CannotRunError
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.file_formats import Writer
from modelops.checkpoint.findings import warning
from modelops.families.stylegan.converted import Part, main_generator
from modelops.families.stylegan.export.formats import exportable, require_fit
from modelops.families.stylegan.runtime import largest_activation
from modelops.families.stylegan.settings import GeneratorSettings
from modelops.families.stylegan.shapes import FILTER
from modelops.families.stylegan.tensorflow.variables import styled_layer_number
from modelops.formats.containers.container import TORCH
from modelops.tensors.tensor import Tensor

_NAME = "rosinality"
_CLAMP_SEEDS = 8
_CLAMP_MARGIN = 4
"""The clamp must be this many times the largest sampled activation, since other latents go further."""


def _arrange(checkpoint: Checkpoint) -> Checkpoint:
    converted = exportable(checkpoint, _NAME)
    try:
        part, settings = main_generator(converted)
    except CannotRunError as error:
        require_fit(converted, _NAME, [error.message])
        raise
    clamp_misfits, clamp_warnings = _judge_clamp(part, settings.conv_clamp)
    require_fit(converted, _NAME, [*_misfits(settings), *clamp_misfits])
    state = {key: _as_float32(tensor) for key, tensor in part.state.items()}
    average = {"latent_avg": state["mapping.w_avg"]} if "mapping.w_avg" in state else {}
    tree = {"g_ema": dict(_entries(state, settings)), **average}
    return checkpoint.with_tree(tree).with_findings(*map(warning, [*clamp_warnings, *_advice(settings)]))


ROSINALITY = Writer(_NAME, ".pt", TORCH.write, _arrange)


def _misfits(settings: GeneratorSettings) -> Iterator[str]:
    mapping = settings.mapping_kwargs
    fixed = {
        "architecture": (settings.architecture, "skip"),
        "number of image channels": (settings.img_channels, 3),
        "number of labels": (settings.c_dim, 0),
        "activation": (settings.activation, "lrelu"),
        "mapping activation": (mapping.activation, "lrelu"),
        "mapping lr_multiplier": (mapping.lr_multiplier, 0.01),
        "number of filter taps": (len(settings.resample_filter), 4),
    }
    for name, (found, wanted) in fixed.items():
        if found != wanted:
            yield f"its {name} is {found}, and that model's is {wanted}"
    hidden = (mapping.layer_features if mapping.num_layers > 1 else None) or settings.w_dim
    if not settings.z_dim == hidden == settings.w_dim:
        yield f"z, the mapping and w have the widths {settings.z_dim}, {hidden} and {settings.w_dim}, not one width"
    if settings.img_resolution > 1024:
        yield f"its resolution is {settings.img_resolution}, and that model ends at 1024"
    widths = [settings.width(size) for size in settings.sizes]
    if widths != [512 if size <= 32 else 16384 * _multiplier(settings) // size for size in settings.sizes]:
        yield f"its block widths are {widths}, not 512 up to size 32 and then a multiple of 16384 / size"


def _judge_clamp(part: Part, clamp: float | None) -> tuple[list[str], list[str]]:
    """Decide whether `conv_clamp` can be left out, since rosinality's model has none.

    Returns the reasons why it cannot, and the warnings if it can.
    """
    if clamp is None:
        return [], []
    lacking = f"its conv_clamp is {clamp}, which that model lacks"
    try:
        largest = largest_activation(part, _CLAMP_SEEDS)
    except CannotRunError as error:
        return [f"{lacking}, and its activations cannot be sampled: {error.message}"], []
    sampled = f"activations reach {largest:.3g} for seeds 0 to {_CLAMP_SEEDS - 1}"
    if not _CLAMP_MARGIN * largest <= clamp:
        return [f"{lacking}, and its {sampled}, where they must stay within {clamp / _CLAMP_MARGIN:g}"], []
    return [], [
        f"That model has no clamp, so conv_clamp {clamp} was left out: {sampled}. "
        "A latent that drives them to the clamp gives another image there."
    ]


def _as_float32(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype.name == "float32" else tensor.map_elements(lambda values: values, "float32")


def _multiplier(settings: GeneratorSettings) -> int:
    return settings.width(64) // 256 if settings.img_resolution >= 64 else 2


def _advice(settings: GeneratorSettings) -> Iterator[str]:
    if (settings.w_dim, settings.mapping_kwargs.num_layers) != (512, 8):
        yield (
            "That repository's generate.py assumes width 512 and 8 mapping layers: change them to "
            f"{settings.w_dim} and {settings.mapping_kwargs.num_layers}."
        )
    if _multiplier(settings) != 2:
        yield f"Load it with channel_multiplier {_multiplier(settings)}."


def _entries(state: Mapping[str, Tensor], settings: GeneratorSettings) -> Iterator[tuple[str, Tensor]]:
    def batched(key: str) -> Tensor:
        return replace(state[key], shape=(1, *state[key].shape))

    def modulated(ours: str, theirs: str) -> Iterator[tuple[str, Tensor]]:
        yield f"{theirs}.conv.weight", batched(f"{ours}.weight")
        for leaf in ("weight", "bias"):
            yield f"{theirs}.conv.modulation.{leaf}", state[f"{ours}.affine.{leaf}"]

    def noise(key: str, *shape: int) -> Tensor:
        # rosinality's model always adds noise, so a network without any gets a strength of zero.
        return replace(state[key], shape=shape) if settings.use_noise else Tensor.from_numpy(np.zeros(shape, "f4"))

    def kernel(owner: str) -> Tensor:
        return state[f"{owner}.{FILTER}"].map_elements(lambda values: 4 * values)

    for index in range(settings.mapping_kwargs.num_layers):
        for leaf in ("weight", "bias"):
            yield f"style.{index + 1}.{leaf}", state[f"mapping.fc{index}.{leaf}"]
    yield "input.input", batched("synthesis.b4.const")
    for index, size in enumerate(settings.sizes):
        block = f"synthesis.b{size}"
        for layer in ("conv0", "conv1") if index else ("conv1",):
            number, ours = styled_layer_number(size, layer), f"{block}.{layer}"
            theirs = f"convs.{number - 1}" if number else "conv1"
            yield from modulated(ours, theirs)
            if layer == "conv0":
                yield f"{theirs}.conv.blur.kernel", kernel(ours)
            yield f"{theirs}.noise.weight", noise(f"{ours}.noise_strength", 1)
            yield f"{theirs}.activate.bias", state[f"{ours}.bias"]
            yield f"noises.noise_{number}", noise(f"{ours}.noise_const", 1, 1, size, size)
        theirs = f"to_rgbs.{index - 1}" if index else "to_rgb1"
        yield f"{theirs}.bias", replace(state[f"{block}.torgb.bias"], shape=(1, 3, 1, 1))
        if index:
            yield f"{theirs}.upsample.kernel", kernel(block)
        yield from modulated(f"{block}.torgb", theirs)
