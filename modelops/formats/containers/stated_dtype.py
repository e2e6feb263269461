"""Keeping the weights' type right in the files that state it: a model folder's configs and its MLmodel."""

import re
from typing import Any

from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.config import Config, dump_json, parse_json
from modelops.checkpoint.tree import path_of
from modelops.formats.containers.mlmodel import MLMODEL, dump_mlmodel, parse_mlmodel

_FLOAT_TYPE = re.compile(r"(torch\.)?(float64|float32|float16|bfloat16)")


def typed_sidecars(checkpoint: Checkpoint) -> list[str]:
    """List the sidecars that may state the weights' dtype. A library converts the weights to that dtype on loading."""
    return [*checkpoint.configs, MLMODEL] if checkpoint.configs else []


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


def without_dtype(config: Config) -> Config:
    """The config without what a cast changes in it."""
    kept = {key: item for key, item in config.items() if key not in ("dtype", "torch_dtype")}
    return {key: without_dtype(item) if isinstance(item, dict) else item for key, item in kept.items()}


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
