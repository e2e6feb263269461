"""Finding a checkpoint's sidecars: in its folder, and where `--with` says."""

import os
import posixpath
from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path

from modelops.core import limits
from modelops.core.errors import InputError
from modelops.storage.fence import NO_FENCE
from modelops.storage.locate import locate

_MLFLOW_FILES = ("python_model.pkl", "conda.yaml", "python_env.yaml", "registered_model_meta")


def neighbours(paths: Iterable[str], checkpoint: str) -> dict[str, str]:
    """The files beside a checkpoint or in a folder above it, by name. The nearest of a name wins."""
    home = posixpath.dirname(checkpoint) + "/"
    near = [
        path
        for path in paths
        if path != checkpoint
        and not is_support(path)
        and ("/" not in path or home.startswith(posixpath.dirname(path) + "/"))
    ]
    return {posixpath.basename(path): path for path in sorted(near, key=lambda path: (path.count("/"), path))}


def matches_any(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name.lower(), pattern) for pattern in patterns)


def read_given(files: Iterable[str | os.PathLike[str]]) -> dict[str, bytes]:
    """The sidecars that `--with` names."""
    given: dict[str, bytes] = {}
    for file in [files] if isinstance(files, str | Path) else files:
        location = locate(os.fspath(file), NO_FENCE)
        content = location.read_bytes(limits.MAX_SIDECAR_BYTES)
        if given.setdefault(location.name, content) != content:
            raise InputError(f"two different sidecars are named {location.name}.", "rename one, or leave it out.")
    return given


def is_support(path: str) -> bool:
    """MLflow's own files, and hidden ones such as the `._` copies that macOS leaves."""
    parts = path.split("/")
    return parts[-1] in _MLFLOW_FILES or parts[0] == "code" or any(part.startswith(".") for part in parts)
