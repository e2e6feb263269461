"""A model folder: all its networks as one checkpoint, and every other file carried along."""

from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property

from modelops.base.errors import StoreError
from modelops.base.text import some
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.config import is_for_transformers, setting
from modelops.checkpoint.findings import Check, Finding, warning
from modelops.checkpoint.known_classes import SCALED_IF_TIED
from modelops.checkpoint.ties import TIE_FLAG, is_head
from modelops.checkpoint.training import is_training_file
from modelops.checkpoint.tree import path_of
from modelops.engine.ledger import main_origin
from modelops.formats.containers.assembly import side_by_side
from modelops.formats.containers.container import Container, Package, has_checkpoint_suffix
from modelops.formats.containers.family_files import read_small
from modelops.formats.containers.folders.networks import NetworkFiles, place_of, read_network
from modelops.formats.containers.folders.package import FolderPackage, plan_networks
from modelops.formats.containers.folders.whole import require_whole
from modelops.formats.containers.one_file import file_package, out_of_folder
from modelops.formats.containers.output_format import OutputFormat
from modelops.storage.location import Location
from modelops.tensors.data import Data
from modelops.tensors.dtypes import DTYPES, Chunk
from modelops.tensors.streams import read_chunks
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


@dataclass(frozen=True, kw_only=True)
class ModelFolder(Container):
    """A folder of transformers, sentence-transformers, diffusers or PEFT, or shards with their index."""

    root: str
    """The sub-folder that the library loads. In an MLflow model this is not the top folder."""
    found: tuple[NetworkFiles, ...]
    """The networks as far as names and indexes show them."""
    configs: Mapping[str, str]
    """Maps the path of each network's config to the network's name."""

    packs_as_folder = True

    @cached_property
    def _parts(self) -> list[tuple[Checkpoint, NetworkFiles]]:
        parts, offset = [], 0
        for network in self.found:
            parts.append(read_network(self.files, network, self.decoder.read, offset))
            offset += sum(self.files.sizes[path] for path in network.weight_files)
        return parts

    @property
    def networks(self) -> list[NetworkFiles]:
        return [network for _, network in self._parts]

    def _read(self) -> tuple[Checkpoint, str]:
        files, parts = self.files, {network.name: part for part, network in self._parts}
        checkpoint = replace(
            side_by_side(parts) if len(parts) > 1 else self._parts[0][0],
            sidecars=self._sidecars(),
            carried={path: CarriedFile(files.location(path), files.sizes[path]) for path in self.carried},
            configs={path: name if len(parts) > 1 else None for path, name in self.configs.items()},
        )
        formats = (f"{network.format}{' shards' * network.is_sharded}" for network in self.networks)
        return self.decoder.catalogue.classify(checkpoint), ", ".join(dict.fromkeys(formats))

    def _sidecars(self) -> dict[str, bytes]:
        return read_small(self.files, {path: path for path in self.configs})

    @property
    def weight_files(self) -> list[str]:
        return [path for network in self.found for path in network.weight_files]

    def file_of(self, path: str) -> str:
        for network in self.found:
            place = place_of(network, self.found)
            if not place or path.startswith(f"{path_of(*place)}/"):
                shards = (file for key, file in network.shards.items() if path_of(*place, key) == path)
                return next(shards, network.entry)
        return self.entry

    def require_whole(self, label: str) -> None:
        require_whole(self.files, self.root, self.found, self.carried, label)

    def is_changed_by(self, wanted: OutputFormat, *, as_output: bool) -> bool:
        if not wanted:
            return False
        pairs = zip(self.networks, plan_networks(self.checkpoint, self.networks, wanted), strict=True)
        return any(new.entry != old.entry or (old.is_sharded and new.shards != old.shards) for old, new in pairs)

    def pack(self, result: Checkpoint, wanted: OutputFormat, *, as_one_file: bool) -> Package:
        if as_one_file:
            return file_package(self, out_of_folder(self, result), wanted, self._name_as_one_file)
        return FolderPackage.of(result.with_findings(*self._doubts(result)), self.networks, wanted, self)

    @property
    def _name_as_one_file(self) -> str:
        return "model.pt" if self.found[0].is_sharded else self.entry.rpartition("/")[2]

    def _doubts(self, result: Checkpoint) -> Iterator[Finding]:
        if self.stale:
            stale = some(self.stale, 30)
            yield warning(f"These weights would not follow the change, so they were left behind: {stale}.")
        if others := [path for path in result.carried if may_be_weights(path)]:
            yield warning(f"These files may hold weights too, and were copied as they are: {some(others, 30)}.")
        config = result.anatomy.configs.of()[1]
        # The T5 family's flag cannot be switched off, and transformers leaves its unequal tensors untied.
        may_tie = setting(config, TIE_FLAG, True) and config.get("model_type") not in SCALED_IF_TIED
        if is_for_transformers(config) and may_tie and (untied := self._untied(result)):
            problem = f"{some(untied)} came from one tensor and now differ, but the config may still tie them"
            hint = f"Change them alike, or set {TIE_FLAG} to false in the config."
            yield Check.of("tied weights are still equal", [problem], id="ties", hint=hint)

    def _untied(self, result: Checkpoint) -> list[str]:
        """A head and the other heirs of its tensor, if their values differ. Only then are any values read."""
        before = self.checkpoint.tensors()
        heirs: dict[Data, dict[str, Tensor]] = {}
        for path, tensor in result.tensors().items():
            if (origin := before.get(main_origin(tensor) or "")) is not None:
                heirs.setdefault(origin.data, {})[path] = tensor
        for group in heirs.values():
            head = next((tensor for path, tensor in group.items() if is_head(path.rpartition("/")[2])), None)
            if head and not all(tensor.data is head.data or tensor.equals(head) for tensor in group.values()):
                return list(group)
        return []


def may_be_weights(path: str) -> bool:
    return has_checkpoint_suffix(path) and not (is_training_file(path) or path.endswith(("training_args.bin", ".pkl")))
