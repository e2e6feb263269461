"""MLflow's `MLmodel` file."""

from collections.abc import Iterable, Mapping
from pathlib import PurePosixPath
from typing import Any

import yaml

from modelops.base import limits
from modelops.base.yaml_text import load_yaml, plain
from modelops.storage.files import Files
from modelops.storage.names import stored_path

MLMODEL = "MLmodel"
FLAVOUR = "modelops"
ORIGINAL_NAMES = "original_names"
"""The key in our flavour that maps escaped paths to their originals. It is there only if a path was escaped."""
_OF_ONE_COPY = ("model_id", "model_uuid", "run_id", "artifact_path", "utc_time_created", "model_size_bytes")


def parse_mlmodel(raw: bytes, name: str = MLMODEL) -> dict[str, Any]:
    """Parse an MLmodel file. `flavors` is always a dict in the result, and has escaped file names restored."""
    body = plain(load_yaml(raw, name, repeated_keys=True))
    body = body if isinstance(body, dict) else {}
    flavours = body["flavors"] if isinstance(body.get("flavors"), dict) else {}
    originals = ours.get(ORIGINAL_NAMES) if isinstance(ours := flavours.get(FLAVOUR), dict) else None
    return {**body, "flavors": _renamed(flavours, originals) if isinstance(originals, dict) else flavours}


def with_stored_names(body: Mapping[str, Any], paths: Iterable[str]) -> Mapping[str, Any]:
    """Rewrite the flavours to use the escaped names under which `paths` are stored, so that MLflow finds the files."""
    places = {str(place) for path in map(PurePosixPath, paths) for place in (path, *path.parents)}
    if not (stored := {path: stored_path(path) for path in places if stored_path(path) != path}):
        return body
    flavours = _renamed(body["flavors"], stored)
    flavours[FLAVOUR][ORIGINAL_NAMES] = {escaped: path for path, escaped in stored.items()}
    return {**body, "flavors": flavours}


def _renamed(value: Any, names: Mapping[str, str]) -> Any:
    if isinstance(value, dict):
        return {key: _renamed(item, names) for key, item in value.items()}
    if isinstance(value, list):
        return [_renamed(item, names) for item in value]
    return names.get(value, value) if isinstance(value, str) else value


def read_mlmodel(files: Files) -> dict[str, Any]:
    file = files.location(MLMODEL)
    return parse_mlmodel(file.read_bytes(limits.MAX_SIDECAR_BYTES), str(file))


def read_flavours(files: Files) -> Mapping[str, Any]:
    """Return the flavours in the folder's MLmodel by name, or an empty dict if there is no MLmodel."""
    flavours: Mapping[str, Any] = read_mlmodel(files)["flavors"] if MLMODEL in files.sizes else {}
    return flavours


def dump_mlmodel(body: Mapping[str, Any]) -> bytes:
    """Serialise an MLmodel file. Digests depend on this text, so its formatting must never change."""
    return yaml.safe_dump(dict(body)).encode()


def without_our_flavour(body: Mapping[str, Any]) -> dict[str, Any]:
    return {**body, "flavors": {name: entry for name, entry in body["flavors"].items() if name != FLAVOUR}}


def as_sidecar(body: Mapping[str, Any]) -> bytes:
    """Return the MLmodel that a child version inherits.

    It lacks our own flavour and the fields that identify one logged copy of the model.
    """
    return dump_mlmodel({key: value for key, value in without_our_flavour(body).items() if key not in _OF_ONE_COPY})
