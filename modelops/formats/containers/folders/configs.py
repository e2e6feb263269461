"""Reading and editing a model folder's configs and other non-weight files, for steps."""

import json
import posixpath
import re
from collections.abc import Mapping
from typing import Any

from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.tree import path_of
from modelops.formats.containers.folders.networks import parse_json
from modelops.formats.containers.mlmodel import MLMODEL, dump_mlmodel, parse_mlmodel

_TRAINING_FILE = re.compile(
    r"(optimizer|scheduler|scaler|rng_state|random_states)(_[0-9]+)?\.(pt|pth|bin|pkl)|global_step[0-9]+/.*"
)
_FLOAT_TYPE = re.compile(r"(torch\.)?(float64|float32|float16|bfloat16)")


def is_training_file(path: str) -> bool:
    """Whether a Trainer saved this file only to be able to resume."""
    return _TRAINING_FILE.fullmatch(path) is not None


def dump_json(value: Any, *, sort_keys: bool = False) -> bytes:
    """Serialise `value` as JSON, formatted as Hugging Face's libraries format it."""
    return (json.dumps(value, indent=2, sort_keys=sort_keys) + "\n").encode()


def configs_named(checkpoint: Checkpoint, name: str) -> dict[str, str | None]:
    """Return the items of `Checkpoint.configs` with the file name `name`.

    For a checkpoint that is not a model folder, the sidecar of that name counts as its config.
    """
    paths = checkpoint.configs or dict.fromkeys(checkpoint.sidecars)
    return {path: entry for path, entry in paths.items() if posixpath.basename(path) == name}


def model_config(checkpoint: Checkpoint, entry: str) -> tuple[str | None, dict[str, Any]]:
    """The path and the contents of the config.json that describes a top-level entry, or None and an empty dict."""
    for path, described in configs_named(checkpoint, "config.json").items():
        if described in (None, entry) and isinstance(config := parse_json(checkpoint.sidecars[path], path), dict):
            return path, config
    return None, {}


def model_class(checkpoint: Checkpoint) -> Any:
    return model_config(checkpoint, "model")[1].get("architectures")


def stated_sizes(checkpoint: Checkpoint) -> tuple[Any, Any]:
    """Return the vocabulary size and the number of labels that the model's config states."""
    config = model_config(checkpoint, "model")[1]
    text = config.get("text_config")
    tokens = config.get("vocab_size", text.get("vocab_size") if isinstance(text, dict) else None)
    return tokens, label_count(config)


def label_count(config: Mapping[str, Any]) -> Any:
    """Return the number of labels that transformers takes from a model's config."""
    labels = config.get("id2label")
    return len(labels) if isinstance(labels, dict) else config.get("num_labels", 2)


def typed_sidecars(checkpoint: Checkpoint) -> list[str]:
    """List the sidecars that may state the weights' dtype. A library converts the weights to that dtype on loading."""
    return [*checkpoint.configs, MLMODEL] if checkpoint.configs else []


def is_quantised(checkpoint: Checkpoint) -> bool:
    return any(parse_json(checkpoint.sidecars[path], path).get("quantization_config") for path in checkpoint.configs)


def with_dtype(checkpoint: Checkpoint, dtype: str, entries: set[str]) -> Checkpoint:
    """The checkpoint with `dtype` in its MLmodel, and in the configs of the top-level entries at these paths."""
    for path, entry in checkpoint.configs.items():
        config = parse_json(checkpoint.sidecars[path], path)
        if (entry is None or path_of(entry) in entries) and (edited := _retyped(config, dtype)) != config:
            checkpoint = checkpoint.with_sidecar(path, dump_json(edited))
    if checkpoint.configs and MLMODEL in checkpoint.sidecars:
        body = parse_mlmodel(checkpoint.sidecars[MLMODEL])
        flavour = body["flavors"].get("transformers")
        # For a PEFT adapter, the dtype is that of the base model, whose weights are stored elsewhere.
        if isinstance(flavour, dict) and "peft_adaptor" not in flavour:
            flavours = {**body["flavors"], "transformers": _retyped(flavour, dtype)}
            checkpoint = checkpoint.with_sidecar(MLMODEL, dump_mlmodel({**body, "flavors": flavours}))
    return checkpoint


def _retyped(config: Any, dtype: str) -> Any:
    """Set the float dtype in a config and its nested configs.

    `quantization_config` is left alone, since its dtypes do not describe these weights.
    """
    if not isinstance(config, dict):
        return config
    result = {key: item if key == "quantization_config" else _retyped(item, dtype) for key, item in config.items()}
    for key in ("dtype", "torch_dtype"):
        if found := _FLOAT_TYPE.fullmatch(str(config.get(key))):
            result[key] = (found[1] or "") + dtype
    return result
