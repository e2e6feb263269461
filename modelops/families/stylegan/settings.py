"""A StyleGAN2 network's `init_kwargs`, checked.

The names are those of NVIDIA's stylegan3 repository. A field marked `_extra` is stored only where it is set, so
most networks' settings suit NVIDIA's classes as they stand.
"""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, Self, TypeAlias

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, ValidationError, model_validator

MAX_RESOLUTION = 8192
MAX_MAPPING_LAYERS = 256
MAX_TAPS = 64
USUAL_TAPS = (1, 3, 3, 1)


def _power_of_two(value: int) -> int:
    if value & (value - 1):
        raise ValueError("it should be a power of two")
    return value


def _normalisable(taps: list[float]) -> list[float]:
    if abs(sum(taps)) < 1e-6:
        raise ValueError("its taps should not add up to zero")
    return taps


Activation: TypeAlias = Literal["linear", "lrelu", "relu", "swish", "tanh", "sigmoid", "elu", "selu", "softplus"]
Architecture: TypeAlias = Literal["orig", "skip", "resnet"]
Count: TypeAlias = Annotated[int, Field(ge=0, lt=1 << 31)]
Width: TypeAlias = Annotated[int, Field(ge=1, lt=1 << 31)]
Depth: TypeAlias = Annotated[int, Field(ge=0, le=MAX_MAPPING_LAYERS)]
Number: TypeAlias = Annotated[int | float, Field(gt=-1e12, lt=1e12)]
Positive: TypeAlias = Annotated[int | float, Field(gt=1e-12, lt=1e12)]
Resolution: TypeAlias = Annotated[int, Field(ge=4, le=MAX_RESOLUTION), AfterValidator(_power_of_two)]
Taps: TypeAlias = Annotated[list[Number], Field(min_length=1, max_length=MAX_TAPS), AfterValidator(_normalisable)]


def _extra(default: bool | None) -> Any:
    return Field(default, exclude_if=lambda value: value is default)


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)  # every command imports this


class MappingSettings(Options):
    num_layers: Depth = 8
    embed_features: Width | None = None
    layer_features: Width | None = None
    activation: Activation = "lrelu"
    lr_multiplier: Positive = 0.01


class LatentMappingSettings(MappingSettings):
    w_avg_beta: Number | None = 0.995


class BlockSettings(Options):
    activation: Activation = "lrelu"
    resample_filter: Taps = list(USUAL_TAPS)
    freeze_layers: Count = 0


class EpilogueSettings(Options):
    mbstd_group_size: Count | None = 4
    mbstd_num_channels: Count = 1
    activation: Activation = "lrelu"
    fc_features: Width | None = _extra(None)
    """The outputs of `b4.fc`, where TensorFlow made it wider than the block."""
    clamp_fromrgb: bool = _extra(False)
    """TensorFlow's ADA clamps `b4.fromrgb` like every other layer."""


class Settings(Options):
    c_dim: Count
    img_resolution: Resolution
    img_channels: Width
    channel_base: Width = 32768
    channel_max: Width = 512
    num_fp16_res: Count = 0
    conv_clamp: Positive | None = None
    sg2_labels: bool = _extra(False)
    """Labels as in the original StyleGAN2: G normalises them together with z, and D has an output for each."""

    @property
    def sizes(self) -> list[int]:
        """The resolution of each block, from 4 up."""
        return block_sizes(self.img_resolution)

    def width(self, size: int) -> int:
        return min(self.channel_base // size, self.channel_max)

    @model_validator(mode="after")
    def _every_block_has_channels(self) -> Self:
        if not self.width(self.img_resolution):
            raise ValueError(f"the block of size {self.img_resolution} would have no channels")
        return self


class GeneratorSettings(Settings):
    z_dim: Count
    w_dim: Width
    architecture: Architecture = "skip"
    resample_filter: Taps = list(USUAL_TAPS)
    use_noise: bool = True
    activation: Activation = "lrelu"
    mapping_kwargs: LatentMappingSettings = Field(default_factory=LatentMappingSettings)
    fused_modconv_default: bool | Literal["inference_only"] | None = _extra(None)

    @property
    def label_features(self) -> int:
        return (self.mapping_kwargs.embed_features or self.w_dim) if self.c_dim else 0

    @model_validator(mode="after")
    def _mapping_gives_w(self) -> Self:
        inputs = self.z_dim + self.label_features
        if not inputs or (not self.mapping_kwargs.num_layers and inputs != self.w_dim):
            raise ValueError(f"the mapping network cannot make {self.w_dim} features out of {inputs}")
        return self


class DiscriminatorSettings(Settings):
    architecture: Architecture = "resnet"
    cmap_dim: Width | None = None
    block_kwargs: BlockSettings = Field(default_factory=BlockSettings)
    mapping_kwargs: MappingSettings = Field(default_factory=MappingSettings)
    epilogue_kwargs: EpilogueSettings = Field(default_factory=EpilogueSettings)

    @property
    def outputs(self) -> int:
        """The number of outputs of the layer `b4.out`."""
        if not self.c_dim:
            return 1
        return self.c_dim if self.sg2_labels else self.cmap_dim or self.width(4)

    @model_validator(mode="after")
    def _widths_agree(self) -> Self:
        mapping, statistics = self.mapping_kwargs, self.epilogue_kwargs.mbstd_num_channels
        if statistics and self.width(4) % statistics:
            raise ValueError(f"{self.width(4)} channels cannot be split among {statistics} batch statistics")
        if self.c_dim and not mapping.num_layers and mapping.embed_features not in (None, self.outputs):
            raise ValueError(f"the label mapping cannot make {self.outputs} features out of {mapping.embed_features}")
        return self


AnySettings: TypeAlias = GeneratorSettings | DiscriminatorSettings


def block_sizes(resolution: int) -> list[int]:
    return [1 << power for power in range(2, resolution.bit_length())]


def problems_in(error: ValidationError) -> Iterator[str]:
    """One clause for each option that is wrong."""
    seen = set()
    for detail in error.errors():
        name = ".".join(part for part in detail["loc"] if isinstance(part, str) and part not in ("int", "float"))
        reason = detail["msg"].removeprefix("Value error, ").replace("Input", "it")
        if detail["type"] == "extra_forbidden":
            yield f"the option {name} is unknown"
        elif detail["type"] == "missing":
            yield f"the option {name} is missing"
        elif not name:
            yield reason
        elif name not in seen:  # a value that fits neither side of a union is reported for both
            yield f"{name} is {detail['input']!r:.60}, but {reason[0].lower()}{reason[1:]}"
        seen.add(name)
