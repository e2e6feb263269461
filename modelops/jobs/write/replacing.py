"""What a local output may replace: one file or one model, and never a store or what the job still needs."""

import os
import re
from collections.abc import Sequence
from contextlib import closing, suppress
from itertools import filterfalse
from pathlib import Path

from modelops.base.errors import InputError
from modelops.base.text import counted, some
from modelops.formats.containers.finding import model_folder, other_checkpoints
from modelops.jobs.source.source import Source
from modelops.storage.atomic import refuse_existing
from modelops.storage.files import Files
from modelops.storage.local import LocalLocation, os_errors
from modelops.storage.publish import folder_in_the_way

# MLflow's usual roots, and the folder that it gives each run and logged model below any root.
_IN_A_STORE = re.compile(r"(?:^|.*?/)(mlruns|mlartifacts|(m-)?[0-9a-f]{32}/artifacts|mlflow\.db)(?=/|$)")
_EXPENDABLE = re.compile(r"(.*/)?(__pycache__/|\.gitattributes|\.DS_Store|\._[^/]*)")
_DATABASE = b"SQLite format 3\0"
_ELSEWHERE = "choose another output."


def refuse_stores(path: Path) -> None:
    if found := _IN_A_STORE.match(str(_place(path))):
        raise InputError(
            f"{path} is part of an MLflow store ({found[0]}), whose versions and runs would be damaged.", _ELSEWHERE
        )


def require_replaceable_files(paths: Sequence[Path], overwrite: bool, needed: Sequence[Source] = ()) -> None:
    """Refuse to write over a folder, a database or a file of the `needed` sources, or any file without `overwrite`."""
    for source in needed:
        own = _real_files(source)
        if lost := [path for path in paths if _place(path) in own]:
            raise InputError(f"{some(lost)} would be replaced, but is a file of {source.label}.", _ELSEWHERE)
    for path in paths:
        refuse_stores(path)
        if _is_database(path):
            raise InputError(f"{path} is a database, such as an MLflow store or a hook queue.", _ELSEWHERE)
    refuse_existing(paths, overwrite)


def refuse_losing_a_program(source: Source, paths: Sequence[Path]) -> None:
    """Refuse to put plain weights in the place of a source that holds its network too."""
    if any(_place(path) in _real_files(source) for path in paths) and source.checkpoint.is_program:
        raise InputError(f"{source.label} holds a network, and only its weights would take its place.", _ELSEWHERE)


def require_replaceable_folder(path: Path, overwrite: bool, source: Source, others: Sequence[Source]) -> None:
    """Refuse to put a model in the place of anything but an empty folder or, with `overwrite`, one model."""
    if (target := folder_in_the_way(path)) is None:
        return
    is_in_place = source.origin.version is None and is_at(source, path)
    for parent in others if is_in_place else [source, *others]:
        if any(file.is_relative_to(target) for file in _real_files(parent)):
            raise InputError(f"replacing {path} would lose {parent.label}, which this job reads.", _ELSEWHERE)
    with closing(Files(LocalLocation(target))) as files:
        held = _one_model(files.without_scratch(), path, source)
    if held and not overwrite:
        raise InputError(
            f"{path} already exists, and holds {held}.", "pass --overwrite to replace it, or choose another output."
        )


def require_empty_folder(path: Path) -> None:
    """Refuse to put a folder in the place of anything but an empty one."""
    if (target := folder_in_the_way(path)) is not None:
        with os_errors("write", path):
            if names := os.listdir(target):
                raise InputError(f"{path} already exists, and holds {_outline(names)}.", "name a new or empty folder.")


def is_at(source: Source, folder: Path) -> bool:
    root = source.container.files.root
    return isinstance(root, LocalLocation) and os.path.realpath(root.path) == os.path.realpath(folder)


def _one_model(files: Files, shown: Path, source: Source) -> str | None:
    """Describe the model that the files make up, or return None if there are none. Anything else is refused."""
    if not (everything := list(filterfalse(_EXPENDABLE.fullmatch, [*files.paths, *files.unlisted]))):
        return None
    hint = "--overwrite replaces one model and nothing else; choose another output, or move those files away."
    container = source.container
    try:
        model, why = model_folder(files, container.entry if is_at(source, shown) else None, container.decoder), ""
    except InputError as error:
        model, why = None, f" ({error.message})"
    if model is None:
        raise InputError(f"{shown} is not one model{why}: replacing it would lose {_outline(everything)}.", hint)
    others = [path for path in other_checkpoints(model) if path not in container.files.sizes]
    stores = [path for path in model.carried if _IN_A_STORE.match(path)]
    if lost := [
        *model.stale,
        *others,
        *stores,
        *filterfalse(_EXPENDABLE.fullmatch, model.left_behind),
    ]:
        raise InputError(f"{shown} holds more than its model: replacing it would lose {_outline(lost)}.", hint)
    return f"a {model.kind} model of {counted(len(model.files.paths), 'file')}: {_outline(model.files.paths)}"


def _outline(paths: Sequence[str]) -> str:
    return some(sorted({"".join(path.partition("/")[:2]) for path in paths}), 12)


def _place(path: Path) -> Path:
    """Where writing to `path` leads. A link to a folder is followed, but a link to a file is itself replaced."""
    return Path(os.path.realpath(path) if os.path.isdir(path) else Path(os.path.realpath(path.parent), path.name))


def _real_files(source: Source) -> set[Path]:
    """The source's files on this machine: both where they are named and, for links, where their bytes are."""
    places = map(source.container.files.location, source.container.own_files.values())
    paths = [place.path for place in places if isinstance(place, LocalLocation)]
    return {*map(_place, paths), *(Path(os.path.realpath(path)) for path in paths)}


def _is_database(path: Path) -> bool:
    with suppress(OSError):
        if path.is_file() and not path.is_symlink():
            with path.open("rb") as file:
                return file.read(len(_DATABASE)) == _DATABASE
    return False
