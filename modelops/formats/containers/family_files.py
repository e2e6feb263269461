"""The files near a checkpoint that its family reads, such as a config."""

import posixpath
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase

from modelops.base.limits import MAX_SIDECAR_BYTES
from modelops.checkpoint.checkpoint import Layout
from modelops.storage.files import Files

_MLFLOW_FILES = ("python_model.pkl", "conda.yaml", "python_env.yaml", "registered_model_meta")


def family_files(files: Files, entry: str, layout: Layout) -> dict[str, str]:
    """The paths of the files that `layout` knows by name or by contents, keyed by the names that steps use."""
    found = named_for(layout, files.paths, entry)
    if layout.find_sidecars is not None:
        nearby = _neighbours(files.paths, entry)
        small = {name: path for name, path in nearby.items() if files.sizes[path] <= MAX_SIDECAR_BYTES}
        names = layout.find_sidecars(list(small), lambda name: read_small(files, {name: small[name]})[name])
        found |= {name: small[name] for name in names}
    return found


def named_for(layout: Layout, paths: Iterable[str], entry: str) -> dict[str, str]:
    """Those of the `paths` near `entry` whose names make them sidecars of `layout`, by name."""
    nearby = _neighbours(paths, entry).items()
    return {name: path for name, path in nearby if any(fnmatchcase(name.lower(), each) for each in layout.sidecars)}


def read_small(files: Files, paths: Mapping[str, str]) -> dict[str, bytes]:
    return {name: files.location(path).read_bytes(MAX_SIDECAR_BYTES) for name, path in paths.items()}


def is_support(path: str) -> bool:
    """Whether `path` is one of MLflow's own files, or a hidden one such as the `._` copies that macOS leaves."""
    parts = path.split("/")
    return parts[-1] in _MLFLOW_FILES or parts[0] == "code" or any(part.startswith(".") for part in parts)


def _neighbours(paths: Iterable[str], checkpoint: str) -> dict[str, str]:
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
