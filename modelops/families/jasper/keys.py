"""The names of Jasper's tensors in both versions."""

import re
from collections.abc import Mapping
from typing import Any

from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.weights import is_state

WEIGHTS = ("state_dict", "ema_state_dict")
RENAMES = {"jasper_encoder.encoder.": "encoder.layers.", "jasper_decoder.decoder_layers.": "decoder.layers."}
FRONT_END = "audio_preprocessor."
"""The key prefix of the audio front end's buffers, which v2 rebuilds from its config."""
TWIN = "acoustic_model."
"""Checkpoints from September 2019 hold every network tensor a second time under this prefix."""

_WRAPPERS = re.compile(r"^(module\.)+")
_V2_MARKS = ("encoder.layers.0.conv.0.weight", "decoder.layers.0.weight")


def unwrapped(key: str) -> str:
    """Return `key` without the `module.` prefix that DistributedDataParallel adds."""
    return _WRAPPERS.sub("", key)


def v2_name(key: str) -> str | None:
    """Return a key's name in v2, or None if v2 has no such tensor."""
    key = unwrapped(key)
    if key.startswith((FRONT_END, TWIN)):
        return None
    return next((new + key.removeprefix(old) for old, new in RENAMES.items() if key.startswith(old)), key)


def weight_dicts(checkpoint: Checkpoint) -> dict[str | None, Mapping[str, Any]]:
    """Like `Checkpoint.state_dicts`, but usable before the layout is known."""
    named: dict[str | None, Any] = {name: checkpoint.get(name) for name in WEIGHTS if is_state(checkpoint.get(name))}
    return named or ({None: checkpoint.tree} if is_state(checkpoint.tree) else {})


def is_v1(checkpoint: Checkpoint) -> bool:
    """Whether the checkpoint has Jasper weights that v2 cannot load as they are, as after a partial conversion."""
    for state in weight_dicts(checkpoint).values():
        names = set(map(unwrapped, state))
        if any(name.removeprefix(TWIN).startswith(tuple(RENAMES)) for name in names):
            return True
        if names.issuperset(_V2_MARKS) and any(v2_name(key) != key for key in state):
            return True
    return False


def is_v2(checkpoint: Checkpoint) -> bool:
    return any(all(mark in state for mark in _V2_MARKS) for state in weight_dicts(checkpoint).values())


def is_parameter(key: str) -> bool:
    return key.endswith((".weight", ".bias"))
