"""The files of a version that modelops made: an MLflow model with the `modelops` flavour.

MLmodel, manifest.json, lineage.json
data/      the checkpoint and its sidecars
given/     sidecars as `--with` gave them, for replay
code/      the network, if the version runs as a pyfunc
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import yaml

from modelops.core import limits
from modelops.core.errors import CheckError
from modelops.core.manifest import Manifest
from modelops.core.record import Record
from modelops.core.stored import read_record
from modelops.core.written import Written
from modelops.formats.yaml_text import load_yaml
from modelops.registry.pyfunc import pyfunc_parts
from modelops.storage.files import Files

FORMAT = 1
FLAVOUR = "modelops"
DATA = "data"


@dataclass(frozen=True)
class Flavour:
    """Our entry in MLmodel."""

    checkpoint: str
    sidecars: tuple[str, ...]
    layout: str
    digest: str


@dataclass(frozen=True)
class ModelFolder:
    files: Files
    flavour: Flavour

    @cached_property
    def manifest(self) -> Manifest:
        manifest = Manifest.from_json(*self._stored("manifest.json"))
        if manifest.digest != self.flavour.digest:
            raise CheckError(f"{self.files.root}/manifest.json does not match the recorded digest.")
        return manifest

    @cached_property
    def record(self) -> Record:
        return Record.from_json(*self._stored("lineage.json"))

    def given_sidecars(self) -> dict[str, bytes]:
        return {name: self._stored(f"given/{name}")[0] for name in self.record.given_sidecars}

    def _stored(self, path: str) -> tuple[bytes, str]:
        file = self.files.location(path)
        return file.read_bytes(limits.MAX_STRUCTURE_BYTES), str(file)


def read_flavours(files: Files) -> Mapping[str, Any]:
    """Each flavour's entry in the folder's MLmodel, if it has one."""
    if "MLmodel" not in files.sizes:
        return {}
    file = files.location("MLmodel")
    body = load_yaml(file.read_bytes(limits.MAX_SIDECAR_BYTES), str(file), repeated_keys=True)
    flavours = body.get("flavors") if isinstance(body, dict) else None
    return flavours if isinstance(flavours, dict) else {}


def model_folder(files: Files, flavours: Mapping[str, Any]) -> ModelFolder | None:
    if FLAVOUR not in flavours:
        return None
    return ModelFolder(files, read_record(Flavour, flavours[FLAVOUR], f"{files.root}/MLmodel", FORMAT))


def model_files(
    record: Record, written: Written, given: Mapping[str, bytes], ids: Mapping[str, str]
) -> dict[str, bytes]:
    """Everything but the checkpoint itself. `ids` are the run and model ids, for MLmodel."""
    manifest, bundle, checkpoint = written.manifest, written.bundle, f"{DATA}/{written.entry}"
    assert manifest is not None
    files = {f"{DATA}/{name}": content for name, content in written.sidecars.items()}
    flavour = {"format": FORMAT, **asdict(Flavour(checkpoint, tuple(files), record.layout, manifest.digest))}
    mlmodel: dict[str, Any] = {"flavors": {FLAVOUR: flavour}, "mlflow_version": record.provenance.get("mlflow"), **ids}
    files |= {f"given/{name}": content for name, content in given.items()}
    if bundle is not None:
        mlmodel["flavors"]["python_function"], code = pyfunc_parts(bundle, checkpoint)
        mlmodel["signature"] = dict(bundle.signature)
        files |= code
    files |= {"manifest.json": manifest.to_json(), "lineage.json": record.to_json()}
    return files | {"MLmodel": yaml.safe_dump(mlmodel).encode()}
