"""Finding the file that an export starts from, and the files that a recipe names."""

import os
import posixpath
import re
from contextlib import closing
from dataclasses import dataclass

from modelops.base.errors import InputError
from modelops.base.refs import FileRef, parse_ref
from modelops.jobs.check.integrity import file_problems, is_intact_import, origin_problems, require_intact
from modelops.jobs.source.resolve import Origin, RefLike, resolve
from modelops.registry.client.store import Store
from modelops.registry.client.versions import Version
from modelops.storage.local import LocalLocation
from modelops.storage.locate import locate
from modelops.storage.location import Location

_CONFIG_NAMES = r"(?!conda\.|python_env\.|\.).*\.ya?ml"
_POSE_NAMES = r"(?!python_model\.|\.).*\.(pt|pth|pkl|pickle|safetensors)"
_NAME_THE_REFERENCE = "name the file itself, by its whole path or URL. `modelops pull` fetches a version's files."
_URI = re.compile(r"[A-Za-z][A-Za-z0-9+.\-]+:/")


@dataclass(frozen=True)
class InputFile:
    origin: Origin
    path: str

    @property
    def name(self) -> str:
        return f"{self.origin.label}/{self.path}" if self.origin.files.is_folder else self.origin.label

    @property
    def location(self) -> Location:
        return self.origin.files.location(self.path)


def find_poses(store: Store, source: RefLike | Version, file: str | None) -> InputFile:
    return _pick(resolve(store, source), file, _POSE_NAMES, "pose file")


def find_reference(store: Store, reference: RefLike, source: InputFile, own_files_first: bool) -> InputFile:
    """The second file of a pose export. A relative path may name another file of the source's folder or version.

    The working folder is tried first, unless `own_files_first` is set: a hook's worker may run anywhere.
    """
    path = os.fspath(reference)
    is_own = isinstance(parse_ref(reference), FileRef) and _is_relative(path) and source.origin.files.is_folder
    is_own = is_own and (own_files_first or not os.path.lexists(path))
    ending = f"/{posixpath.normpath(path)}"
    is_there = is_own and any(f"/{own}".endswith(ending) for own in source.origin.files.paths)
    try:
        if is_there:
            return _pick(source.origin, path, _POSE_NAMES, "pose file")
        return find_poses(store, reference, None)
    except InputError as error:
        missing = f"{source.origin.label} has no file '{path}', and " if is_own and not is_there else ""
        # --file applies only to the source, so a hint to use it would not help here.
        hint = _NAME_THE_REFERENCE if "--file" in (error.hint or "") else error.hint
        raise type(error)(f"the reference: {missing}{error.message}", hint) from None


def find_config(store: Store, conf: RefLike | Version, file: str | None, root: RefLike | None) -> InputFile:
    """Find a feature export's config. A relative path that is not in the working folder is looked for in `root`."""
    path = "" if isinstance(conf, Version) or not isinstance(parse_ref(conf), FileRef) else os.fspath(conf)
    if root is None or not path or not _is_relative(path) or os.path.lexists(path):
        return _pick(resolve(store, conf), file, _CONFIG_NAMES, "config")
    location = RecipeRoot(store, resolve(store, root).root).find(path)
    try:
        return _pick(Origin(location, None, path), file, _CONFIG_NAMES, "config")
    except InputError as error:
        raise InputError(f"{path} is not in the working folder, and {error.message}", error.hint) from None


def _pick(origin: Origin, file: str | None, usual_names: str, kind: str) -> InputFile:
    with closing(origin):
        ours = origin.folder
        paths = (
            origin.files.paths
            if ours is None or ours.flavour.folder
            else [ours.flavour.checkpoint, *ours.flavour.sidecars]
        )
        usual = [path for path in paths if re.fullmatch(usual_names, posixpath.basename(path), re.I)]
        path = origin.pick(file, paths, usual, kind)
        if (stored := origin.stored) is not None:
            read = [path, *stored.flavour.sidecars]  # a recipe may name any sidecar
            problems = file_problems(stored, origin.files, {item: item for item in read})
            if (stored.flavour.folder or path == stored.flavour.checkpoint) and not (
                problems or is_intact_import(origin)
            ):
                problems = origin_problems(origin)
            require_intact(origin, problems)
    return InputFile(origin, path)


@dataclass(frozen=True)
class RecipeRoot:
    """Resolves a Kaldi recipe's relative paths against `folder`, or against the working folder if that is None."""

    store: Store
    folder: Location | None

    @classmethod
    def of(cls, store: Store, root: RefLike | None, conf: InputFile, scp_path: str) -> "RecipeRoot":
        if root is not None:
            return cls(store, resolve(store, root).root)
        if not (files := conf.origin.files).is_folder:
            return cls(store, None)
        # A recipe may lie at any depth in a version: its root is the nearest folder from which the scp is found.
        above = conf.path
        while above := posixpath.dirname(above):
            if posixpath.normpath(f"{above}/{scp_path}") in files.sizes:
                return cls(store, files.root.child(above))
        return cls(store, files.root)

    def find(self, path: str) -> Location:
        if _URI.match(path):
            return resolve(self.store, path).root
        if self.folder is None or not _is_relative(path):
            return locate(
                os.path.join(os.getcwd(), os.path.expanduser(path) if path.startswith("~/") else path), self.store.fence
            )
        if isinstance(self.folder, LocalLocation):
            return locate(os.path.join(os.getcwd(), self.folder.path, path), self.store.fence)
        return self.folder.child(posixpath.normpath(path))

    def advice(self, path: str) -> str | None:
        if not _is_relative(path):
            return "check the path."
        place = f"the working folder, {os.getcwd()}" if self.folder is None else str(self.folder)
        return f"relative paths were looked for in {place}; pass --root with the recipe's folder, which is above conf/."


def _is_relative(path: str) -> bool:
    return not (path.startswith(("/", "~/")) or _URI.match(path))
