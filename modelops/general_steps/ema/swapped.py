"""Detecting trainers that save the EMA weights as the model's, and the raw weights where the EMA usually is."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from modelops.base.errors import InputError, NoMatchError
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.places import Place, keys_of, name_of, opened
from modelops.checkpoint.weights import State

LEAVE_OUT = "leave use-ema out."
_PARALLEL = re.compile(r"^((module|_orig_mod)\.)+")


@dataclass(frozen=True)
class Swap:
    refusal: InputError
    entries: tuple[str, ...] = ()
    """The top-level entries that are known to have changed places. Naming one with --ema-entry is refused too."""


def find_swap(checkpoint: Checkpoint, weights: Mapping[Place, State]) -> Swap | None:
    _, tree = opened(checkpoint.tree)
    entries = {keys_of(place)[0]: state for place, state in weights.items() if len(keys_of(place)) == 1}
    if "state_dict" in entries and "current_model_state" in tree:
        refusal = _already("state_dict", "Lightning's WeightAveraging", "in current_model_state")
        return Swap(refusal, ("state_dict", "current_model_state"))
    if {"state_dict", "ema_state_dict"} <= entries.keys() and (swap := _mmengine(tree, entries["ema_state_dict"])):
        return swap
    for place, state in weights.items():
        if _has_mmcv_buffers(state):
            return Swap(_already(name_of(place), "at the end of an epoch, mmcv's EMAHook", "in the ema_* buffers"))
    return None


def _already(holder: str, trainer: str, raw: str) -> InputError:
    return NoMatchError(
        f"{holder} already holds the average: {trainer} saves it there, and the raw weights {raw}.", LEAVE_OUT
    )


def _mmengine(tree: State, other: State) -> Swap | None:
    _, meta = opened(tree.get("meta"))
    is_signed = "message_hub" in tree or (isinstance(meta, Mapping) and "mmengine_version" in meta)
    has_counter = any(key.rpartition(".")[2] == "steps" for key in other)
    if is_signed and has_counter:
        return Swap(_already("state_dict", "mmengine's EMAHook", "in ema_state_dict"), ("state_dict", "ema_state_dict"))
    if is_signed or (has_counter and all(key == "steps" or key.startswith("module.") for key in other)):
        doubt = InputError(
            "if mmengine's EMAHook saved this, as it seems, state_dict already holds the average and ema_state_dict "
            "the raw weights. Other code saves them the other way round.",
            "leave use-ema out or, if you know that ema_state_dict is the average, add --ema-entry ema_state_dict.",
        )
        return Swap(doubt)
    return None


def _has_mmcv_buffers(state: State) -> bool:
    """Whether the state dict has mmcv's EMA buffers, which are named like `ema_head_bias` for `head.bias`."""
    keys = [_PARALLEL.sub("", key) for key in state]
    buffers = {key for key in keys if key.startswith("ema_") and "." not in key}
    expected = {f"ema_{key.replace('.', '_')}" for key in keys if "." in key}
    return 2 * len(buffers & expected) > len(buffers)
