"""Recognising a file that holds only a piece of a model: a shard, or one rank's share of a distributed save."""

import json
import math
import posixpath
import re
import shlex
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from modelops.base import limits
from modelops.base.errors import InputError, UnsupportedError
from modelops.base.text import some
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.inert import Object
from modelops.formats.containers.folders.networks import Naming
from modelops.storage.files import Files
from modelops.storage.location import Location
from modelops.tensors.tensor import Tensor

_MAX_INDEX_BYTES = 256 * limits.MIB
_INDEX = re.compile(r"(.*\.)?index(\.[^./]+)?\.json")
_NUMBERED = re.compile(r".*-\d{5}-of-0*([2-9]|[1-9]\d+)\.[^/]+")
_DISTRIBUTED_INDEX = re.compile(r"(__\d+)?\.metadata")
_ZERO_RANK = re.compile(r"(\w+_)?zero_pp_rank_\d+_mp_rank_\d+_(model|optim)_states\.pt")
_PIECE_FILE = re.compile(r"(sharded/)?shard-\d+-model-\d+-of-\d+\.safetensors")
_ZERO_PARTITIONS = ("fp32_flat_groups", "single_partition_of_fp32_groups")
_JOIN_SHARDS = "load the whole model with its own library, and save it as one file."
_GIVE_FOLDER = "give modelops the folder that holds the index and all its shards."
_JOIN_DISTRIBUTED = "give modelops the folder that holds the .metadata and every rank's .distcp files."
_JOIN_ZERO = "gather the weights with the zero_to_fp32.py that DeepSpeed saves with a checkpoint, and use its output."


def pieces_among(files: Files) -> dict[str, UnsupportedError]:
    """Return an error, by path, for each file that is only a piece of a model, going by its name or a nearby index."""
    found = {}
    may_be_distributed = not files.is_folder or any(path.endswith(".distcp") for path in files.paths)
    for path in files.paths:
        name, label = posixpath.basename(path), f"{files.root}/{path}" if files.is_folder else files.root
        if name.endswith(".distcp"):
            message = f"{label} is one rank's shard of a torch distributed checkpoint, not a whole model."
            found[path] = UnsupportedError(message, _JOIN_DISTRIBUTED)
        elif may_be_distributed and _DISTRIBUTED_INDEX.fullmatch(name):
            message = f"{label} is the index of a torch distributed checkpoint, whose shards are the .distcp files."
            found[path] = UnsupportedError(message, _JOIN_DISTRIBUTED)
        elif _ZERO_RANK.fullmatch(name):
            message = f"{label} is one rank's shard of a DeepSpeed ZeRO checkpoint, not a whole model."
            found[path] = UnsupportedError(message, _JOIN_ZERO)
    for index, shards in _shards_by_index(files):
        for path in shards.intersection(files.paths):
            message = (
                f"{posixpath.basename(path)} is one of {len(shards)} shards that {index} lists, not a whole model."
            )
            found[path] = UnsupportedError(message, _GIVE_FOLDER if Naming.of(index.name) else _JOIN_SHARDS)
    if not files.is_folder and is_named_as_a_shard(files.root.name) and files.root.beside(_INDEX) is None:
        message = f"{files.root} is named as one shard of several, so it is not a whole model."
        found[files.root.name] = UnsupportedError(message, _JOIN_SHARDS)
    return dict(sorted(found.items()))


def refuse_folder_of_pieces(paths: Collection[str], label: str) -> None:
    """Raise `UnsupportedError` if the folder `label`, with these relative paths, has pieces that we cannot join."""
    depth = 1 if "latest" in paths else 0
    if zero := [path for path in paths if _ZERO_RANK.fullmatch(posixpath.basename(path)) and path.count("/") <= depth]:
        where = "that folder" if "/" in zero[0] else "the folder above, adding `--tag` with this folder's name"
        # Below stage 3, and without model parallelism, one file has the whole weights in the training type.
        whole = [path for path in paths if re.fullmatch(r"(.*/)?mp_rank_\d+_model_states\.pt", path)]
        other = (
            f" Or pick its weights without the optimizer with --file: {shlex.quote(whole[0])}."
            if len(whole) == 1
            else ""
        )
        raise UnsupportedError(
            f"{label} is a DeepSpeed ZeRO checkpoint ({some(zero, 2)}), which modelops does not read.",
            f"join it with the script that DeepSpeed saved: run `python zero_to_fp32.py . OUTPUT` in {where}.{other}",
        )
    # A save that also joins its pieces leaves them in `sharded`, below the whole model.
    is_joined = any(re.fullmatch(r"model[^/]*\.safetensors", path) for path in paths)
    if pieces := [path for path in paths if _PIECE_FILE.fullmatch(path) and not ("/" in path and is_joined)]:
        raise UnsupportedError(
            f"{label} holds pieces of tensors from torch's HuggingFaceStorageWriter ({some(pieces, 2)}), not shards.",
            "fill the model's state dict with torch.distributed.checkpoint.load(state, "
            "storage_reader=HuggingFaceStorageReader(FOLDER)), and save that with torch.save.",
        )


def is_named_as_a_shard(path: str) -> bool:
    return _NUMBERED.fullmatch(path) is not None


def _shards_by_index(files: Files) -> Iterator[tuple[Location, set[str]]]:
    """Each index of more than one file, with the paths that it lists."""
    if files.is_folder:
        indexes = {path: files.location(path) for path in files.paths if _INDEX.fullmatch(posixpath.basename(path))}
    else:
        indexes = {place.name: place for place in files.root.beside(_INDEX) or ()}
    for path, index in indexes.items():
        try:
            names = set(json.loads(index.read_bytes(_MAX_INDEX_BYTES))["weight_map"].values())
            shards = {posixpath.normpath(posixpath.join(posixpath.dirname(path), name)) for name in names}
        except (InputError, ValueError, TypeError, KeyError, AttributeError, RecursionError):
            continue  # some other kind of index
        if len(shards) > 1:
            yield index, shards


def require_values(checkpoint: Checkpoint, label: str) -> None:
    """Refuse one rank's file from DeepSpeed ZeRO, which holds placeholders for weights or a slice of their values."""
    if placeholders := [*_smaller_than_declared(checkpoint)] or [*_emptied_weights(checkpoint)]:
        raise UnsupportedError(
            f"{label} holds DeepSpeed ZeRO-3 placeholders instead of weights: {some(placeholders, 3)}. "
            "The values are in the ranks' optimizer files.",
            _JOIN_ZERO,
        )
    optimizer = checkpoint.get("optimizer_state_dict")
    is_partition = isinstance(optimizer, Mapping) and any(key in optimizer for key in _ZERO_PARTITIONS)
    if is_partition and not checkpoint.anatomy.networks:
        raise UnsupportedError(f"{label} is one rank's shard of a DeepSpeed ZeRO optimizer, not a model.", _JOIN_ZERO)


def _smaller_than_declared(checkpoint: Checkpoint) -> Iterator[str]:
    weights, groups = checkpoint.get("module"), checkpoint.get("param_shapes")
    if not isinstance(weights, Mapping):
        return
    for shapes in [*(groups if isinstance(groups, list) else [groups]), checkpoint.get("frozen_param_shapes")]:
        for name, shape in shapes.items() if isinstance(shapes, Mapping) else ():
            tensor = weights.get(name)
            if isinstance(tensor, Tensor) and tensor.numel <= 1 and tensor.numel < _element_count(shape):
                yield name


def _element_count(shape: Any) -> int:
    lengths = shape.args[0] if isinstance(shape, Object) and shape.args else shape  # a torch.Size
    is_shape = isinstance(lengths, tuple | list) and len(lengths) <= limits.MAX_DIMENSIONS
    return math.prod(lengths) if is_shape and all(isinstance(length, int) for length in lengths) else 0


def _emptied_weights(checkpoint: Checkpoint) -> Iterator[str]:
    """Yield the emptied weights of a state dict that other code saved under ZeRO-3.

    Such a file declares no shapes, and only its smallest parameters still have values.
    """
    for network in checkpoint.anatomy.networks.values():
        weights = {key: tensor for key, tensor in network.tensors.items() if key.endswith("weight")}
        emptied = [key for key, tensor in weights.items() if tensor.shape == (0,) and tensor.dtype.is_floating]
        if len(emptied) > sum(len(tensor.shape) > 1 for tensor in weights.values()):
            yield from emptied
