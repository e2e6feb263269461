"""The files of a version that modelops made: an MLflow model with the `modelops` flavour.

MLmodel, manifest.json, lineage.json
data/      the checkpoint and its sidecars
given/     sidecars as `--with` gave them, for replay
code/      the network, if the version runs as a pyfunc
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import yaml

from modelops.core import limits
from modelops.core.bundle import Bundle
from modelops.core.errors import CheckError, InputError
from modelops.core.manifest import Manifest
from modelops.core.record import Record
from modelops.formats.yaml_text import load_yaml
from modelops.registry.pyfunc import pyfunc_parts
from modelops.storage.location import Location

FORMAT = 1
FLAVOUR = "modelops"


@dataclass(frozen=True)
class ModelFolder:
    location: Location
    checkpoint: str
    sidecars: tuple[str, ...]
    layout: str
    digest: str

    @cached_property
    def manifest(self) -> Manifest:
        manifest = Manifest.from_json(*self._stored("manifest.json"))
        if manifest.digest != self.digest:
            raise CheckError(f"{self.location}/manifest.json does not match the recorded digest.")
        return manifest

    @cached_property
    def record(self) -> Record:
        return Record.from_json(*self._stored("lineage.json"))

    def given_sidecars(self) -> dict[str, bytes]:
        return {name: self._stored(f"given/{name}")[0] for name in self.record.given_sidecars}

    def _stored(self, path: str) -> tuple[bytes, str]:
        file = self.location.child(path)
        return file.read_bytes(limits.MAX_STRUCTURE_BYTES), str(file)


def read_flavours(folder: Location) -> Mapping[str, Any]:
    file = folder.child("MLmodel")
    body = load_yaml(file.read_bytes(limits.MAX_SIDECAR_BYTES), str(file), repeated_keys=True)
    flavours = body.get("flavors") if isinstance(body, dict) else None
    return flavours if isinstance(flavours, dict) else {}


def model_folder(folder: Location, flavours: Mapping[str, Any]) -> ModelFolder | None:
    if FLAVOUR not in flavours:
        return None
    try:
        flavour = flavours[FLAVOUR]
        if flavour["format"] > FORMAT:
            raise InputError(f"{folder} has format {flavour['format']}, from a later modelops.", "upgrade modelops.")
        sidecars = tuple(map(str, flavour["sidecars"]))
        return ModelFolder(folder, str(flavour["checkpoint"]), sidecars, str(flavour["layout"]), str(flavour["digest"]))
    except (KeyError, TypeError) as error:
        raise CheckError(f"{folder}/MLmodel is damaged: {error!r}.") from None


def data_path(file_name: str) -> str:
    return f"data/{file_name}"


def model_files(
    record: Record,
    manifest: Manifest,
    file_name: str,
    sidecars: Mapping[str, bytes],
    given: Mapping[str, bytes],
    bundle: Bundle | None,
    ids: Mapping[str, str],
) -> dict[str, bytes]:
    """Everything but the checkpoint itself. `ids` are the run and model ids, for MLmodel."""
    flavour = {
        "format": FORMAT,
        "checkpoint": data_path(file_name),
        "sidecars": [data_path(name) for name in sidecars],
        "layout": record.layout,
        "digest": record.digest,
    }
    mlmodel: dict[str, Any] = {"flavors": {FLAVOUR: flavour}, "mlflow_version": record.provenance.get("mlflow"), **ids}
    files = {data_path(name): content for name, content in sidecars.items()}
    files |= {f"given/{name}": content for name, content in given.items()}
    if bundle is not None:
        mlmodel["flavors"]["python_function"], code = pyfunc_parts(bundle, data_path(file_name))
        mlmodel["signature"] = dict(bundle.signature)
        files |= code
    files |= {"manifest.json": manifest.to_json(), "lineage.json": record.to_json()}
    return files | {"MLmodel": yaml.safe_dump(mlmodel).encode()}
