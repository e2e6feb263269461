"""v1's TOML config, translated to the structure of v2's YAML."""

import datetime
import tomllib
from collections.abc import Mapping
from typing import Any

from modelops.base.bounds import parse_bounded
from modelops.base.errors import InputError
from modelops.base.text import decode_text, some

_BLOCK = {"kernel": "kernel_size"} | {
    key: key for key in ("filters", "repeat", "stride", "dilation", "dropout", "residual", "residual_dense")
}
_DATASET = ("sample_rate", "max_duration", "normalize_transcripts", "trim_silence")
_FEATURES = {"features": "n_filt", "pad_to": "pad_align"} | {
    key: key
    for key in (
        "sample_rate",
        "max_duration",
        "normalize",
        "window",
        "window_size",
        "window_stride",
        "n_fft",
        "dither",
        "frame_splicing",
    )
}
# The cutout settings, with v1's default for each.
_CUTOUTS = {
    "cutout_x_regions": 0,
    "cutout_y_regions": 0,
    "cutout_x_width": 10,
    "cutout_y_width": 10,
    "cutout_rect_regions": 0,
    "cutout_rect_freq": 20,
    "cutout_rect_time": 5,
}
_LISTS = ("kernel_size", "stride", "dilation")
_WORDS = ("activation", "init_mode", "normalize", "window", "feat_type")
_V1_ALWAYS = {"normalize_transcripts": True, "trim_silence": False}
"""What v1 did, whatever its config said. v2 obeys these settings."""


def read_toml(raw: bytes, name: str) -> dict[str, Any]:
    text = decode_text(raw, name)
    try:
        table: dict[str, Any] = lower_case(parse_bounded(tomllib.loads, text, name), name)
    except ValueError as error:
        raise InputError(f"{name} is not valid TOML: {error}.") from None
    return table


def feature_type(toml: Mapping[str, Any]) -> Any:
    """Return the `feat_type` that v1 evaluates with. v2 has no such setting, so `translate` leaves it out."""
    return toml.get("input_eval", toml["input"]).get("feat_type", "logfbank")


def features_that_v2_lacks(toml: Mapping[str, Any]) -> list[str]:
    """List the settings that ask for anything but unspliced mel filterbanks."""
    return [
        f"{section}.{key} = {toml[section][key]!r}"
        for section in ("input", "input_eval")
        for key, usual in (("feat_type", "logfbank"), ("frame_splicing", 1))
        if toml.get(section, {}).get(key, usual) != usual
    ]


def translate(toml: Mapping[str, Any], name: str) -> tuple[dict[str, Any], list[str]]:
    """The v2 config, and warnings about what does not carry over exactly."""
    try:
        return _translate(toml, name)
    except KeyError as error:
        raise InputError(f"{name} is not a complete Jasper config: it has no {error}.") from None
    except (TypeError, AttributeError, IndexError, ValueError, OverflowError):
        raise InputError(
            f"{name} is not laid out as a Jasper v1 config.", "it needs [[jasper]] blocks, [input] and [labels]."
        ) from None


def _translate(toml: Mapping[str, Any], name: str) -> tuple[dict[str, Any], list[str]]:
    encoder, train = toml.get("encoder", {}), toml["input"]
    left = [
        key for key in toml if key not in ("model", "labels", "encoder", "jasper", "input", "input_eval", "init_mode")
    ]
    left += [f"encoder.{key}" for key in encoder if key not in ("activation", "convmask", "init_mode")]
    left += [f"jasper.{key}" for block in toml["jasper"] for key in block if key not in _BLOCK]
    blocks = [_block(block) for block in toml["jasper"]]
    init = toml.get("init_mode", encoder.get("init_mode", "xavier_uniform"))
    config = {
        "name": toml.get("model", "Jasper"),
        "labels": toml["labels"]["labels"],
        "jasper": {
            "encoder": {
                "in_feats": train["features"],
                "frame_splicing": train.get("frame_splicing", 1),
                "activation": encoder["activation"],
                "use_conv_masks": encoder.get("convmask", False),
                "init": init,
                "blocks": blocks,
            },
            "decoder": {"in_feats": blocks[-1]["filters"], "init": init},
        },
    }
    warnings = []
    for old, new in (("input_eval", "input_val"), ("input", "input_train")):
        section = toml.get(old, train)
        ignored = {key: value for key, value in _V1_ALWAYS.items() if section.get(key, value) != value}
        config[new], unused = _input(section | ignored)
        left += [f"{old}.{key}" for key in unused]
        warnings += [f"v1 ignored {key} in {name}, so it is {str(ignored[key]).lower()} for v2." for key in ignored]
    if left:
        warnings.append(f"v2 has no place for {some(dict.fromkeys(left), 8)} of {name}.")
    return config, list(dict.fromkeys(warnings))


def _block(block: Mapping[str, Any]) -> dict[str, Any]:
    renamed = {_BLOCK[key]: value for key, value in block.items() if key in _BLOCK}
    return {key: [value] if key in _LISTS and isinstance(value, int) else value for key, value in renamed.items()}


def _input(section: Mapping[str, Any]) -> tuple[dict[str, Any], list[str]]:
    dataset = {key: value for key, value in section.items() if key in _DATASET}
    features = {_FEATURES[key]: value for key, value in section.items() if key in _FEATURES}
    if "speed_perturbation" in section:
        dataset["ignore_offline_speed_perturbation"] = not section["speed_perturbation"]

    def cutout(key: str) -> int:
        return int(section.get(f"cutout_{key}", _CUTOUTS[f"cutout_{key}"]))

    # v1's masks have fixed sizes, where v2 draws each from a range.
    if cutout("x_regions") or cutout("y_regions"):
        counts = {"freq_masks": cutout("x_regions"), "time_masks": cutout("y_regions")}
        features["spec_augment"] = counts | _fixed(cutout("x_width"), cutout("y_width"))
    if cutout("rect_regions"):
        features["cutout_augment"] = {"masks": cutout("rect_regions")} | _fixed(
            cutout("rect_freq"), cutout("rect_time")
        )
    known = (*_DATASET, *_FEATURES, *_CUTOUTS, "speed_perturbation", "feat_type")
    unused = [key for key in section if key not in known]
    if not isinstance(features.get("pad_align", 0), int):
        # v1 also takes "max", and v2 only a number.
        unused.append(f"pad_to = {features.pop('pad_align')!r}")
    return {"audio_dataset": dataset, "filterbank_features": features}, unused


def _fixed(bands: int, frames: int) -> dict[str, int]:
    return {"min_freq": bands, "max_freq": bands, "min_time": frames, "max_time": frames}


def lower_case(value: Any, name: str) -> Any:
    """A config with its keys, and the values that are fixed words, in lower case."""
    if isinstance(value, list):
        return [lower_case(item, name) for item in value]
    if isinstance(value, datetime.time):  # TOML has times of day, and YAML has none
        return value.isoformat()
    if not isinstance(value, dict):
        return value
    result: dict[str, Any] = {}
    for written, item in value.items():
        if (key := str(written).lower()) in result:
            raise InputError(f"{name} gives '{key}' twice, in different letter case.")
        result[key] = item.lower() if key in _WORDS and isinstance(item, str) else lower_case(item, name)
    return result
