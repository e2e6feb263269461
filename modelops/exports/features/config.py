"""The recipe's YAML file, of which an export needs seven keys."""

from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from modelops.base.errors import InputError
from modelops.base.forms import Form, Text, checked_by
from modelops.base.yaml_text import YamlMap, load_yaml, parsed


def _not_mel(value: str) -> None:
    if value.strip().lower() not in ("false", "no", "off", "0"):
        raise InputError("mel conversion is unsupported.", "set mel to false.")


def _not_waveform(value: str) -> None:
    if value.strip().lower() == "waveform":
        raise InputError("feature_type waveform is unsupported.", "the features must be matrices.")


_Path = Annotated[str, checked_by(str), AfterValidator(str.strip)]
_Setting = Annotated[int, Field(ge=0, le=1000), BeforeValidator(lambda value: str(parsed(value)))]


class Config(Form):
    vocab_file: _Path
    valid_scp_path: _Path
    valid_lab_path: _Path
    left_ctx: _Setting
    right_ctx: _Setting
    n_skip_frame: _Setting
    n_downsample: Annotated[_Setting, Field(ge=1)]
    mel: Annotated[Text, checked_by(_not_mel)] = None
    feature_type: Annotated[Text, checked_by(_not_waveform)] = None


def parse_config(raw: bytes, name: str) -> Config:
    """Parse the config, reporting every problem at once. Keys that only training uses are ignored, even if repeated."""
    if not isinstance(body := load_yaml(raw, name, repeated_keys=True, as_typed=True), YamlMap):
        raise InputError(f"{name} is not a mapping of settings.", "give the recipe's config, which has vocab_file.")
    for key, value in list(body.items()):
        if value is None or str(key).lower().replace("-", "_") not in Config.model_fields:
            del body[key]
    return Config.read(body, f"{name} cannot be used")
