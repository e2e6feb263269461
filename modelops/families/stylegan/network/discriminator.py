"""The StyleGAN2 discriminator. Its state dict and its arguments have the names of NVIDIA's PyTorch code."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .layers import (
    EPSILON,
    USUAL_TAPS,
    Conv,
    Dense,
    DenseStack,
    Rebuildable,
    Resampling,
    checked_rows,
    is_half_precision,
    normalise,
    working_dtype,
)


class Discriminator(Rebuildable):
    """Images to logits of shape [batch, 1]. Build one with `Discriminator(**checkpoint["init_kwargs"]["D"])`."""

    def __init__(
        self,
        c_dim: int,
        img_resolution: int,
        img_channels: int,
        architecture: str = "resnet",
        channel_base: int = 32768,
        channel_max: int = 512,
        num_fp16_res: int = 0,
        conv_clamp: float | None = None,
        cmap_dim: int | None = None,
        block_kwargs: Mapping[str, Any] | None = None,
        mapping_kwargs: Mapping[str, Any] | None = None,
        epilogue_kwargs: Mapping[str, Any] | None = None,
        sg2_labels: bool = False,
    ) -> None:
        super().__init__()
        self.c_dim, self.img_resolution, self.img_channels = c_dim, img_resolution, img_channels
        self.sizes = [1 << power for power in range(img_resolution.bit_length() - 1, 2, -1)]

        def width(size: int) -> int:
            return min(channel_base // size, channel_max)

        def reads(size: int) -> int:
            return img_channels if architecture == "skip" or size == img_resolution else 0

        for size in self.sizes:
            use_fp16 = is_half_precision(size, img_resolution, num_fp16_res)
            block = Block(
                reads(size), width(size), width(size // 2), architecture, conv_clamp, use_fp16, **(block_kwargs or {})
            )
            self.add_module(f"b{size}", block)
        outputs = c_dim if sg2_labels else cmap_dim or width(4)
        self.mapping = LabelMapping(c_dim, outputs, **(mapping_kwargs or {})) if c_dim and not sg2_labels else None
        self.b4 = Epilogue(reads(4), width(4), outputs if c_dim else 1, conv_clamp, **(epilogue_kwargs or {}))

    def forward(self, img: Tensor, c: Tensor | None = None, force_fp32: bool = False) -> Tensor:
        checked_rows("img", img, self.img_channels, self.img_resolution, self.img_resolution)
        x = None
        for size in self.sizes:
            x, img = getattr(self, f"b{size}")(x, img, force_fp32)
        scores: Tensor = self.b4(x, img)
        if not self.c_dim:
            return scores
        c = checked_rows("c", c, self.c_dim).to(scores.dtype)
        weights: Tensor = c if self.mapping is None else self.mapping(c) / math.sqrt(scores.shape[1])
        return (scores * weights).sum(dim=1, keepdim=True)


class LabelMapping(DenseStack):
    def __init__(self, c_dim: int, outputs: int, embed_features: int | None = None, **layers: Any) -> None:
        super().__init__()
        embedded = embed_features or outputs
        self.embed = Dense(c_dim, embedded)
        self.add_layers(embedded, outputs, **layers)

    def forward(self, c: Tensor) -> Tensor:
        return self.through_layers(normalise(self.embed(c)))


class Block(Resampling):
    """Halves the size of the features, after adding the image to them if it has `img_channels`."""

    def __init__(
        self,
        img_channels: int,
        inputs: int,
        outputs: int,
        architecture: str,
        clamp: float | None,
        use_fp16: bool,
        activation: str = "lrelu",
        resample_filter: Sequence[float] = USUAL_TAPS,
        freeze_layers: int = 0,  # matters only to NVIDIA's training loop
    ) -> None:
        super().__init__(resample_filter)
        self.architecture, self.use_fp16 = architecture, use_fp16
        layer: dict[str, Any] = {"activation": activation, "clamp": clamp}
        halving: dict[str, Any] = {"resize": "down", "taps": resample_filter}
        self.fromrgb = Conv(img_channels, inputs, 1, **layer) if img_channels else None
        self.conv0 = Conv(inputs, inputs, 3, **layer)
        self.conv1 = Conv(inputs, outputs, 3, **layer, **halving)
        self.skip = Conv(inputs, outputs, 1, bias=False, **halving) if architecture == "resnet" else None

    def forward(self, x: Tensor | None, img: Tensor, force_fp32: bool) -> tuple[Tensor, Tensor]:
        x = _joined(x, img, self.fromrgb, working_dtype(self.use_fp16 and not force_fp32, self.conv0.weight))
        y = self.conv1(self.conv0(x))
        if self.skip is not None:
            y = (y + self.skip(x)) / math.sqrt(2)
        return y, self.downsample(img) if self.architecture == "skip" else img


class Epilogue(nn.Module):
    """The last block, which turns the 4x4 features into scores."""

    def __init__(
        self,
        img_channels: int,
        inputs: int,
        outputs: int,
        clamp: float | None,
        mbstd_group_size: int | None = 4,
        mbstd_num_channels: int = 1,
        activation: str = "lrelu",
        fc_features: int | None = None,
        clamp_fromrgb: bool = False,
    ) -> None:
        super().__init__()
        self.group_size, self.statistics = mbstd_group_size, mbstd_num_channels
        rgb_clamp = clamp if clamp_fromrgb else None
        self.fromrgb = Conv(img_channels, inputs, 1, activation=activation, clamp=rgb_clamp) if img_channels else None
        self.conv = Conv(inputs + mbstd_num_channels, inputs, 3, activation=activation, clamp=clamp)
        self.fc = Dense(16 * inputs, fc_features or inputs, activation)
        self.out = Dense(fc_features or inputs, outputs)

    def forward(self, x: Tensor | None, img: Tensor) -> Tensor:
        x = _joined(x, img, self.fromrgb, self.conv.weight.dtype)
        if self.statistics:
            x = torch.cat([x, self._spread_within_groups(x)], dim=1)
        scores: Tensor = self.out(self.fc(self.conv(x).flatten(1)))
        return scores

    def _spread_within_groups(self, x: Tensor) -> Tensor:
        """How much each sample's group varies, as constant channels. A group's members are strided, not adjacent."""
        batch = len(x)
        members = min(self.group_size or batch, batch)
        if batch % members:
            raise ValueError(f"the batch must have at most {members} images or a multiple of that, not {batch}")
        groups = x.reshape(members, batch // members, self.statistics, -1)
        spread = (groups.var(dim=0, correction=0) + EPSILON).sqrt().mean(dim=2)
        return spread.repeat(members, 1)[:, :, None, None].expand(-1, -1, *x.shape[2:])


def _joined(x: Tensor | None, img: Tensor, fromrgb: Conv | None, dtype: torch.dtype) -> Tensor:
    """Return the features `x`, plus the image's features if this block has a `fromrgb` layer."""
    if fromrgb is not None:
        seen = fromrgb(img.to(dtype))
        x = seen if x is None else x.to(dtype) + seen
    assert x is not None
    return x.to(dtype)
