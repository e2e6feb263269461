"""Which file each tensor of a network goes to."""

import posixpath
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from modelops.checkpoint.tree import path_of
from modelops.engine.ledger import main_origin
from modelops.formats.containers.folders.networks import NetworkFiles
from modelops.formats.containers.output_format import OutputFormat
from modelops.tensors.data import Data
from modelops.tensors.tensor import Tensor


def plan_network(
    old: NetworkFiles, place: tuple[str, ...], state: Mapping[str, Any], wanted: OutputFormat
) -> NetworkFiles:
    """Plan the files that will hold `state`. Without a new size limit, each tensor stays in its original shard."""
    assert old.naming is not None
    naming = replace(old.naming, is_safetensors=wanted.format == "safetensors") if wanted.format else old.naming
    if wanted.max_shard_bytes is not None and old.can_be_sharded:
        groups = _by_size(state, wanted.max_shard_bytes, keeps_ties=not naming.is_safetensors)
    else:
        groups = _by_origin(old, place, state)
    if naming == old.naming and len(groups) == len(old.weight_files):
        entry, paths = old.entry, old.weight_files
    else:
        paths = [posixpath.join(old.folder, naming.file(number + 1, len(groups))) for number in range(len(groups))]
        entry = posixpath.join(old.folder, naming.index()) if len(groups) > 1 else paths[0]
    shards = {key: path for path, keys in zip(paths, groups, strict=True) for key in keys}
    shared = {key: value for metadata in old.metadata.values() for key, value in metadata.items()}
    is_as_before = paths == old.weight_files and wanted.max_shard_bytes is None
    metadata = {path: old.metadata.get(path, {}) if is_as_before else shared for path in paths}
    return replace(old, entry=entry, naming=naming, shards=shards, metadata=metadata)


def _by_origin(old: NetworkFiles, place: tuple[str, ...], state: Mapping[str, Any]) -> list[list[str]]:
    homes = {path_of(*place, key): path for key, path in old.shards.items()}
    groups: dict[str, list[str]] = {path: [] for path in old.weight_files}
    home = old.weight_files[0]
    for key, item in state.items():
        origin = main_origin(item) if isinstance(item, Tensor) else None
        # A renamed tensor stays where it was, and a new one goes with the one before it.
        home = old.shards.get(key) or homes.get(origin or "", home)
        groups[home].append(key)
    return [keys for keys in groups.values() if keys]


def _by_size(state: Mapping[str, Any], limit: int, keeps_ties: bool) -> list[list[str]]:
    """Fill shards greedily, in the state dict's order. A tensor above the limit gets a shard to itself."""
    groups: list[list[str]] = []
    homes: dict[Data, list[str]] = {}
    room = 0
    for key, tensor in state.items():
        if not (keeps_ties and tensor.data in homes):
            if not groups or tensor.nbytes > room:
                groups.append([])
                room = limit
            room -= tensor.nbytes
            homes[tensor.data] = groups[-1]
        homes[tensor.data].append(key)
    return groups
