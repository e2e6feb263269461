"""One network's weights in a model folder: a file, or shards with an index, named as Hugging Face's loaders expect."""

import posixpath
import re
from collections import OrderedDict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from modelops.base import limits
from modelops.base.errors import InputError, listed
from modelops.base.text import some
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.config import parse_json
from modelops.formats.containers.assembly import assembled
from modelops.formats.safetensors import read_metadata
from modelops.storage.files import Files
from modelops.storage.location import safe_path
from modelops.tensors.streams import ByteSource
from modelops.tensors.tensor import Tensor

ADAPTER = "adapter_model"
STEMS = {"model": "pytorch_model", "diffusion_pytorch_model": "diffusion_pytorch_model", ADAPTER: ADAPTER}
"""Maps the stem of each usual safetensors file name to the stem of the same file in torch's format."""
_STEM = "|".join(dict.fromkeys([*STEMS, *STEMS.values()]))
_ENTRY = re.compile(
    rf"(?P<stem>{_STEM})(?:(?:\.(?P<variant>\w+))?\.(?P<suffix>safetensors|bin)"
    r"|\.(?P<shard_suffix>safetensors|bin)\.index(?:\.(?P<shard_variant>\w+))?\.json"
    r"|\.(?P<old_suffix>safetensors|bin)\.(?P<old_variant>\w+)\.index\.json)"  # diffusers' older name for an index
)
SHARD = re.compile(rf"(?:{_STEM})(?:\.\w+)?-[0-9]{{5}}-of-[0-9]{{5}}(?:\.\w+)?\.(?:safetensors|bin)")

ReadFile = Callable[[ByteSource], tuple[Checkpoint, str]]


@dataclass(frozen=True)
class Naming:
    """The parts from which the names of a network's files are made."""

    stem: str
    """The start of the file name, spelled as it is for safetensors, such as `model`."""
    variant: str | None
    is_safetensors: bool

    @classmethod
    def of(cls, name: str) -> "Naming | None":
        """Parse the name of a weight file or an index, or return None if it is not one of the usual names."""
        if not (found := _ENTRY.fullmatch(name)):
            return None
        stem = "model" if found["stem"] == "pytorch_model" else found["stem"]
        suffix = found["suffix"] or found["shard_suffix"] or found["old_suffix"]
        return cls(stem, found["variant"] or found["shard_variant"] or found["old_variant"], suffix == "safetensors")

    def file(self, number: int = 1, count: int = 1) -> str:
        stem, suffix = self._ends
        return f"{stem}{self._variant}" + f"-{number:05}-of-{count:05}" * (count > 1) + f".{suffix}"

    def index(self) -> str:
        stem, suffix = self._ends
        return f"{stem}.{suffix}.index{self._variant}.json"

    @property
    def _ends(self) -> tuple[str, str]:
        return (self.stem, "safetensors") if self.is_safetensors else (STEMS[self.stem], "bin")

    @property
    def _variant(self) -> str:
        return f".{self.variant}" if self.variant else ""


@dataclass(frozen=True)
class NetworkFiles:
    name: str
    """The network's key in the checkpoint, if the folder has several networks."""
    entry: str
    """The path of the network's weight file, or of its index."""
    naming: Naming | None
    """How the files are named.

    None for an MLflow model's single checkpoint of any shape, whose name must not change.
    """
    can_be_sharded: bool = False

    # The fields below are filled in when the network is read.
    format: str | None = None
    shards: Mapping[str, str] = field(default_factory=dict)
    """The path of the file that holds each key."""
    metadata: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """The metadata of each safetensors file, by path."""
    index: Mapping[str, Any] = field(default_factory=dict)
    """The index, without its weight map."""
    values: int = 0
    """The total number of elements in the network's tensors."""

    @property
    def folder(self) -> str:
        return posixpath.dirname(self.entry)

    @property
    def is_sharded(self) -> bool:
        return self.entry.endswith(".json")

    @property
    def weight_files(self) -> list[str]:
        return sorted(set(self.shards.values())) if self.is_sharded else [self.entry]


def place_of(network: NetworkFiles, networks: Sequence[NetworkFiles]) -> tuple[str, ...]:
    """Return the keys that lead to the state dict of one of a folder's `networks` in its checkpoint."""
    return (network.name,) if len(networks) > 1 else ()


def read_json(files: Files, path: str, limit: int = limits.MAX_SIDECAR_BYTES) -> Any:
    place = files.location(path)
    return parse_json(place.read_bytes(limit), str(place))


def loaded_entry(names: Collection[str], stems: Collection[str], folder: object) -> str | None:
    """Pick the file among `names` that the library's loader would use, or the only variant if there is no plain one."""
    found = {name: naming for name in names if (naming := Naming.of(name)) and naming.stem in stems}
    variants = {naming.variant for naming in found.values()}
    if len(variants) > 1 and None not in variants:
        raise InputError(
            f"{folder} has several variants, and no weights without one: {some(sorted(found))}.",
            "pick one with --file NAME.",
        )
    wanted = [name for name, naming in found.items() if len(variants) == 1 or naming.variant is None]
    return min(wanted, key=rank, default=None)


def rank(name: str) -> tuple[bool, bool]:
    """Order the names of weight files as a loader tries them. diffusers prefers an index, and transformers a file."""
    return "safetensors" not in name, name.endswith(".json") != name.startswith("diffusion_")


def with_index(files: Files, network: NetworkFiles) -> NetworkFiles:
    """Return the network with `shards` filled in from its index. Every shard that the index lists must exist."""
    if not network.is_sharded:
        return network
    index, name = read_json(files, network.entry, limits.MAX_STRUCTURE_BYTES), files.location(network.entry)
    weight_map = index.pop("weight_map", None) if isinstance(index, dict) else None
    if not (isinstance(weight_map, dict) and weight_map and all(isinstance(file, str) for file in weight_map.values())):
        raise InputError(f"{name} has no weight_map from keys to file names.", "copy or download the file again.")
    try:
        paths = {file: posixpath.join(network.folder, safe_path(file)) for file in dict.fromkeys(weight_map.values())}
    except InputError as error:
        raise InputError(f"{name} names a file outside its folder: {error.message}") from None
    if missing := [f"{file} is missing." for file, path in paths.items() if path not in files.sizes]:
        raise InputError(listed(f"{name} lists shards that are not there", missing), "copy the whole folder.")
    return replace(network, shards={key: paths[file] for key, file in weight_map.items()}, index=index)


def read_network(
    files: Files, network: NetworkFiles, read_file: ReadFile, offset: int
) -> tuple[Checkpoint, NetworkFiles]:
    """Read a network with lazy tensors, and return it with its completed `NetworkFiles`.

    `offset` is added to the tensors' positions, so that they are read after those of earlier networks.
    """
    parts, metadata, found = {}, {}, ""
    for path in network.weight_files:
        parts[path], found = read_file(files.open(path))
        if found == "safetensors":
            metadata[path] = read_metadata(files.open(path))
        for data in {tensor.data for tensor in parts[path].tensors().values()}:
            data.position += offset
        offset += files.sizes[path]
    checkpoint = _joined(files, network, parts) if network.is_sharded else parts[network.entry]
    values = sum(tensor.numel for tensor in checkpoint.tensors().values())
    return checkpoint, replace(network, format=found, metadata=metadata, values=values)


def _joined(files: Files, network: NetworkFiles, parts: Mapping[str, Checkpoint]) -> Checkpoint:
    state: OrderedDict[str, Tensor] = OrderedDict()
    homes: dict[str, str] = {}
    problems = []
    for path, part in parts.items():
        if not isinstance(part.tree, dict) or not all(isinstance(item, Tensor) for item in part.tree.values()):
            raise InputError(f"the shard {files.location(path)} is not a flat state dict.")
        for key, tensor in part.tree.items():
            if homes.setdefault(key, path) != path:
                problems.append(f"{key} is in both {homes[key]} and {path}.")
            elif key not in network.shards:
                problems.append(f"{path} holds {key}, which the index does not list.")
            state[key] = tensor
    problems += [f"{path} does not hold {key}." for key, path in network.shards.items() if key not in parts[path].tree]
    if problems:
        heading = f"{files.location(network.entry)} disagrees with its shards"
        raise InputError(listed(heading, problems), "they may come from different saves; copy the folder again.")
    return assembled(state, parts.values())
