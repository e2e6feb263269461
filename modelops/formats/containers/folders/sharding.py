"""Which file each tensor of a network goes to."""

import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from modelops.base.errors import InputError
from modelops.checkpoint.tree import path_of
from modelops.engine.ledger import main_origin
from modelops.formats.containers.folders.networks import Network
from modelops.tensors.data import Data
from modelops.tensors.tensor import Tensor

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}


@dataclass(frozen=True)
class Repack:
    """The requested changes to how a result is stored: `--as` and `--max-shard-size`."""

    format: str | None = None
    max_shard_bytes: int | None = None


def parse_size(size: str | int) -> int:
    """Parse a number of bytes, or text such as `2GB`. `GB` and the like are decimal, and `GiB` and the like binary."""
    found = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]{1,9})?) *([kmgt]i?|)b?", str(size).strip().lower())
    if found is None or (count := int(float(found[1]) * _UNITS[found[2]])) < 1:
        raise InputError(f"--max-shard-size {size!r} is not a size.", "write it like 2GB, 500MB or 30kB.")
    return count


def plan_network(old: Network, place: tuple[str, ...], state: Mapping[str, Any], repack: Repack) -> Network:
    """Plan the files that will hold `state`. Without a new size limit, each tensor stays in its original shard."""
    assert old.naming is not None
    naming = replace(old.naming, is_safetensors=repack.format == "safetensors") if repack.format else old.naming
    if repack.max_shard_bytes is not None and old.can_be_sharded:
        groups = _by_size(state, repack.max_shard_bytes, keeps_ties=not naming.is_safetensors)
    else:
        groups = _by_origin(old, place, state)
    if naming == old.naming and len(groups) == len(old.weight_files):
        entry, paths = old.entry, old.weight_files
    else:
        paths = [posixpath.join(old.folder, naming.file(number + 1, len(groups))) for number in range(len(groups))]
        entry = posixpath.join(old.folder, naming.index()) if len(groups) > 1 else paths[0]
    shards = {key: path for path, keys in zip(paths, groups, strict=True) for key in keys}
    shared = {key: value for metadata in old.metadata.values() for key, value in metadata.items()}
    is_as_before = paths == old.weight_files and repack.max_shard_bytes is None
    metadata = {path: old.metadata.get(path, {}) if is_as_before else shared for path in paths}
    return replace(old, entry=entry, naming=naming, shards=shards, metadata=metadata)


def _by_origin(old: Network, place: tuple[str, ...], state: Mapping[str, Any]) -> list[list[str]]:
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
