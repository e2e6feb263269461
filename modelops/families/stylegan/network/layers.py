"""What the generator and the discriminator are both built from. Images are NCHW."""

import copy
import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

EPSILON = 1e-8
USUAL_TAPS = (1, 3, 3, 1)
_ROOT_2 = math.sqrt(2)

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "linear": lambda x: x,
    "lrelu": lambda x: functional.leaky_relu(x, 0.2).mul_(_ROOT_2),
    "relu": lambda x: functional.relu(x) * _ROOT_2,
    "swish": lambda x: functional.silu(x) * _ROOT_2,
    "tanh": torch.tanh,
    "sigmoid": torch.sigmoid,
    "elu": functional.elu,
    "selu": functional.selu,
    "softplus": functional.softplus,
}


def normalise(x: Tensor) -> Tensor:
    return x * (x.square().mean(dim=1, keepdim=True) + EPSILON).rsqrt()


def clip(x: Tensor, limit: float | None) -> Tensor:
    return x if limit is None else x.clamp(-limit, limit)


def at_unit_gain(weight: Tensor) -> Tensor:
    """Divide a weight by the square root of its fan-in. Weights are stored with unit variance, and scaled on use."""
    return weight / math.sqrt(math.prod(weight.shape[1:]))


def is_half_precision(size: int, img_resolution: int, num_fp16_res: int) -> bool:
    return size >= max(2 * img_resolution >> num_fp16_res, 8)


def working_dtype(use_fp16: bool, weight: Tensor) -> torch.dtype:
    return torch.float16 if use_fp16 and weight.is_cuda else weight.dtype


class Arguments(dict[str, Any]):
    """A dict whose entries are also attributes, which is how NVIDIA's scripts use `init_kwargs`."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value


class Rebuildable(nn.Module):
    """A module that remembers its arguments: `type(net)(*net.init_args, **net.init_kwargs)` builds another."""

    _given: tuple[tuple[Any, ...], dict[str, Any]]

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        module = super().__new__(cls)
        vars(module)["_given"] = copy.deepcopy((args, kwargs))
        return module

    @property
    def init_args(self) -> tuple[Any, ...]:
        return copy.deepcopy(self._given[0])

    @property
    def init_kwargs(self) -> Arguments:
        """A copy of the constructor's keyword arguments, which the caller may change."""
        given = copy.deepcopy(self._given[1])
        return Arguments({name: Arguments(item) if isinstance(item, dict) else item for name, item in given.items()})


class Resampling(nn.Module):
    """A module with a low-pass filter, for changing an image's size by a factor of two."""

    resample_filter: Tensor

    def __init__(self, taps: Sequence[float] = USUAL_TAPS) -> None:
        super().__init__()
        row = [tap / sum(taps) for tap in taps]
        stored = row if len(row) >= 8 else [[a * b for b in row] for a in row]
        self.register_buffer("resample_filter", torch.tensor(stored))
        self.taps = len(row)

    def blur(self, x: Tensor, before: int, after: int, gain: float = 1) -> Tensor:
        """Pad both image axes with zeros, then convolve each channel with the filter."""
        stored, channels = self.resample_filter, x.shape[1]
        square = stored if stored.ndim == 2 else torch.outer(stored, stored)
        kernel = (gain * square.flip(0, 1)).to(x.dtype).expand(channels, 1, -1, -1)
        if before == after >= 0:  # saves a padded copy
            return functional.conv2d(x, kernel, padding=before, groups=channels)
        return functional.conv2d(functional.pad(x, (before, after, before, after)), kernel, groups=channels)

    def upsample(self, x: Tensor) -> Tensor:
        batch, channels, height, width = x.shape
        spread = x.new_zeros(batch, channels, 2 * height, 2 * width)
        spread[:, :, ::2, ::2] = x
        return self.blur(spread, (self.taps + 1) // 2, (self.taps - 2) // 2, gain=4)

    def downsample(self, x: Tensor) -> Tensor:
        return self.blur(x, (self.taps - 1) // 2, (self.taps - 2) // 2)[:, :, ::2, ::2]

    def convolve(self, x: Tensor, weight: Tensor, resize: str | None) -> Tensor:
        """Apply `weight`, keeping the size of `x`, doubling it ("up") or halving it ("down")."""
        weight, size = weight.to(x.dtype), weight.shape[-1]
        if resize == "up":
            x = functional.conv_transpose2d(x, weight.transpose(0, 1), stride=2)
            return self.blur(x, (self.taps - size + 2) // 2, (self.taps - size + 1) // 2, gain=4)
        if resize == "down":
            x = self.blur(x, (self.taps + size - 2) // 2, (self.taps + size - 3) // 2)
            return functional.conv2d(x, weight, stride=2)
        return functional.conv2d(x, weight, padding=size // 2)


class Conv(Resampling):
    def __init__(
        self,
        inputs: int,
        outputs: int,
        size: int,
        *,
        activation: str = "linear",
        clamp: float | None = None,
        bias: bool = True,
        resize: str | None = None,
        taps: Sequence[float] = USUAL_TAPS,
    ) -> None:
        super().__init__(taps)
        self.activation, self.clamp, self.resize = activation, clamp, resize
        self.weight = nn.Parameter(torch.randn(outputs, inputs, size, size))
        self.bias = nn.Parameter(torch.zeros(outputs)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        x = self.convolve(x, at_unit_gain(self.weight), self.resize)
        if self.bias is not None:
            x = x + self.bias.to(x.dtype)[:, None, None]
        return clip(ACTIVATIONS[self.activation](x), self.clamp)


class Dense(nn.Module):
    def __init__(
        self, inputs: int, outputs: int, activation: str = "linear", lr_multiplier: float = 1, first_bias: float = 0
    ) -> None:
        super().__init__()
        self.activation, self.lr_multiplier = activation, lr_multiplier
        self.weight = nn.Parameter(torch.empty(outputs, inputs).normal_(std=1 / lr_multiplier))
        self.bias = nn.Parameter(torch.full([outputs], float(first_bias)))

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = at_unit_gain(self.weight) * self.lr_multiplier, self.bias * self.lr_multiplier
        return ACTIVATIONS[self.activation](functional.linear(x.to(weight.dtype), weight, bias))


class DenseStack(nn.Module):
    """The layers `fc0`, `fc1`, ... of a mapping network."""

    def add_layers(
        self,
        inputs: int,
        outputs: int,
        num_layers: int = 8,
        layer_features: int | None = None,
        activation: str = "lrelu",
        lr_multiplier: float = 0.01,
    ) -> None:
        widths = [inputs, *[layer_features or outputs] * (num_layers - 1), outputs] if num_layers else []
        for index, (before, after) in enumerate(pairwise(widths)):
            self.add_module(f"fc{index}", Dense(before, after, activation, lr_multiplier))
        self.num_layers = num_layers

    def through_layers(self, x: Tensor) -> Tensor:
        for index in range(self.num_layers):
            x = getattr(self, f"fc{index}")(x)
        return x


def checked_rows(name: str, x: Tensor | None, *shape: int) -> Tensor:
    """Return `x` if it is a batch of items of `shape`, or raise.

    Broadcasting would silently accept some wrong shapes.
    """
    if x is None or tuple(x.shape[1:]) != shape:
        found = None if x is None else list(x.shape)
        raise ValueError(f"{name} must have shape [batch, {', '.join(map(str, shape))}], not {found}")
    return x
