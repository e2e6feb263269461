"""Which of an origin's files are the model: a folder as a whole, or one checkpoint."""

import posixpath
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from itertools import filterfalse
from typing import NamedTuple

from modelops.base.errors import InputError, UnsupportedError
from modelops.base.text import some
from modelops.formats.containers.container import Packing
from modelops.formats.containers.folders.finding import (
    FolderPacking,
    find_model,
    is_in_hidden_folder,
    without_hidden_folders,
)
from modelops.formats.containers.folders.networks import Naming
from modelops.formats.containers.folders.whole import require_whole
from modelops.formats.containers.pieces import pieces_among, refuse_folder_of_pieces
from modelops.jobs.plugins.installed import container
from modelops.jobs.source.resolve import Origin
from modelops.jobs.source.sidecars import is_support
from modelops.storage.files import Files

# What trainers save beside a sharded model. None of it may be taken for the model, or offered in its place.
_TRAINER_STATE = re.compile(r"(training_args|optimizer|scheduler|scaler|meta|(rng_state|random_states)(_\d+)?)\.\w+")


class Choice(NamedTuple):
    """The files that were chosen as the model. Each field means the same as in `Source`."""

    files: Files
    found: Packing
    file: str | None
    left_behind: Sequence[str] = ()


def choose(origin: Origin, file: str | None, needs_whole_model: bool) -> Choice:
    """Choose what `file` names, or else the origin's only model.

    A piece of a model, such as a shard, is chosen only if `file` names it and `needs_whole_model` is false.
    """
    choice = _choose(origin, file, needs_whole_model)
    if needs_whole_model and (file is None or isinstance(choice.found, FolderPacking)):
        refuse_broken_links(choice.files, filterfalse(is_in_hidden_folder, choice.files.broken))
    if needs_whole_model and isinstance(choice.found, FolderPacking):
        require_whole(choice.files, choice.found, origin.label)
    return choice


def refuse_broken_links(files: Files, paths: Iterable[str]) -> None:
    if links := list(paths):
        raise InputError(
            f"{files.root} has links to files that are not there: {some(links)}.",
            "copy or download the whole folder, or remove those links.",
        )


def _choose(origin: Origin, file: str | None, needs_whole_model: bool) -> Choice:
    files, ours = origin.files, origin.folder
    if ours is not None and ours.flavour.folder is None:
        entry = origin.pick(file, [ours.flavour.checkpoint], [ours.flavour.checkpoint], "checkpoint")
        if needs_whole_model and (refusal := pieces_among(files).get(entry)):
            raise refusal
        return Choice(files, Packing(entry), entry)
    recorded = ours.flavour.checkpoint.removeprefix(ours.prefix) if ours else None
    files = ours.content if ours else files.without_scratch()
    is_open_choice = files.is_folder and file is None
    if is_open_choice:
        if choice := _model_folder(origin, files, recorded, None):
            return choice
        refuse_folder_of_pieces(files.paths, origin.label)
    pieces = pieces_among(files) if needs_whole_model or is_open_choice else {}
    entry = origin.pick(file, files.paths, _whole_checkpoints(files, pieces, is_open_choice), "checkpoint")
    if files.is_folder and _stands_for_a_folder(entry):
        folder, name = posixpath.split(entry)
        if choice := _model_folder(origin, files.within(folder), name, entry):
            return choice
    if entry in pieces:
        raise pieces[entry]
    return Choice(files, Packing(entry), entry if files.is_folder else None)


def _model_folder(origin: Origin, files: Files, entry: str | None, file: str | None) -> Choice | None:
    files, left_behind = without_hidden_folders(files)
    if (packing := find_model(files, entry)) is None:
        return None
    has_parts = packing.flavours or packing.kind in ("diffusers", "sentence-transformers")
    if has_parts and (links := [path for path in files.unlisted if path in left_behind]):
        raise InputError(
            f"{origin.label} may have parts that modelops cannot see: {some(links)}.",
            "each is a link to a folder or to nothing, or may not be read; replace it with a copy, or remove it.",
        )
    return Choice(files, packing, file, left_behind)


def _whole_checkpoints(files: Files, pieces: Mapping[str, UnsupportedError], is_open_choice: bool) -> list[str]:
    """What `--file` can pick. An index stands for its shards, and DCP's `.metadata` for its pieces."""
    folders = [path for path in files.paths if _stands_for_a_folder(path) and not is_support(posixpath.dirname(path))]
    lone = [found.entry for found in container().find(files) if not is_support(found.entry)]
    if not pieces:
        return [path for path in folders if posixpath.dirname(path) not in map(posixpath.dirname, lone)] + lone
    whole = [path for path in lone if path not in pieces and not _TRAINER_STATE.fullmatch(posixpath.basename(path))]
    indexed = set(map(posixpath.dirname, folders))
    unjoined = [refusal for path, refusal in pieces.items() if posixpath.dirname(path) not in indexed]
    if is_open_choice and unjoined and (folders or len(whole) != 1 or whole != lone):
        others = (
            f" Or pick another checkpoint with --file: {some(map(shlex.quote, folders + whole), 12)}."
            if folders or whole
            else ""
        )
        raise UnsupportedError(unjoined[0].message, f"{unjoined[0].hint}{others}")
    return folders + whole


def _stands_for_a_folder(path: str) -> bool:
    name = posixpath.basename(path)
    return name == ".metadata" or (name.endswith(".json") and Naming.of(name) is not None)
