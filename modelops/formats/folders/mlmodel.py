"""MLflow's `MLmodel` file."""

from collections.abc import Mapping
from typing import Any

import yaml

from modelops.core import limits
from modelops.formats.yaml_text import load_yaml, plain
from modelops.storage.files import Files

MLMODEL = "MLmodel"
FLAVOUR = "modelops"
_OF_ONE_COPY = ("model_id", "model_uuid", "run_id", "artifact_path", "utc_time_created", "model_size_bytes")


def parse_mlmodel(raw: bytes, name: str = MLMODEL) -> dict[str, Any]:
    """With a mapping under `flavors`, whatever the file holds."""
    body = plain(load_yaml(raw, name, repeated_keys=True))
    body = body if isinstance(body, dict) else {}
    return {**body, "flavors": body["flavors"] if isinstance(body.get("flavors"), dict) else {}}


def read_mlmodel(files: Files) -> dict[str, Any]:
    file = files.location(MLMODEL)
    return parse_mlmodel(file.read_bytes(limits.MAX_SIDECAR_BYTES), str(file))


def read_flavours(files: Files) -> Mapping[str, Any]:
    """Each flavour's entry in the folder's MLmodel, if it has one."""
    flavours: Mapping[str, Any] = read_mlmodel(files)["flavors"] if MLMODEL in files.sizes else {}
    return flavours


def dump_mlmodel(body: Mapping[str, Any]) -> bytes:
    """Digests depend on this text, so its form must never change."""
    return yaml.safe_dump(dict(body)).encode()


def without_our_flavour(body: Mapping[str, Any]) -> dict[str, Any]:
    return {**body, "flavors": {name: entry for name, entry in body["flavors"].items() if name != FLAVOUR}}


def as_sidecar(body: Mapping[str, Any]) -> bytes:
    """What a child inherits: all but our own flavour and the fields that name one logged copy of the model."""
    return dump_mlmodel({key: value for key, value in without_our_flavour(body).items() if key not in _OF_ONE_COPY})
