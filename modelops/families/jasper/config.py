"""A checkpoint's config, from its sidecars: the settings that its weights cannot show."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from modelops.core.errors import InputError, listed
from modelops.core.text import decode_text
from modelops.families.jasper.architecture import Architecture, Block
from modelops.families.jasper.v1_config import lower_case, read_toml, translate
from modelops.formats.yaml_text import load_yaml

SIDECARS = ("*.toml", "*.yaml", "*.yml")
_NETWORK_SECTION = re.compile(r"""^\W*jasper\W*(\]\]|:)|[{,]\s*["']?jasper["']?\s*:|^\s*jasper\s*=""", re.I | re.M)


@dataclass(frozen=True)
class Config:
    architecture: Architecture
    activation: str
    masking: bool
    labels: tuple[str, ...]
    features: Mapping[str, Any]
    """The front end's settings for evaluation, under v2's names. Empty if the config has none."""


def config_files(sidecars: Mapping[str, bytes], suffixes: tuple[str, ...] = (".yaml", ".yml", ".toml")) -> list[str]:
    """The sidecars that describe a Jasper network. A folder may bring along YAML files of other kinds."""
    named = [name for suffix in suffixes for name in sorted(sidecars) if name.lower().endswith(suffix)]
    return [name for name in named if _NETWORK_SECTION.search(decode_text(sidecars[name], name))]


def read_config(sidecars: Mapping[str, bytes]) -> Config | None:
    """None if there is no config. Where there are several, they must agree."""
    configs = {name: _parse(sidecars[name], name) for name in config_files(sidecars)}
    first = next(iter(configs), None)
    for name, config in configs.items():
        assert first is not None
        if differing := [item.name for item in fields(Config) if not _agree(item.name, configs[first], config)]:
            raise InputError(
                f"the configs {first} and {name} disagree about the {' and '.join(differing)}.",
                "keep only the one that belongs to this checkpoint; --with replaces a sidecar of the same name.",
            )
    return None if first is None else configs[first]


def _agree(name: str, one: Config, other: Config) -> bool:
    if name == "features":
        return all(one.features[key] == other.features[key] for key in one.features.keys() & other.features.keys())
    return bool(getattr(one, name) == getattr(other, name))


_Single = Annotated[
    int, BeforeValidator(lambda value: value[0] if isinstance(value, list) and len(value) == 1 else value), Field(gt=0)
]


class _Block(BaseModel):
    filters: int = Field(gt=0)
    kernel_size: _Single
    repeat: int = Field(gt=0, le=1000)
    stride: _Single = 1
    dilation: _Single = 1
    residual: bool
    residual_dense: bool = False


class _Encoder(BaseModel):
    in_feats: int = Field(gt=0)
    frame_splicing: int = Field(1, gt=0)
    activation: Literal["relu", "selu", "hardtanh"]
    use_conv_masks: bool = False
    blocks: list[_Block] = Field(min_length=1, max_length=1000)


class _Jasper(BaseModel):
    encoder: _Encoder


class _Input(BaseModel):
    filterbank_features: dict[str, Any] = {}


class _Document(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    labels: list[str] = Field(min_length=1)
    jasper: _Jasper
    input_val: _Input = _Input()


def _parse(raw: bytes, name: str) -> Config:
    is_v1 = name.lower().endswith(".toml")
    body = translate(read_toml(raw, name), name)[0] if is_v1 else lower_case(load_yaml(raw, name), name)
    try:
        document = _Document.model_validate(body)
    except ValidationError as error:
        problems = (
            f"{'.'.join(map(str, item['loc'])) or 'the file'}: {item['msg'].lower()}." for item in error.errors()
        )
        raise InputError(listed(f"{name} is not a valid Jasper config", problems)) from None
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
    features = document.input_val.filterbank_features
    return Config(architecture, encoder.activation, encoder.use_conv_masks, tuple(document.labels), features)
