"""Finding the file that an export starts from, and the files that a recipe names."""

import os
import posixpath
import re
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import TYPE_CHECKING

from modelops.core.errors import CheckError, InputError
from modelops.core.refs import FileRef, parse_ref
from modelops.core.text import some
from modelops.pipeline.resolve import RefLike, copy_file, resolve
from modelops.pipeline.sidecars import pick_checkpoint
from modelops.registry.store import Store
from modelops.registry.versions import Version
from modelops.storage.local import LocalLocation
from modelops.storage.locate import locate
from modelops.storage.location import Location

if TYPE_CHECKING:
    from modelops.registry.model_folder import ModelFolder

_CONFIG_NAMES = r"(?!conda\.|python_env\.|\.).*\.ya?ml"
_POSE_NAMES = r"(?!python_model\.|\.).*\.(pt|pth|pkl|pickle|safetensors)"
_URI = re.compile(r"[A-Za-z][A-Za-z0-9+.\-]+:/")


@dataclass(frozen=True)
class InputFile:
    name: str
    location: Location
    version: Version | None
    folder: Location | None = None
    """The folder that it was picked from, if any. `path` and `paths` lie within that."""
    path: str = ""
    paths: Sequence[str] = ()


def find_poses(store: Store, source: RefLike | Version, file: str | None) -> InputFile:
    return _pick(*resolve(store, source), file, _POSE_NAMES)


def find_config(store: Store, conf: RefLike | Version, file: str | None, root: RefLike | None) -> InputFile:
    """A relative path that is not in the working folder is also looked for in `root`."""
    path = "" if isinstance(conf, Version) or not isinstance(parse_ref(conf), FileRef) else os.fspath(conf)
    if root is None or not path or not _is_relative(path) or os.path.lexists(path):
        return _pick(*resolve(store, conf), file, _CONFIG_NAMES)
    location = RecipeRoot(store, resolve(store, root)[0]).find(path)
    try:
        return _pick(location, None, path, file, _CONFIG_NAMES)
    except InputError as error:
        raise InputError(f"{path} is not in the working folder, and {error.message}", error.hint) from None


def _pick(root: Location, version: Version | None, name: str | None, file: str | None, usual_names: str) -> InputFile:
    """The file that `root` is, or that `file` picks from it, or else its only one that matches `usual_names`."""
    label = name or str(root)
    if (sizes := root.files()) is None:
        if file not in (None, root.name):
            raise InputError(f"{label} is a single file, so there is no '{file}' in it.", "leave --file out.")
        return InputFile(label, root, version)
    ours = _our_folder(root) if "MLmodel" in sizes else None
    paths = list(sizes) if ours is None else [ours.checkpoint, *ours.sidecars]
    usual = [path for path in paths if re.fullmatch(usual_names, posixpath.basename(path), re.I)]
    if file is None and len(usual) != 1:
        raise InputError(
            f"{label} is a folder, which holds {some(usual or paths, 12) or 'no files'}.", "pick one with --file NAME."
        )
    path = usual[0] if file is None else pick_checkpoint(label, paths, file)
    if version is not None and ours is not None:
        _require_intact(label, ours, path)
    return InputFile(f"{label}/{path}", root.child(path), version, root, path, paths)


def _our_folder(root: Location) -> "ModelFolder | None":
    from modelops.registry.model_folder import model_folder, read_flavours

    return model_folder(root, read_flavours(root))


def _require_intact(label: str, folder: "ModelFolder", path: str) -> None:
    """Hold the picked file and the sidecars, which it may name, to the hashes recorded with a version of ours."""
    recorded = {sidecar: folder.manifest.sidecars.get(posixpath.basename(sidecar)) for sidecar in folder.sidecars}
    if path == folder.checkpoint and folder.record.file_sha256:
        recorded[path] = folder.record.file_sha256
    for name, sha256 in recorded.items():
        with closing(folder.location.child(name).open()) as file:
            if copy_file(file, None, "Checking") != sha256:
                raise CheckError(f"{name} of {label} does not match its recorded hash.", "restore it from a good copy.")


@dataclass(frozen=True)
class RecipeRoot:
    """Leads a recipe's relative paths into `folder`, or into the working folder if that is None."""

    store: Store
    folder: Location | None

    @classmethod
    def of(cls, store: Store, root: RefLike | None, conf: InputFile, scp_path: str) -> "RecipeRoot":
        if root is not None:
            return cls(store, resolve(store, root)[0])
        if conf.folder is None:
            return cls(store, None)
        # A recipe may lie at any depth in a version: its root is the nearest folder from which the scp is found.
        above = conf.path
        while above := posixpath.dirname(above):
            if posixpath.normpath(f"{above}/{scp_path}") in conf.paths:
                return cls(store, conf.folder.child(above))
        return cls(store, conf.folder)

    def find(self, path: str) -> Location:
        if _URI.match(path):
            return resolve(self.store, path)[0]
        if self.folder is None or not _is_relative(path):
            return locate(os.path.join(os.getcwd(), os.path.expanduser(path) if path.startswith("~/") else path))
        if isinstance(self.folder, LocalLocation):
            return locate(os.path.join(os.getcwd(), self.folder.path, path))
        return self.folder.child(posixpath.normpath(path))

    def advice(self, path: str) -> str | None:
        if not _is_relative(path):
            return "check the path."
        place = f"the working folder, {os.getcwd()}" if self.folder is None else str(self.folder)
        return f"relative paths were looked for in {place}; pass --root with the recipe's folder, which is above conf/."


def _is_relative(path: str) -> bool:
    return not (path.startswith(("/", "~/")) or _URI.match(path))
