"""The container for a model folder: all its networks as one checkpoint, and every other file carried along."""

import posixpath
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from modelops.base import limits
from modelops.base.errors import InputError, StoreError
from modelops.base.text import some
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.file_formats import Reader
from modelops.checkpoint.reading import ClassPolicy
from modelops.checkpoint.tree import like as like_dict
from modelops.formats.containers.assembly import side_by_side
from modelops.formats.containers.container import Packed, Packing, tensor_bytes
from modelops.formats.containers.distributed import read_distributed
from modelops.formats.containers.folders.configs import dump_json
from modelops.formats.containers.folders.finding import DISTRIBUTED, FolderPacking, find_model
from modelops.formats.containers.folders.networks import Network, parse_json, read_network
from modelops.formats.containers.folders.sharding import plan_network
from modelops.formats.containers.mlmodel import MLMODEL, as_sidecar, read_mlmodel
from modelops.formats.containers.output_format import OutputFormat
from modelops.formats.detection import read_file
from modelops.formats.safetensors import tie_warnings, write_safetensors
from modelops.formats.torch.patching import write_patched
from modelops.formats.torch.write import write_torch
from modelops.records.file_table import StoredFile, TallyingSink
from modelops.storage.files import Files
from modelops.storage.location import Location
from modelops.tensors.data import Data
from modelops.tensors.dtypes import DTYPES, Chunk
from modelops.tensors.scanning import Observer, distinct, scan
from modelops.tensors.streams import ByteSource, read_chunks
from modelops.tensors.tensor import Tensor


class CarriedFile(Data):
    """A file that is streamed and hashed, and never loaded."""

    def __init__(self, place: Location, size: int) -> None:
        super().__init__(DTYPES["uint8"], size, 0)
        self._place = place

    def produce(self) -> Iterator[Chunk]:
        with closing(self._place.open()) as file:
            if file.size != self.size:
                raise StoreError(f"{self._place} changed while it was being read.", "run it again.")
            yield from read_chunks(file)


@dataclass(frozen=True)
class Folder:
    readers: Collection[Reader]
    repack: OutputFormat = field(default_factory=OutputFormat)

    def find(self, files: Files) -> list[Packing]:
        return list(filter(None, [find_model(files)]))

    def read(self, files: Files, packing: Packing, policy: ClassPolicy) -> tuple[Checkpoint, Packing]:
        assert isinstance(packing, FolderPacking)
        if packing.kind == DISTRIBUTED:
            return read_distributed(files, policy), replace(packing, format="torch distributed checkpoint")

        parts, networks, offset = {}, [], 0
        for unread in packing.networks:
            parts[unread.name], network = read_network(
                files, unread, partial(read_file, readers=self.readers, policy=policy), offset
            )
            networks.append(network)
            offset += sum(files.sizes[path] for path in network.weight_files)
        checkpoint = side_by_side(parts) if len(parts) > 1 else parts[networks[0].name]
        sidecars = {path: files.location(path).read_bytes(limits.MAX_SIDECAR_BYTES) for path in packing.configs}
        checkpoint = replace(
            checkpoint,
            sidecars=sidecars | ({MLMODEL: as_sidecar(read_mlmodel(files))} if packing.flavours else {}),
            carried={path: CarriedFile(files.location(path), files.sizes[path]) for path in packing.carried},
            configs={path: name if len(parts) > 1 else None for path, name in packing.configs.items()},
        )
        formats = dict.fromkeys(
            f"{network.format} shards" if network.is_sharded else str(network.format) for network in networks
        )
        return checkpoint, replace(packing, format=", ".join(formats), networks=tuple(networks))

    def arrange(self, checkpoint: Checkpoint, like: Packing) -> Checkpoint:
        """Update any config that names its weight file, if that file will be written under another name."""
        assert isinstance(like, FolderPacking)
        for old, new in zip(like.networks, self.plan(checkpoint, like), strict=True):
            path = posixpath.join(old.folder, "config.json")
            if new.entry != old.entry and path in checkpoint.sidecars:
                config = parse_json(checkpoint.sidecars[path], path)
                if config.get("transformers_weights") == posixpath.basename(old.entry):
                    edited = {**config, "transformers_weights": posixpath.basename(new.entry)}
                    checkpoint = checkpoint.with_sidecar(path, dump_json(edited))
        return checkpoint

    def plan(self, checkpoint: Checkpoint, like: FolderPacking) -> list[Network]:
        """The networks as they will be written. Raises `InputError` if the checkpoint does not fit the folder."""
        names = [network.name for network in like.networks]
        if len(names) > 1 and not (isinstance(checkpoint.tree, dict) and set(checkpoint.tree) == set(names)):
            raise InputError(f"the result no longer has exactly the folder's networks, {some(names)}.", _AS_ONE_FILE)
        planned = []
        for old in like.networks:
            state = _state_of(checkpoint, like, old)
            is_flat = isinstance(state, dict) and state and all(isinstance(item, Tensor) for item in state.values())
            is_torch_file = old.format != "safetensors" and not old.is_sharded and self.repack == OutputFormat()
            if not (is_flat or is_torch_file):
                raise InputError(f"what is to go in {old.entry} is not a flat state dict.", _AS_ONE_FILE)
            planned.append(plan_network(old, like.place_of(old), state, self.repack) if old.naming and is_flat else old)
        return planned

    def entry_for(self, like: Packing) -> str:
        return like.entry

    def write(self, checkpoint: Checkpoint, like: Packing, folder: Location, observers: Sequence[Observer]) -> Packed:
        assert isinstance(like, FolderPacking)
        table: dict[str, StoredFile] = {}
        networks, warnings, held = self.plan(checkpoint, like), list[str](), self.arrange(checkpoint, like)
        small = dict(held.sidecars)
        for network in networks:
            state = _state_of(held, like, network)
            for path in network.weight_files:
                part = (
                    like_dict(state, {key: state[key] for key in state if network.shards[key] == path})
                    if network.is_sharded
                    else state
                )
                table[path], said = self._write_weights(replace(held, tree=part), network, folder.child(path), path)
                warnings += said
            if network.is_sharded:
                small[network.entry] = _index(network, state)
        scan(held.tensors().values(), "Checking", observers)
        for path, data in held.carried.items():
            with folder.child(path).create(data.size) as sink:
                for chunk in data.chunks():
                    sink.write(chunk)
            table[path] = StoredFile(data.size, data.facts().sha256)
        for path, content in small.items():
            if path in table:
                raise InputError(f"a sidecar has the name of a weight file, {path}.", "rename it, or leave it out.")
            folder.child(path).write_bytes(content)
            table[path] = StoredFile.of(content)
        packing = Packing(networks[0].entry)
        return Packed(packing, list(dict.fromkeys(warnings)), held, table, is_folder=True)

    def _write_weights(
        self, part: Checkpoint, network: Network, file: Location, path: str
    ) -> tuple[StoredFile, list[str]]:
        state = part.tree
        with file.create(tensor_bytes(part)) as sink:
            if not (network.naming.is_safetensors if network.naming else network.format == "safetensors"):
                return write_torch(state, sink, (), part.reading.numpy_core)
            stored = write_safetensors(state, sink, network.metadata.get(path, {}))
        return stored, tie_warnings(state)


@dataclass(frozen=True, kw_only=True)
class PatchedProgram(Folder):
    """An MLflow model whose checkpoint is a program. The archive is copied, with new values in its storages."""

    archive: ByteSource
    before: Mapping[str, Tensor]

    def write(self, checkpoint: Checkpoint, like: Packing, folder: Location, observers: Sequence[Observer]) -> Packed:
        return replace(super().write(checkpoint, like, folder, observers), is_hashed_again=True)

    def _write_weights(
        self, part: Checkpoint, network: Network, file: Location, path: str
    ) -> tuple[StoredFile, list[str]]:
        with file.create(self.archive.size + tensor_bytes(part)) as sink:
            write_patched(self.archive, self.before, part.tensors(), tally := TallyingSink(sink))
        return tally.entry(), []


_AS_ONE_FILE = "write it as one file instead, with an --output that ends in .pt."


def _state_of(checkpoint: Checkpoint, packing: FolderPacking, network: Network) -> Any:
    return checkpoint.tree[network.name] if packing.place_of(network) else checkpoint.tree


def _index(network: Network, state: Mapping[str, Tensor]) -> bytes:
    assert network.naming is not None
    tensors = list(state.values()) if network.naming.is_safetensors else distinct(state.values())
    old = network.index.get("metadata")
    metadata = {**(old if isinstance(old, dict) else {}), "total_size": sum(tensor.nbytes for tensor in tensors)}
    if isinstance(metadata.get("total_parameters"), int):
        # Only the model's class can tell parameters from buffers, so the count moves by what was added or dropped.
        metadata["total_parameters"] += sum(tensor.numel for tensor in state.values()) - network.values
    weight_map = {key: posixpath.relpath(path, network.folder or ".") for key, path in network.shards.items()}
    return dump_json({**network.index, "metadata": metadata, "weight_map": weight_map}, sort_keys=True)
