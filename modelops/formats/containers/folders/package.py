"""Writing a result as a model folder."""

import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

from modelops.base.errors import InputError
from modelops.base.text import some
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.config import dump_json, parse_json
from modelops.checkpoint.tree import like
from modelops.formats.containers.container import (
    Arrangement,
    FileTable,
    Package,
    no_shards,
    tensor_bytes,
    with_small_files,
)
from modelops.formats.containers.folders.networks import NetworkFiles, place_of
from modelops.formats.containers.folders.sharding import plan_network
from modelops.formats.containers.output_format import OutputFormat
from modelops.formats.safetensors import tie_warnings, write_safetensors
from modelops.formats.torch.write import write_torch
from modelops.records.file_table import StoredFile
from modelops.storage.location import Location
from modelops.tensors.scanning import Observer, distinct, scan
from modelops.tensors.tensor import Tensor

_AS_ONE_FILE = "write it as one file instead, with an --output that ends in .pt."
_WEIGHTS_KEY = "transformers_weights"


@dataclass(frozen=True, kw_only=True)
class FolderPackage(Package):
    networks: Sequence[NetworkFiles]
    """The networks as they will be written."""

    @classmethod
    def of(
        cls, result: Checkpoint, networks: Sequence[NetworkFiles], wanted: OutputFormat, source: Arrangement
    ) -> Self:
        """Pack `result` in the place of `networks`, in the same kind of folder as `source`."""
        if wanted.max_shard_bytes is not None and not any(network.can_be_sharded for network in networks):
            raise no_shards()
        planned = plan_networks(result, networks, wanted)
        for old, new in zip(networks, planned, strict=True):
            result = _with_weights_named(result, old, new)
        entry = planned[0].entry
        return cls(entry=entry, kind=source.kind, flavours=source.flavours, checkpoint=result, networks=planned)

    def write(self, folder: Location, observers: Sequence[Observer]) -> tuple[FileTable, list[str]]:
        checkpoint, table, warnings = self.checkpoint, FileTable(), list[str]()
        indexes = {}
        for network in self.networks:
            state = _state_of(checkpoint, network, self.networks)
            for path, part in _by_file(network, state).items():
                table[path], said = self._write_weights(checkpoint.with_tree(part), network, folder.child(path), path)
                warnings += said
            if network.is_sharded:
                indexes[network.entry] = _index(network, state)
        scan(checkpoint.tensors().values(), "Checking", observers)
        for path, data in checkpoint.carried.items():
            with folder.child(path).create(data.size) as sink:
                for chunk in data.chunks():
                    sink.write(chunk)
            table[path] = StoredFile(data.size, data.facts().sha256)
        table = with_small_files(table, indexes, folder)
        return with_small_files(table, checkpoint.sidecars, folder), list(dict.fromkeys(warnings))

    def _write_weights(
        self, part: Checkpoint, network: NetworkFiles, file: Location, path: str
    ) -> tuple[StoredFile, list[str]]:
        state = part.tree
        with file.create(tensor_bytes(part)) as sink:
            if not (network.naming.is_safetensors if network.naming else network.format == "safetensors"):
                return write_torch(state, sink, (), part.reading.numpy_core)
            stored = write_safetensors(state, sink, network.metadata.get(path, {}))
        return stored, tie_warnings(state)


def plan_networks(checkpoint: Checkpoint, networks: Sequence[NetworkFiles], wanted: OutputFormat) -> list[NetworkFiles]:
    """The networks as they will be written. Raises `InputError` if the checkpoint does not fit the folder."""
    names = [network.name for network in networks]
    if len(names) > 1 and not (isinstance(checkpoint.tree, dict) and set(checkpoint.tree) == set(names)):
        raise InputError(f"the result no longer has exactly the folder's networks, {some(names)}.", _AS_ONE_FILE)
    planned = []
    for old in networks:
        state = _state_of(checkpoint, old, networks)
        is_flat = isinstance(state, dict) and state and all(isinstance(item, Tensor) for item in state.values())
        is_torch_file = old.format != "safetensors" and not old.is_sharded and not wanted
        if not (is_flat or is_torch_file):
            raise InputError(f"what is to go in {old.entry} is not a flat state dict.", _AS_ONE_FILE)
        planned.append(plan_network(old, place_of(old, networks), state, wanted) if old.naming and is_flat else old)
    return planned


def _with_weights_named(checkpoint: Checkpoint, old: NetworkFiles, new: NetworkFiles) -> Checkpoint:
    """Update a config that names its weight file, if that file will be written under another name."""
    path = posixpath.join(old.folder, "config.json")
    if new.entry == old.entry or path not in checkpoint.sidecars:
        return checkpoint
    config = parse_json(checkpoint.sidecars[path], path)
    if config.get(_WEIGHTS_KEY) != posixpath.basename(old.entry):
        return checkpoint
    config[_WEIGHTS_KEY] = posixpath.basename(new.entry)
    if not (new.naming and new.naming.is_safetensors):  # transformers finds these by itself, and refuses the key
        del config[_WEIGHTS_KEY]
    return checkpoint.with_sidecar(path, dump_json(config))


def _state_of(checkpoint: Checkpoint, network: NetworkFiles, networks: Sequence[NetworkFiles]) -> Any:
    return checkpoint.tree[network.name] if place_of(network, networks) else checkpoint.tree


def _by_file(network: NetworkFiles, state: Any) -> dict[str, Any]:
    if not network.is_sharded:
        return {network.entry: state}
    parts: dict[str, dict[str, Tensor]] = {path: {} for path in network.weight_files}
    for key, tensor in state.items():
        parts[network.shards[key]][key] = tensor
    return {path: like(state, part) for path, part in parts.items()}


def _index(network: NetworkFiles, state: Mapping[str, Tensor]) -> bytes:
    assert network.naming is not None
    tensors = list(state.values()) if network.naming.is_safetensors else distinct(state.values())
    old = network.index.get("metadata")
    metadata = {**(old if isinstance(old, dict) else {}), "total_size": sum(tensor.nbytes for tensor in tensors)}
    if isinstance(metadata.get("total_parameters"), int):
        # Only the model's class can tell parameters from buffers, so the count moves by what was added or dropped.
        metadata["total_parameters"] += sum(tensor.numel for tensor in state.values()) - network.values
    weight_map = {key: posixpath.relpath(path, network.folder or ".") for key, path in network.shards.items()}
    return dump_json({**network.index, "metadata": metadata, "weight_map": weight_map}, sort_keys=True)
