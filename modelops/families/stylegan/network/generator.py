"""The StyleGAN2 generator. Its state dict and its arguments have the names of NVIDIA's PyTorch code."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .layers import (
    ACTIVATIONS,
    EPSILON,
    USUAL_TAPS,
    Conv,
    Dense,
    DenseStack,
    Rebuildable,
    Resampling,
    at_unit_gain,
    checked_rows,
    clip,
    is_half_precision,
    normalise,
    working_dtype,
)

NOISE_MODES = ("const", "random", "none")


class Generator(Rebuildable):
    """Latents to images, nominally in -1 to 1. Build one with `Generator(**checkpoint["init_kwargs"]["G_ema"])`."""

    def __init__(
        self,
        z_dim: int,
        c_dim: int,
        w_dim: int,
        img_resolution: int,
        img_channels: int,
        mapping_kwargs: Mapping[str, Any] | None = None,
        sg2_labels: bool = False,
        fused_modconv_default: object = None,  # picks between two equal computations in NVIDIA's code
        **synthesis_kwargs: Any,
    ) -> None:
        super().__init__()
        self.z_dim, self.c_dim, self.w_dim = z_dim, c_dim, w_dim
        self.img_resolution, self.img_channels = img_resolution, img_channels
        self.synthesis = Synthesis(w_dim, img_resolution, img_channels, **synthesis_kwargs)
        self.num_ws = self.synthesis.num_ws
        self.mapping = LatentMapping(z_dim, c_dim, w_dim, self.num_ws, sg2_labels, **(mapping_kwargs or {}))

    def forward(
        self,
        z: Tensor,
        c: Tensor | None = None,
        truncation_psi: float = 1,
        truncation_cutoff: int | None = None,
        noise_mode: str = "const",
        force_fp32: bool = False,
    ) -> Tensor:
        image: Tensor = self.synthesis(self.mapping(z, c, truncation_psi, truncation_cutoff), noise_mode, force_fp32)
        return image


class LatentMapping(DenseStack):
    """The mapping network: from latents and labels to `ws`, which has one row for each styled layer."""

    w_avg: Tensor | None

    def __init__(
        self,
        z_dim: int,
        c_dim: int,
        w_dim: int,
        num_ws: int,
        sg2_labels: bool,
        embed_features: int | None = None,
        w_avg_beta: float | None = 0.995,
        **layers: Any,
    ) -> None:
        super().__init__()
        self.z_dim, self.c_dim, self.num_ws, self.sg2_labels = z_dim, c_dim, num_ws, sg2_labels
        self.register_buffer("w_avg", None if w_avg_beta is None else torch.zeros(w_dim))
        label_features = (embed_features or w_dim) if c_dim else 0
        if c_dim and sg2_labels:
            self.label_matrix = nn.Parameter(torch.randn(label_features, c_dim))
        elif c_dim:
            self.embed = Dense(c_dim, label_features)
        self.add_layers(z_dim + label_features, w_dim, **layers)

    def forward(
        self, z: Tensor, c: Tensor | None = None, truncation_psi: float = 1, truncation_cutoff: int | None = None
    ) -> Tensor:
        w = self.through_layers(self._features(checked_rows("z", z, self.z_dim).float(), c))
        ws = w[:, None].repeat(1, self.num_ws, 1)
        if truncation_psi == 1:
            return ws
        if self.w_avg is None:
            raise ValueError("this generator kept no average latent, so truncation_psi must be 1")
        ws[:, :truncation_cutoff] = (self.w_avg + truncation_psi * (w - self.w_avg))[:, None]
        return ws

    def _features(self, z: Tensor, c: Tensor | None) -> Tensor:
        if not self.c_dim:
            return normalise(z)
        c = checked_rows("c", c, self.c_dim)
        if self.sg2_labels:
            return normalise(torch.cat([z, functional.linear(c.to(self.label_matrix.dtype), self.label_matrix)], 1))
        return torch.cat([normalise(z), normalise(self.embed(c))], 1)


class Synthesis(nn.Module):
    """The synthesis network: from `ws` to images, through the blocks `b4`, `b8` and so on."""

    def __init__(
        self,
        w_dim: int,
        img_resolution: int,
        img_channels: int,
        channel_base: int = 32768,
        channel_max: int = 512,
        num_fp16_res: int = 0,
        conv_clamp: float | None = None,
        architecture: str = "skip",
        resample_filter: Sequence[float] = USUAL_TAPS,
        use_noise: bool = True,
        activation: str = "lrelu",
    ) -> None:
        super().__init__()
        sizes = [1 << power for power in range(2, img_resolution.bit_length())]
        self.w_dim, self.num_ws = w_dim, 2 * len(sizes)
        layer = {"w_dim": w_dim, "activation": activation, "clamp": conv_clamp, "use_noise": use_noise}
        inputs = 0
        for size in sizes:
            outputs = min(channel_base // size, channel_max)
            draws = architecture == "skip" or size == img_resolution
            torgb = ToRgb(outputs, img_channels, w_dim, conv_clamp) if draws else None
            use_fp16 = is_half_precision(size, img_resolution, num_fp16_res)
            block = Block(inputs, outputs, size, torgb, architecture == "resnet", use_fp16, resample_filter, layer)
            self.add_module(f"b{size}", block)
            inputs = outputs

    def forward(self, ws: Tensor, noise_mode: str = "const", force_fp32: bool = False) -> Tensor:
        if noise_mode not in NOISE_MODES:
            raise ValueError(f"noise_mode is one of {', '.join(NOISE_MODES)}, not {noise_mode!r}")
        rows = checked_rows("ws", ws, self.num_ws, self.w_dim).unbind(1)
        x = image = None
        for index, block in enumerate(self.children()):
            # A block's last row, which styles its image, is also the next block's first.
            x, image = block(x, image, rows[max(2 * index - 1, 0) : 2 * index + 2], noise_mode, force_fp32)
        assert isinstance(image, Tensor)
        return image.contiguous()


class Block(Resampling):
    """Doubles the size of the features, or starts them from a constant, and may add to the image."""

    def __init__(
        self,
        inputs: int,
        outputs: int,
        size: int,
        torgb: "ToRgb | None",
        is_residual: bool,
        use_fp16: bool,
        taps: Sequence[float],
        layer: Mapping[str, Any],
    ) -> None:
        super().__init__(taps)
        self.use_fp16 = use_fp16
        if inputs:
            self.conv0 = StyledConv(inputs, outputs, size, resize="up", taps=taps, **layer)
        else:
            self.const = nn.Parameter(torch.randn(outputs, size, size))
        self.conv1 = StyledConv(outputs, outputs, size, **layer)
        self.torgb = torgb
        self.skip = Conv(inputs, outputs, 1, bias=False, resize="up", taps=taps) if inputs and is_residual else None

    def forward(
        self, x: Tensor | None, image: Tensor | None, rows: Sequence[Tensor], noise_mode: str, force_fp32: bool
    ) -> tuple[Tensor, Tensor | None]:
        if x is None:
            y = self.conv1(self.const.expand(len(rows[0]), -1, -1, -1), rows[0], noise_mode)
        else:
            dtype = working_dtype(self.use_fp16 and not force_fp32, self.conv1.weight)
            # With the channels last, large convolutions need no reordered copies of their inputs.
            x = x.to(dtype).contiguous(memory_format=torch.channels_last)
            y = self.conv1(self.conv0(x, rows[0], noise_mode), rows[1], noise_mode)
            if self.skip is not None:
                y = (y + self.skip(x)) / math.sqrt(2)
        if self.torgb is None:
            return y, None
        drawn = self.torgb(y, rows[-1]).to(self.conv1.weight.dtype)
        return y, drawn if image is None else self.upsample(image) + drawn


class StyledConv(Resampling):
    """A 3x3 convolution whose input channels are scaled by a style, and whose outputs return to unit variance."""

    noise_const: Tensor

    def __init__(
        self,
        inputs: int,
        outputs: int,
        size: int,
        *,
        w_dim: int,
        activation: str,
        clamp: float | None,
        use_noise: bool,
        resize: str | None = None,
        taps: Sequence[float] = USUAL_TAPS,
    ) -> None:
        super().__init__(taps)
        self.activation, self.clamp, self.use_noise, self.resize = activation, clamp, use_noise, resize
        self.affine = Dense(w_dim, inputs, first_bias=1)
        self.weight = nn.Parameter(torch.randn(outputs, inputs, 3, 3))
        if use_noise:
            self.noise_strength = nn.Parameter(torch.zeros([]))
            self.register_buffer("noise_const", torch.randn(size, size))
        self.bias = nn.Parameter(torch.zeros(outputs))

    def forward(self, x: Tensor, w: Tensor, noise_mode: str) -> Tensor:
        style, weight = self.affine(w), at_unit_gain(self.weight)
        variance = style.float().square() @ weight.float().square().sum(dim=(2, 3)).T
        x, peak = _styled(x, style)
        x = self.convolve(x, weight, self.resize)
        x = torch.addcmul(_per_channel(self.bias, x), x, _per_channel(peak * (variance + EPSILON).rsqrt(), x))
        if self.use_noise and noise_mode != "none":
            noise = self.noise_const if noise_mode == "const" else torch.randn_like(x[:, :1])
            x += (self.noise_strength * noise).to(x.dtype)
        return clip(ACTIVATIONS[self.activation](x), self.clamp)


class ToRgb(nn.Module):
    def __init__(self, inputs: int, img_channels: int, w_dim: int, clamp: float | None) -> None:
        super().__init__()
        self.clamp = clamp
        self.affine = Dense(w_dim, inputs, first_bias=1)
        self.weight = nn.Parameter(torch.randn(img_channels, inputs, 1, 1))
        self.bias = nn.Parameter(torch.zeros(img_channels))

    def forward(self, x: Tensor, w: Tensor) -> Tensor:
        x, peak = _styled(x, self.affine(w))
        x = functional.conv2d(x, at_unit_gain(self.weight).to(x.dtype)) * _per_channel(peak, x)
        return clip(x + _per_channel(self.bias, x), self.clamp)


def _styled(x: Tensor, style: Tensor) -> tuple[Tensor, Tensor]:
    """Multiply `x` by the style divided by its peak, and return that and the peak.

    The caller applies the peak later, which keeps half precision from overflowing.
    """
    peak = style.detach().abs().amax(dim=1, keepdim=True).clamp(min=1)
    return x * _per_channel(style / peak, x), peak


def _per_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.to(x.dtype)[..., None, None]
