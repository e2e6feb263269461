"""A checkpoint's config, from its sidecars: the settings that its weights cannot show."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, StrictBool, ValidationError

from modelops.base.errors import CheckError, InputError, listed
from modelops.base.text import ascii_in, counted
from modelops.base.yaml_text import load_yaml
from modelops.families.jasper.architecture import Architecture, Block, read_architecture
from modelops.families.jasper.v1_config import feature_type, lower_case, read_toml, translate

SUFFIXES = (".yaml", ".yml", ".toml")
SIDECARS = tuple(f"*{suffix}" for suffix in SUFFIXES)
_NETWORK_SECTION = re.compile(
    r"""^[ \t]*(\[\[[ \t]*)?["']?jasper["']?[ \t]*(\]\]|[:=])|[{,][ \t]*["']?jasper["']?[ \t]*:""", re.I | re.M
)


@dataclass(frozen=True)
class Config:
    architecture: Architecture
    activation: str
    masking: bool
    labels: tuple[str, ...]
    features: Mapping[str, Any]
    """The front end's settings for evaluation, under v2's names. Empty if the config has none."""

    def mismatches(self, state: Mapping[str, Any]) -> list[str]:
        """List how v2 weights differ from this config. A root cause is reported instead of its many effects."""
        with suppress(CheckError):
            found, blocks = read_architecture(state), len(self.architecture.blocks)
            if found.classes != self.architecture.classes:
                labels = counted(len(self.labels), "label")
                return [f"the config has {labels} and a blank, but the decoder has {found.classes} classes"]
            if len(found.blocks) != blocks:
                return [f"the config has {counted(blocks, 'block')}, but the weights have {len(found.blocks)}"]
        return self.architecture.mismatches(state)


def config_files(sidecars: Mapping[str, bytes], suffixes: tuple[str, ...] = SUFFIXES) -> list[str]:
    """The sidecars that describe a Jasper network. A folder may bring along YAML files of other kinds."""
    named = [name for suffix in suffixes for name in sorted(sidecars) if name.lower().endswith(suffix)]
    return [name for name in named if _NETWORK_SECTION.search(ascii_in(sidecars[name]))]


def read_config(sidecars: Mapping[str, bytes]) -> Config | None:
    """Read the Jasper config from the sidecars, or return None if there is none. Several configs must agree."""
    names = config_files(sidecars)
    if not names:
        return None
    merged = _parse(sidecars[names[0]], names[0])
    for name in names[1:]:
        config = _parse(sidecars[name], name)
        if differing := [item.name for item in fields(Config) if not _agree(item.name, merged, config)]:
            raise InputError(
                f"the configs {names[0]} and {name} disagree about the {' and '.join(differing)}.",
                "keep only the one that belongs to this checkpoint; --with replaces a sidecar of the same name.",
            )
        merged = replace(merged, features={**merged.features, **config.features})
    return merged


def faults_in(error: ValidationError) -> list[str]:
    places = ((".".join(map(str, item["loc"])), item["msg"]) for item in error.errors())
    return [f"{place}: " * bool(place) + text.removeprefix("Value error, ").lower() for place, text in places]


def _agree(name: str, one: Config, other: Config) -> bool:
    if name == "features":
        return all(one.features[key] == other.features[key] for key in one.features.keys() & other.features.keys())
    return bool(getattr(one, name) == getattr(other, name))


def _only_item(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def _number_if_written_as_one(value: Any) -> Any:
    # YAML 1.1 reads 1e-5, which has no decimal point, as text.
    return float(value) if isinstance(value, str) and re.fullmatch(r"[0-9]+[eE][-+]?[0-9]+", value) else value


# Strict, because v2 takes these values as they are: to it, "false" in quotes is true.
_Count = Annotated[int, Field(gt=0, strict=True)]
_Single = Annotated[_Count, Field(le=1024), BeforeValidator(_only_item)]


class _Block(BaseModel):
    filters: _Count
    kernel_size: _Single
    repeat: _Count = Field(le=100)
    stride: _Single = 1
    dilation: _Single = 1
    dropout: float = Field(0, ge=0, le=1)
    residual: StrictBool
    residual_dense: StrictBool = False


class _Encoder(BaseModel):
    in_feats: _Count
    frame_splicing: _Count = 1
    activation: Literal["relu", "selu", "hardtanh"]
    use_conv_masks: StrictBool = False
    blocks: list[_Block] = Field(min_length=1, max_length=200)


class _Decoder(BaseModel):
    in_feats: _Count | None = None


class _Jasper(BaseModel):
    encoder: _Encoder
    decoder: _Decoder = _Decoder()


class _Input(BaseModel):
    filterbank_features: dict[str, Annotated[Any, BeforeValidator(_number_if_written_as_one)]] = {}


class _Document(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    labels: list[str] = Field(min_length=1)
    jasper: _Jasper
    input_val: _Input | None = None
    input_train: _Input = _Input()


def _parse(raw: bytes, name: str) -> Config:
    is_v1 = name.lower().endswith(".toml")
    if is_v1:
        body = translate(read_toml(raw, name), name)[0]
    elif not isinstance(body := lower_case(load_yaml(raw, name), name), dict):
        raise InputError(f"{name} is not a valid Jasper config: it is not a mapping of keys to values.")
    try:
        document = _Document.model_validate(body)
    except ValidationError as error:
        raise _invalid(name, faults_in(error), is_v1) from None
    encoder = document.jasper.encoder
    blocks = tuple(
        Block(
            item.filters,
            item.kernel_size,
            item.repeat,
            item.residual,
            item.residual and item.residual_dense,
            item.stride,
            item.dilation,
        )
        for item in encoder.blocks
    )
    architecture = Architecture(encoder.in_feats * encoder.frame_splicing, blocks, len(document.labels) + 1)
    features = (document.input_val or document.input_train).filterbank_features
    problems = architecture.faults()
    if features.get("n_filt", encoder.in_feats) != encoder.in_feats:
        problems.append(f"n_filt is {features['n_filt']!r}, but the encoder's in_feats is {encoder.in_feats}")
    if document.jasper.decoder.in_feats not in (None, blocks[-1].filters):
        problems.append(f"the decoder's in_feats is not {blocks[-1].filters}, the filters of the last block")
    if problems:
        raise _invalid(name, problems, is_v1)
    if encoder.frame_splicing != 1:
        features = {**features, "frame_splicing": encoder.frame_splicing}
    if is_v1:
        features = {**features, "feat_type": feature_type(read_toml(raw, name))}
    return Config(architecture, encoder.activation, encoder.use_conv_masks, tuple(document.labels), features)


def _invalid(name: str, problems: list[str], is_v1: bool) -> InputError:
    hint = "the settings are given by their v2 names, and blocks count from 0." if is_v1 else None
    return InputError(listed(f"{name} is not a valid Jasper config", (f"{text}." for text in problems)), hint)
