"""The step from v1 to v2."""

from collections.abc import Iterator, Mapping
from pathlib import PurePosixPath
from typing import Any

from pydantic import Field

from modelops.base.errors import CheckError, listed
from modelops.base.yaml_text import dump_yaml, load_yaml
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.findings import Check, Note, warning
from modelops.checkpoint.state_dicts import rename_keys
from modelops.engine.step import Effects, Params, step
from modelops.families.jasper.architecture import read_architecture
from modelops.families.jasper.config import config_files, read_config
from modelops.families.jasper.keys import FRONT_END, RENAMES, TWIN, unwrapped, v2_name, weight_dicts
from modelops.families.jasper.v1_config import features_that_v2_lacks, lower_case, read_toml, translate
from modelops.tensors.tensor import Tensor

_EFFECTS = Effects(
    renames=("*module.*", *(f"*{prefix}*" for prefix in RENAMES)),
    drops=(f"*{FRONT_END}*", f"*{TWIN}*", "amp", "amp/*", "ema_state_dict", "scaler"),
    adds=("ema_state_dict/*", "scaler/*", "sidecar:*.yaml"),
)
_IGNORES_SPEEDS = "ignore_offline_speed_perturbation"


class ToV2(Params):
    init_ema: bool = Field(True, description="Fill missing EMA weights from the plain ones.")


@step("jasper-v1-to-v2", revision=3, effects=_EFFECTS, accepts="jasper:v1", to="jasper:v2")
def jasper_v1_to_v2(checkpoint: Checkpoint, params: ToV2) -> Checkpoint:
    """Give Jasper's weights their v2 names, ready to resume training in v2.

    No value changes. The optimizer is kept as it is, `scaler` is built from `amp`, and a TOML config
    is also written as YAML.
    """
    states = {entry: _renamed(state) for entry, state in weight_dicts(checkpoint).items()}
    result = checkpoint.with_entries(states)
    if params.init_ema and list(states) == ["state_dict"] and not checkpoint.get("ema_state_dict"):
        result = result.with_entries({"ema_state_dict": states["state_dict"]}).with_warning(
            "There were no EMA weights, so ema_state_dict now shares the plain ones. --no-init-ema leaves it out."
        )
    if None not in states:
        result = _with_scaler(result)
    result = _with_yaml_config(result)
    if problems := list(_other_features(checkpoint)):
        hint = "Give the config that the weights were trained with, or convert without one."
        check = Check.of("v2 computes the audio features of the training", problems, id="config", hint=hint)
        result = result.with_findings(check)
    return result.with_findings(*_training_warnings(result))


def _renamed(state: Mapping[str, Any]) -> dict[str, Any]:
    renamed = rename_keys(state, v2_name)
    orphans = []
    for key, tensor in state.items():
        first_name = unwrapped(unwrapped(key).removeprefix(TWIN))
        if unwrapped(key).startswith(TWIN) and not first_name.startswith(FRONT_END):
            if not isinstance(twin := renamed.get(v2_name(first_name) or ""), Tensor):
                orphans.append(f"{key} has no twin")
            elif not isinstance(tensor, Tensor) or not tensor.equals(twin):
                orphans.append(f"{key} differs from its twin")
    if orphans:
        raise CheckError(listed(f"dropping {TWIN}* would lose weights", orphans, 5))
    read_architecture(renamed)  # raises an error that names what is missing; the runner could only say "not v2"
    return renamed


def _other_features(checkpoint: Checkpoint) -> Iterator[str]:
    """Yield the signs that v2 would feed the network other features than it was trained on.

    The front end's buffers, which are dropped, are the only evidence of the training's audio settings.
    """
    if (config := read_config(checkpoint.sidecars)) is None:
        return
    for file in config_files(checkpoint.sidecars, (".toml",)):
        for setting in features_that_v2_lacks(read_toml(checkpoint.sidecars[file], file)):
            yield f"{file} has {setting}, but v2 computes only unspliced mel filterbanks"
    state = {unwrapped(key): item for key, item in next(iter(weight_dicts(checkpoint).values())).items()}
    n_fft, rate, seconds = (config.features.get(key) for key in ("n_fft", "sample_rate", "window_size"))
    sizes = {"fb": n_fft // 2 + 1} if isinstance(n_fft, int) else {}
    if isinstance(rate, int) and isinstance(seconds, float) and 0 < rate < 1e6 and 0 < seconds < 1e3:
        sizes["window"] = int(rate * seconds)
    for name, size in sizes.items():
        buffer = state.get(key := f"{FRONT_END}featurizer.{name}")
        if isinstance(buffer, Tensor) and buffer.shape[-1:] != (size,):
            yield f"{key} has shape {list(buffer.shape)}, but the config implies a length of {size}"


def _training_warnings(result: Checkpoint) -> Iterator[Note]:
    """Warn about the two v1 settings that stop v2's training script: speed perturbation, and no masking."""
    if (config := read_config(result.sidecars)) is None:
        return
    for name in config_files(result.sidecars, (".yaml", ".yml")):
        body = lower_case(load_yaml(result.sidecars[name], name), name)
        datasets = ((body.get(section) or {}).get("audio_dataset") for section in ("input_train", "input_val"))
        if any(isinstance(item, dict) and item.get(_IGNORES_SPEEDS) is False for item in datasets):
            yield warning(
                f"{name} has {_IGNORES_SPEEDS}: false, which is v1's speed_perturbation = true. v2's default DALI "
                "loader rejects that, so train with --dali_device none."
            )
    if not config.masking:
        yield warning(
            "This model is unmasked (convmask in v1, use_conv_masks in v2). v2 loads and runs it, but its train.py "
            "cannot train it. Turning masking on would change the model's outputs."
        )


def _with_scaler(checkpoint: Checkpoint) -> Checkpoint:
    """Replace `amp` with the gradient scaler that v2 needs to resume with mixed precision, and otherwise ignores."""
    amp = checkpoint.get("amp")
    checkpoint = checkpoint.without_entries("amp")
    if checkpoint.get("scaler") or (checkpoint.get("optimizer") is None and not amp):
        return checkpoint
    old = amp.get("loss_scaler0") if isinstance(amp, Mapping) else None
    old = old if isinstance(old, Mapping) else {}
    try:
        scale, unskipped = float(old.get("loss_scale", 65536.0)), int(old.get("unskipped", 0))
    except (TypeError, ValueError, OverflowError):
        raise CheckError("the loss_scale and unskipped in amp/loss_scaler0 are not numbers.") from None
    scaler = {
        "scale": scale,
        "growth_factor": 2.0,
        "backoff_factor": 0.5,
        "growth_interval": 2000,
        "_growth_tracker": unskipped,
    }
    return checkpoint.with_entries({"scaler": scaler})


def _with_yaml_config(checkpoint: Checkpoint) -> Checkpoint:
    sidecars = checkpoint.sidecars
    tomls = config_files(sidecars, (".toml",))
    if not tomls or config_files(sidecars, (".yaml", ".yml")):
        return checkpoint
    read_config(sidecars)  # refuses a faulty config before anything is made from it
    config, warnings = translate(read_toml(sidecars[tomls[0]], tomls[0]), tomls[0])
    for text in warnings:
        checkpoint = checkpoint.with_warning(text)
    stem = PurePosixPath(tomls[0]).stem
    return checkpoint.with_sidecar(
        f"{stem}.v2.yaml" if f"{stem}.yaml" in sidecars else f"{stem}.yaml", dump_yaml(config)
    )
