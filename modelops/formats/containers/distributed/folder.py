"""A distributed checkpoint as a container. A result of it is one torch file."""

from dataclasses import dataclass

from modelops.base.errors import InputError
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.formats.containers.assembly import assembled
from modelops.formats.containers.container import Container, Decoder, Package
from modelops.formats.containers.distributed.metadata import read_distributed
from modelops.formats.containers.one_file import file_package, out_of_folder
from modelops.formats.containers.output_format import OutputFormat
from modelops.storage.files import Files

_LIGHTNING_ENTRIES = "meta.pt"
"""Where Lightning keeps everything but the tensors. It merges the two as it loads."""


@dataclass(frozen=True, kw_only=True)
class Distributed(Container):
    @classmethod
    def of(cls, files: Files, decoder: Decoder) -> "Distributed":
        own = {path for path in files.paths if path.endswith((".distcp", ".metadata")) and "/" not in path}
        rest = tuple(path for path in files.paths if path not in own and path != _LIGHTNING_ENTRIES)
        return cls(entry=".metadata", kind="distributed", files=files, decoder=decoder, stale=rest)

    def _read(self) -> tuple[Checkpoint, str]:
        checkpoint = read_distributed(self.files, self.decoder.policy)
        if _LIGHTNING_ENTRIES in self.files.sizes:
            others, _ = self.decoder.read(self.files.open(_LIGHTNING_ENTRIES))
            if not isinstance(others.tree, dict):
                raise InputError(f"{self.files.location(_LIGHTNING_ENTRIES)} holds no dict of Lightning's entries.")
            checkpoint = assembled({**checkpoint.tree, **others.tree}, [checkpoint, others])
        return self.decoder.catalogue.classify(checkpoint), "torch distributed checkpoint"

    @property
    def weight_files(self) -> list[str]:
        return [path for path in self.files.paths if path.endswith(".distcp")]

    def is_changed_by(self, wanted: OutputFormat, *, as_output: bool) -> bool:
        return True

    def pack(self, result: Checkpoint, wanted: OutputFormat, *, as_one_file: bool) -> Package:
        return file_package(self, out_of_folder(self, result), wanted, f"{self.files.root.name}.pt")
