"""Finding the checkpoint and its sidecars among a folder's files."""

import os
import posixpath
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from modelops.core import limits
from modelops.core.errors import InputError, listed
from modelops.core.text import some, suggest
from modelops.storage.locate import locate

_SUFFIXES = (".pt", ".pth", ".ckpt", ".pkl", ".pickle", ".safetensors", ".pt2", ".bin", ".pth.tar", ".pt.tar")
_MLFLOW_FILES = ("python_model.pkl", "conda.yaml", "python_env.yaml", "registered_model_meta")


def pick_checkpoint(folder: str, paths: Sequence[str], file: str | None) -> str:
    """The path that `file` names, in full or by its last part, or else the folder's only checkpoint."""
    candidates = [path for path in paths if path.lower().endswith(_SUFFIXES) and not _is_support(path)]
    if file is not None:
        wanted = posixpath.normpath(file)
        found = [wanted] if wanted in paths else [path for path in paths if path.endswith(f"/{wanted}")]
        if not found:
            raise InputError(f"{folder} has no file '{file}'.", suggest(file, candidates or paths))
    else:
        found = candidates or [path for path in paths if len(paths) == 1]
    if not found:
        raise InputError(
            f"{folder} holds no checkpoint; it has {some(paths) or 'no files'}.",
            "if one of its files is a checkpoint with an unusual name, pick it with --file.",
        )
    if len(found) > 1:
        raise InputError(listed(f"{folder} holds several checkpoints", found, 50), "pick one with --file NAME.")
    return found[0]


def neighbours(paths: Iterable[str], checkpoint: str) -> dict[str, str]:
    """The files beside a checkpoint or in a folder above it, by name. The nearest of a name wins."""
    home = posixpath.dirname(checkpoint) + "/"
    near = [
        path
        for path in paths
        if path != checkpoint
        and not _is_support(path)
        and ("/" not in path or home.startswith(posixpath.dirname(path) + "/"))
    ]
    return {posixpath.basename(path): path for path in sorted(near, key=lambda path: (path.count("/"), path))}


def matches_any(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name.lower(), pattern) for pattern in patterns)


def read_given(files: Iterable[str | os.PathLike[str]]) -> dict[str, bytes]:
    """The sidecars that `--with` names."""
    given: dict[str, bytes] = {}
    for file in [files] if isinstance(files, str | Path) else files:
        location = locate(os.fspath(file))
        content = location.read_bytes(limits.MAX_SIDECAR_BYTES)
        if given.setdefault(location.name, content) != content:
            raise InputError(f"two different sidecars are named {location.name}.", "rename one, or leave it out.")
    return given


def _is_support(path: str) -> bool:
    """MLflow's own files, and hidden ones such as the `._` copies that macOS leaves."""
    parts = path.split("/")
    return parts[-1] in _MLFLOW_FILES or parts[0] == "code" or any(part.startswith(".") for part in parts)
