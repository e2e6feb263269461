"""Translating a TensorFlow network's options to PyTorch settings, or listing why that is not possible."""

from dataclasses import dataclass, field
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from modelops.families.stylegan.settings import (
    USUAL_TAPS,
    Activation,
    AnySettings,
    Architecture,
    Count,
    Depth,
    DiscriminatorSettings,
    GeneratorSettings,
    Number,
    Options,
    Positive,
    Resolution,
    Taps,
    Width,
    problems_in,
)

_OLDEST_VERSION = 4
_STYLEGAN1 = ("G_style", "D_basic")

_HARMLESS = (
    *("truncation_psi", "truncation_cutoff", "truncation_psi_val", "truncation_cutoff_val"),
    *("style_mixing_prob", "randomize_noise", "fused_modconv", "structure"),
    *("synthesis_func", "mapping_func", "dlatent_broadcast"),  # the components themselves show what these made
)
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "use_spectral_norm": (False, None),
    "use_pagan": (False, None),
    "use_attention": (False, None),
    "adaptive_dropout": (0, None),
    "score_max": (None,),
    "fmap_const": (None,),
    "fmap_decay": (1,),
    "fmap_min": (1,),
    "normalize_latents": (True,),
    "dtype": ("float32",),
}
_FORK_SIZES = ("min_h", "min_w", "resolution_h", "resolution_w")
_ADA_ONLY = {
    "G": ("num_fp16_res", "conv_clamp", "use_noise", "label_fmaps"),
    "D": ("num_fp16_res", "conv_clamp", "freeze_layers", "mapping_layers", "mapping_fmaps", "mapping_lrmul"),
}


@dataclass(frozen=True)
class Dialect:
    role: str
    is_ada: bool = False
    is_progressive: bool = False


# Keyed by the build functions of a network, its mapping and its synthesis. The pickle's version would not do, since ADA
# can save an older network under its own.
_DIALECTS = {
    ("G_main", "G_mapping", "G_synthesis_stylegan2"): Dialect("G"),
    ("G_main", "G_mapping", "G_synthesis_stylegan_revised"): Dialect("G", is_progressive=True),
    ("G_main", "G_mapping", "G_synthesis"): Dialect("G", is_ada=True),
    ("D_stylegan2",): Dialect("D"),
    ("D_stylegan",): Dialect("D", is_progressive=True),
    ("D_main",): Dialect("D", is_ada=True),
}


class Header(BaseModel, defer_build=True):
    version: int
    build_func_name: str
    static_kwargs: dict[str, Any]
    components: dict[str, "Header"] = {}


@dataclass
class Translation:
    """The result of translating one network's options.

    `dialect` and `settings` are None where problems prevent them.
    """

    problems: list[str] = field(default_factory=list)
    dialect: Dialect | None = None
    settings: AnySettings | None = None
    ignored: dict[str, Any] = field(default_factory=dict)
    """The options that were given and have no bearing on the settings."""


class _Common(Options):
    resolution: Resolution = 1024
    num_channels: Width = 3
    label_size: Count = 0
    fmap_base: Width = 16384
    fmap_max: Width = 512
    architecture: Architecture
    num_fp16_res: Count = 0
    conv_clamp: Positive | None = None
    resample_kernel: Taps | None = Field(default_factory=lambda: list[float](USUAL_TAPS))
    nonlinearity: Activation = "lrelu"
    mapping_fmaps: Width | None = None

    @property
    def taps(self) -> list[float]:
        return [1, 1] if self.resample_kernel is None else self.resample_kernel

    def shared(self, dialect: Dialect) -> dict[str, Any]:
        return {
            "c_dim": self.label_size,
            "img_resolution": self.resolution,
            "img_channels": self.num_channels,
            "channel_base": 2 * self.fmap_base,
            "channel_max": self.fmap_max,
            "architecture": "orig" if dialect.is_progressive else self.architecture,
            "num_fp16_res": self.num_fp16_res,
            "conv_clamp": self.conv_clamp,
            "sg2_labels": self.label_size > 0 and not dialect.is_ada,
        }


class _Generator(_Common):
    architecture: Architecture = "skip"
    latent_size: Count = 512
    dlatent_size: Width = 512
    use_noise: bool = True
    mapping_layers: Depth = 8
    label_fmaps: Width | None = None
    mapping_nonlinearity: Activation = "lrelu"
    mapping_lrmul: Positive = 0.01
    dlatent_avg_beta: Number | None = 0.995

    def settings(self, dialect: Dialect) -> GeneratorSettings:
        # None stands for w_dim in PyTorch, while TensorFlow has other defaults for both widths.
        differs = self.label_size and self.latent_size != self.dlatent_size
        mapping = {
            "num_layers": self.mapping_layers,
            "embed_features": self.label_fmaps or (self.latent_size if differs else None),
            "layer_features": self.mapping_fmaps or (None if dialect.is_ada else 512),
            "activation": self.mapping_nonlinearity,
            "lr_multiplier": self.mapping_lrmul,
            "w_avg_beta": 1 if self.dlatent_avg_beta is None else self.dlatent_avg_beta,
        }
        own = {"z_dim": self.latent_size, "w_dim": self.dlatent_size, "mapping_kwargs": mapping}
        layers = {"resample_filter": self.taps, "use_noise": self.use_noise, "activation": self.nonlinearity}
        return GeneratorSettings.model_validate(self.shared(dialect) | own | layers)


class _Discriminator(_Common):
    architecture: Architecture = "resnet"
    freeze_layers: Count = 0
    mapping_layers: Depth = 0
    mapping_lrmul: Positive = 0.1
    mbstd_group_size: Count | None = None
    mbstd_num_features: Count = 1

    def settings(self, dialect: Dialect) -> DiscriminatorSettings:
        group, statistics = self.mbstd_group_size, self.mbstd_num_features
        if not dialect.is_ada:
            group = group if "mbstd_group_size" in self.model_fields_set else 4
            statistics = 0 if group in (0, 1) else statistics
        # TensorFlow's dense layers are one stage wider than the 4x4 block, which shows only below `fmap_max`.
        dense = min(self.fmap_base, self.fmap_max)
        wider = None if dense == min(self.fmap_base // 2, self.fmap_max) else dense
        labels = self.mapping_fmaps or (wider if self.label_size and dialect.is_ada else None)
        activation = {"activation": self.nonlinearity}
        mapping = {"num_layers": self.mapping_layers, "embed_features": labels, "layer_features": labels}
        epilogue = {
            "mbstd_group_size": group or None,
            "mbstd_num_channels": statistics,
            "fc_features": wider,
            "clamp_fromrgb": self.architecture == "skip" and self.conv_clamp is not None,
        }
        own = {
            "cmap_dim": labels,
            "block_kwargs": {"resample_filter": self.taps, "freeze_layers": self.freeze_layers, **activation},
            "mapping_kwargs": {**mapping, "lr_multiplier": self.mapping_lrmul, **activation},
            "epilogue_kwargs": {**epilogue, **activation},
        }
        return DiscriminatorSettings.model_validate(self.shared(dialect) | own)


def translate(raw_header: Any) -> Translation:
    result = Translation()
    try:
        header = Header.model_validate(raw_header)
        if header.version < _OLDEST_VERSION:
            result.problems.append(f"its pickle version is {header.version}, and StyleGAN2's start at version 4")
        result.dialect = _dialect(header, result.problems)
        if result.dialect is not None:
            result.settings = _settings(header, result.dialect, result.problems, result.ignored)
    except ValidationError as error:
        result.problems += problems_in(error)
    return result


def _dialect(header: Header, problems: list[str]) -> Dialect | None:
    parts = (header, *(header.components[key] for key in sorted(header.components)))
    functions = tuple(part.build_func_name for part in parts)
    if header.build_func_name in _STYLEGAN1:
        problems.append("it is a StyleGAN1 network, whose layers differ from StyleGAN2's")
    elif functions not in _DIALECTS:
        problems.append(f"it was built by {' and '.join(functions)}, which is not StyleGAN2 or StyleGAN2-ADA")
    return _DIALECTS.get(functions)


def _settings(header: Header, dialect: Dialect, problems: list[str], ignored: dict[str, Any]) -> AnySettings | None:
    # A network hands its options down at every call, so they win over a component's own.
    given = {name: value for part in header.components.values() for name, value in part.static_kwargs.items()}
    given |= header.static_kwargs
    without_effect = (*_HARMLESS, *(() if dialect.is_ada else _ADA_ONLY[dialect.role]))
    unused = (*without_effect, *_NEUTRAL, *_FORK_SIZES, *(("architecture",) if dialect.is_progressive else ()))
    ignored.update((name, given[name]) for name in unused if name in given)
    for name in without_effect:
        given.pop(name, None)
    for name, neutral in _NEUTRAL.items():
        if (value := given.pop(name, neutral[0])) not in neutral:
            problems.append(f"the option {name}={value!r:.40} changes the network")
    model = _Generator if dialect.role == "G" else _Discriminator
    size_problem = _settle_resolution(given)
    problems += [f"the option {name} is unknown" for name in given if name not in model.model_fields]
    if size_problem:
        problems.append(size_problem)
        return None
    known = {name: value for name, value in given.items() if name in model.model_fields}
    return model.model_validate(known).settings(dialect)


def _settle_resolution(given: dict[str, Any]) -> str | None:
    """Replace the height and width options of forks with `resolution` in `given`. Returns a problem, or None."""
    start = (given.pop("min_h", 4), given.pop("min_w", 4))
    if (doublings := given.pop("res_log2", None)) is not None:
        if not isinstance(doublings, int) or not 0 <= doublings < 32:
            return f"res_log2 is {doublings!r:.40}, which is not a number of doublings"
        given["resolution"] = 4 << doublings
    if start != (4, 4):
        shape = "non-square fork" if start[0] != start[1] else "fork"
        return f"it is from a {shape} that starts at {start[0]}x{start[1]} (min_h, min_w) instead of 4x4"
    size = given.get("resolution", 1024)
    height, width = given.pop("resolution_h", size), given.pop("resolution_w", size)
    if (height, width) != (size, size):
        shape = "non-square" if height != width else f"not of its resolution, {size}"
        return f"its {height}x{width} images (resolution_h, resolution_w) are {shape}"
    return None
