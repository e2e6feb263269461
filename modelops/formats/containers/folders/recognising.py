"""Telling whether a folder is one model, and what each of its files is."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from typing import Any

from modelops.base.errors import InputError
from modelops.base.text import some
from modelops.formats.containers.container import has_checkpoint_suffix
from modelops.formats.containers.folders.networks import (
    ADAPTER,
    SHARD,
    STEMS,
    Naming,
    NetworkFiles,
    loaded_entry,
    read_json,
)
from modelops.storage.files import Files

CHECKPOINT = "checkpoint"
"""The kind of an MLflow model that keeps one checkpoint of any shape."""
_CONFIG, _ADAPTER_CONFIG = "config.json", "adapter_config.json"
_MLFLOWS_OWN = re.compile(r"(code|components)/.*|python_model\.pkl|(.*/)?\..*")
_OTHER_WEIGHTS = re.compile(
    r"(.*/)?((checkpoint-[0-9]+|pytorch_model_fsdp_[0-9]+|onnx|openvino|coreml|model[^/]*\.mlpackage)/.*"
    r"|pytorch_model_fsdp(_[0-9]+)?\.bin|consolidated[^/]*\.(pth|safetensors)(\.index\.json)?"
    r"|openvino_[^/]*\.(bin|xml)|(tf|flax|diffusion_flax|rust)_model[^/]*|[^/]*\.(gguf|tflite)"
    r"|model[^/]*\.(onnx|onnx_data|onnx\.data|mlmodel|ot|h5|msgpack))"
)
"""Files that hold the same network for another runtime, or from earlier in its training."""


def listed_parts(listing: object) -> dict[str, str]:
    """The class of each part, by its folder, that a parsed model_index.json or modules.json lists."""
    if isinstance(listing, dict):
        parts = {name: item for name, item in listing.items() if isinstance(item, list) and not name.startswith("_")}
        return {name: item[1] for name, item in parts.items() if len(item) == 2 and all(type(x) is str for x in item)}
    modules = [module for module in listing if isinstance(module, dict)] if isinstance(listing, list) else []
    return {str(module.get("path", "")): str(module.get("type", "")) for module in modules}


_Found = tuple[str, str, list[NetworkFiles]]


def held_by_mlflow(files: Files, flavours: Sequence[str], entry: str | None) -> _Found | None:
    """The one model folder in an MLflow model, or else its one checkpoint."""
    paths = [path for path in files.paths if not _MLFLOWS_OWN.fullmatch(path)]
    models: list[_Found] = []
    for folder in sorted({posixpath.dirname(path) for path in paths}, key=lambda folder: (folder.count("/"), folder)):
        if not any(folder.startswith(f"{root}/") for _, root, _ in models) and (
            found := model_at(files, folder, entry)
        ):
            models.append(found)
    if "pytorch" in flavours:
        paths = (
            sorted({"data/model.pth", "data/model.pt2"}.intersection(paths))[-1:] or paths
        )  # MLflow takes .pth first
    lone = [path for path in paths if has_checkpoint_suffix(path) and entry in (None, path)]
    if models or len(lone) != 1:
        return models[0] if len(models) == 1 else None
    return CHECKPOINT, posixpath.dirname(lone[0]), [NetworkFiles("model", lone[0], None)]


def model_at(files: Files, root: str, entry: str | None) -> _Found | None:
    def has(name: str, folder: str = root) -> bool:
        return posixpath.join(folder, name) in files.sizes

    below = sorted({posixpath.dirname(path) for path in files.paths if path.startswith(f"{root}/" if root else "")})
    if has("model_index.json"):
        index = _read(files, root, "model_index.json", dict)
        kind, folders = "diffusers", [folder for name in index if (folder := posixpath.join(root, name)) in below]
    elif has("modules.json"):
        listed = listed_parts(_read(files, root, "modules.json", list))
        within = tuple(f"{posixpath.join(root, path)}/" for path in listed if path)
        kind, folders = (
            "sentence-transformers",
            [name for name in below if name == root or f"{name}/".startswith(within)],
        )
    elif has(_CONFIG):
        kind, folders = (
            "diffusers"
            if any(path.startswith(posixpath.join(root, "diffusion_")) for path in files.paths)
            else "transformers",
            [root],
        )
    elif has(_ADAPTER_CONFIG):
        kind, folders = (
            "peft",
            [name for name in below if has(_ADAPTER_CONFIG, name) and not _OTHER_WEIGHTS.fullmatch(f"{name}/")],
        )
    else:
        kind, folders = "shards", [root]
    networks = [network for folder in folders for network in _networks_in(files, root, folder, kind, entry)]
    if kind == "shards":
        # Without a config, only an index says that files belong together.
        networks = [network for network in networks if network.is_sharded]
    return (kind, root, networks) if networks else None


def _networks_in(files: Files, root: str, folder: str, kind: str, entry: str | None) -> Iterator[NetworkFiles]:
    names = [posixpath.basename(path) for path in files.paths if posixpath.dirname(path) == folder]
    config = _read(files, folder, _CONFIG, dict) if _CONFIG in names else {}
    shown, key = files.location(folder) if folder else files.root, posixpath.relpath(folder or ".", root or ".")
    chosen = posixpath.basename(entry) if entry and posixpath.dirname(entry) == folder else None
    if chosen is None and isinstance(named := config.get("transformers_weights"), str):
        if named not in names:
            raise InputError(f"{shown}/{_CONFIG} says that the weights are in {named}, which is not there.")
        chosen = named
    is_adapter = chosen is not None and chosen.startswith(ADAPTER)
    base = (None if is_adapter else chosen) or loaded_entry(names, STEMS.keys() - {ADAPTER}, shown)
    adapter = chosen if is_adapter else loaded_entry(names, [ADAPTER], shown) if _ADAPTER_CONFIG in names else None
    if base is None and (shards := list(filter(SHARD.fullmatch, names))):
        raise InputError(f"{shown} has shards but no index: {some(shards, 3)}.", "copy the whole folder.")
    if base is None and adapter is None and kind == "diffusers" and config and folder != root:
        raise InputError(f"{shown} has a config, but no weights that modelops reads.", "copy the whole folder.")
    name = "model" if key == "." else key
    if base is not None:
        naming = Naming.of(base) or Naming("model", None, ".safetensors" in base)
        # sentence-transformers never looks for shards of its small modules, just as none are looked for with adapters.
        can_be_sharded = kind != "sentence-transformers" or "model_type" in config
        yield NetworkFiles(name, posixpath.join(folder, base), naming, can_be_sharded)
    if adapter is not None:
        yield NetworkFiles(
            name if base is None else f"{name}.adapter", posixpath.join(folder, adapter), Naming.of(adapter)
        )


def _read(files: Files, folder: str, name: str, kind: type) -> Any:
    found = read_json(files, path := posixpath.join(folder, name))
    if not isinstance(found, kind):
        raise InputError(f"{files.location(path)} does not hold a JSON {'list' if kind is list else 'object'}.")
    return found


def config_of(network: NetworkFiles) -> str:
    return posixpath.join(
        network.folder, _ADAPTER_CONFIG if network.naming and network.naming.stem == ADAPTER else _CONFIG
    )


def is_stale(path: str, files: Files, kind: str, root: str, networks: Sequence[NetworkFiles]) -> bool:
    """Whether a file that the loader does not use is known to be another copy of the weights."""
    if kind == CHECKPOINT:
        return path == "data/model.pt2"  # beside a model.pth, which is the one that MLflow loads
    folder, name = posixpath.split(path)
    if root and not path.startswith(f"{root}/"):
        return False
    if _OTHER_WEIGHTS.fullmatch(path):
        return True
    if Naming.of(name) or SHARD.fullmatch(name):
        return folder == root or any(network.folder == folder for network in networks)
    # A whole pipeline in one file, even in half the precision, is far larger than a LoRA or an embedding.
    is_beside_a_pipeline = kind == "diffusers" and folder == root and name.endswith((".safetensors", ".ckpt"))
    weights = (files.sizes[file] for network in networks for file in network.weight_files)
    return is_beside_a_pipeline and 4 * files.sizes[path] >= sum(weights)
