"""The recipe's YAML file, of which an export needs seven keys."""

import re
from dataclasses import dataclass, fields

from modelops.base.errors import InputError, listed
from modelops.base.yaml_text import YamlMap, load_yaml

_MAX_SETTING = 1000


@dataclass(frozen=True)
class Config:
    vocab_file: str
    valid_scp_path: str
    valid_lab_path: str
    left_ctx: int
    right_ctx: int
    n_skip_frame: int
    n_downsample: int


def parse_config(raw: bytes, name: str) -> Config:
    """Parse the config, reporting every problem at once. Keys that only training uses are ignored, even if repeated."""
    body = load_yaml(raw, name, repeated_keys=True, as_typed=True)
    needed = {field.name: field.type for field in fields(Config)}
    if not isinstance(body, YamlMap):
        raise InputError(f"{name} is not a mapping of settings.", f"it needs the keys {', '.join(needed)}.")
    known = [*needed, "mel", "feature_type"]
    for key in [key for key in body if str(key).lower().replace("-", "_") not in known]:
        del body[key]
    spelled_twice: list[InputError] = []
    body = body.with_known_keys(known, spelled_twice)
    problems = [error.message for error in spelled_twice]
    if str(body.parsed("mel") or "false").strip().lower() not in ("false", "no", "off", "0"):
        problems.append(f"{body.where('mel')}: mel conversion is unsupported; set mel to false.")
    if str(body.get("feature_type")).strip().lower() == "waveform":
        problems.append(f"{body.where('feature_type')}: feature_type waveform is unsupported; it must be matrices.")
    values: dict[str, str | int] = {}
    for key, kind in needed.items():
        value = body.get(key) if kind is str else body.parsed(key)
        text = str(value).strip() if isinstance(value, str) or type(value) in (int, float) else ""
        least = int(key == "n_downsample")
        if value is None:
            problems.append(f"{key} is missing.")
        elif kind is str and text:
            values[key] = text
        elif re.fullmatch(r"\+?[0-9]{1,9}(\.0*)?", text) and least <= float(text) <= _MAX_SETTING:
            values[key] = int(float(text))
        else:
            wanted = "a path" if kind is str else f"a whole number from {least} to {_MAX_SETTING:,}"
            problems.append(f"{body.where(key)}: {key} must be {wanted}, not {value!r:.60}.")
    if problems:
        raise InputError(listed(f"{name} cannot be used", problems))
    return Config(**values)  # type: ignore[arg-type]
