"""What it takes to run a v2 checkpoint: which weights, and the settings from its config or the published ones."""

import string
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from modelops.base.errors import CannotRunError, InputError
from modelops.base.text import some
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.families.jasper.architecture import Architecture, Block
from modelops.families.jasper.config import Config, faults_in, read_config
from modelops.families.jasper.keys import weight_dicts
from modelops.tensors.tensor import Tensor

PUBLISHED_ASSUMED = (
    "There is no config, and the shapes are those of Jasper 10x5, so its published settings are assumed: ReLU, "
    "masking on, stride 2 in the first block, dilation 2 in the last but one, English labels and 16 kHz audio."
)
_PARTS = {
    "state_dict": "state_dict",
    "plain": "state_dict",
    "ema_state_dict": "ema_state_dict",
    "ema": "ema_state_dict",
}


class _Features(BaseModel):
    """The front end's settings. The defaults are the published ones."""

    model_config = ConfigDict(allow_inf_nan=False)

    sample_rate: int = Field(16000, gt=0, le=384_000)
    n_fft: int = Field(512, gt=1, le=16384)
    window: Literal["hann", "hamming", "blackman", "bartlett"] = "hann"
    window_size: float = Field(0.02, gt=0, le=1)
    window_stride: float = Field(0.01, ge=0.001, le=1)
    dither: float = Field(1e-5, ge=0, le=1)
    preemph: float = Field(0.97, ge=0, le=1)
    lowfreq: float = Field(0, ge=0)
    highfreq: float | None = None
    pad_align: int = Field(16, ge=0, le=4096)
    feat_type: Literal["logfbank"] = Field("logfbank", exclude=True)
    normalize: Literal["per_feature"] = Field("per_feature", exclude=True)
    frame_splicing: Literal[1] = Field(1, exclude=True)
    log: Literal[True] = Field(True, exclude=True)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        self.highfreq = self.highfreq or self.sample_rate / 2
        self.pad_align = max(self.pad_align, 1)
        if not 1 < int(self.sample_rate * self.window_size) <= self.n_fft or self.sample_rate * self.window_stride < 1:
            raise ValueError("window_size and window_stride do not fit n_fft and sample_rate")
        if self.lowfreq >= self.highfreq:
            raise ValueError("lowfreq is not below highfreq")
        return self


_EXPECTED_FEATURES = ("sample_rate", "n_fft", "window", "window_size", "window_stride", "normalize")


@dataclass(frozen=True)
class Setup:
    entry: str | None
    """The top-level entry that holds the weights, or None for a bare state dict."""
    weights: Mapping[str, Tensor]
    config: Config
    assumptions: tuple[str, ...]
    """A sentence for each group of settings that had to be assumed, because no config gave them."""

    def front_end(self) -> dict[str, Any]:
        try:
            features = _Features.model_validate(self.config.features)
        except ValidationError as error:
            raise CannotRunError(
                f"modelops cannot compute the audio features that the config asks for: {some(faults_in(error))}."
            ) from None
        return {**features.model_dump(), "n_filt": self.config.architecture.inputs}

    def settings(self) -> dict[str, Any]:
        """Return the settings for `network.model.Jasper`.

        If modelops cannot compute the audio features, `front_end` is None, and the network still runs on features that
        it is given.
        """
        config, architecture = self.config, self.config.architecture
        try:
            front_end = self.front_end()
        except CannotRunError:
            front_end = None
        blocks = zip(architecture.blocks, architecture.skip_inputs(), strict=True)
        return {
            "inputs": architecture.inputs,
            "blocks": [{**asdict(block), "skips": skips} for block, skips in blocks],
            "activation": config.activation,
            "masking": config.masking,
            "labels": list(config.labels),
            "front_end": front_end,
        }


def setup_of(checkpoint: Checkpoint, part: str | None) -> Setup:
    """Collect the weights and settings to run a part with, without reading any tensor.

    Raises `CannotRunError` if the settings are unknown, or do not match the weights.
    """
    entry, weights = _weights(checkpoint, part)
    try:
        config = read_config(checkpoint.sidecars)
    except InputError as error:
        raise CannotRunError(error.message, error.hint) from None
    if config is not None:
        unsaid = [name for name in _EXPECTED_FEATURES if name not in config.features]
        assumptions = [f"The config has no {some(unsaid, 6)}, so the published values are assumed."] if unsaid else []
    elif (config := published_config(weights)) is not None:
        assumptions = [PUBLISHED_ASSUMED]
    else:
        raise CannotRunError(
            "there is no config sidecar, and Jasper's weights do not show its strides, activation, masking or labels.",
            "give the TOML or YAML config with --with, or with sidecars= in Python.",
        )
    if problems := config.mismatches(weights):
        raise CannotRunError(f"the weights do not match the config: {some(problems, 3)}.")
    if odd := {tensor.dtype.name for tensor in weights.values() if tensor.dtype.name.startswith("float8")}:
        raise CannotRunError(f"modelops cannot run {some(sorted(odd))} weights.")
    return Setup(entry, weights, config, tuple(assumptions))


def published_config(weights: Mapping[str, Any]) -> Config | None:
    """Return the published config of Jasper 10x5dr or 10x5 if the weights have the shapes of either, or else None."""
    for dense in (True, False):
        middle = [
            Block(filters, kernel, repeat=5, residual=True, dense=dense)
            for filters, kernel in ((256, 11), (384, 13), (512, 17), (640, 21), (768, 25))
            for _ in range(2)
        ]
        architecture = Architecture(
            64, (Block(256, 11, stride=2), *middle, Block(896, 29, dilation=2), Block(1024, 1)), 29
        )
        if not architecture.mismatches(weights):
            return Config(architecture, "relu", True, (" ", *string.ascii_lowercase, "'"), {})
    return None


def _weights(checkpoint: Checkpoint, part: str | None) -> tuple[str | None, Mapping[str, Any]]:
    states = weight_dicts(checkpoint)
    if part is None:
        return next(iter(states.items()))
    if (entry := _PARTS.get(part.strip().lower())) is None:
        raise InputError(f"Jasper has no part '{part}'.", "its parts are state_dict and ema_state_dict, or ema.")
    if entry == "state_dict" and None in states:
        return None, states[None]
    if entry not in states:
        raise CannotRunError(f"this checkpoint has no {entry}.", "leave the part out to use the weights that it has.")
    return entry, states[entry]
