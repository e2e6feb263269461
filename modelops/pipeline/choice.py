"""Which of an origin's files is the checkpoint."""

import posixpath
import re

from modelops.core.errors import UnsupportedError
from modelops.core.text import some
from modelops.formats.pieces import pieces_among
from modelops.pipeline.plugins import container
from modelops.pipeline.resolve import Origin
from modelops.pipeline.sidecars import is_support

# What trainers save beside a sharded model. None of it may be taken for the model, or offered in its place.
_TRAINER_STATE = re.compile(r"(training_args|optimizer|scheduler|scaler|meta|(rng_state|random_states)(_\d+)?)\.\w+")


def choose_entry(origin: Origin, file: str | None, needs_whole_model: bool) -> str:
    """The path of the checkpoint. A piece of a model is never chosen unasked, nor at all if `needs_whole_model`."""
    if origin.folder:
        paths = usual = [origin.folder.flavour.checkpoint]
    else:
        paths = origin.files.paths
        usual = [found.entry for found in container().find(origin.files) if not is_support(found.entry)]
    is_open_choice = file is None and origin.files.is_folder and not origin.folder
    pieces = pieces_among(origin.files) if needs_whole_model or is_open_choice else {}
    if pieces and not origin.folder:
        whole = [
            path for path in usual if path not in pieces and not _TRAINER_STATE.fullmatch(posixpath.basename(path))
        ]
        if is_open_choice and not (len(whole) == 1 and whole == usual):
            refusal = next(iter(pieces.values()))
            others = f" Or pick another checkpoint with --file: {some(whole, 12)}." if whole else ""
            raise UnsupportedError(refusal.message, f"{refusal.hint}{others}")
        usual = whole
    entry = origin.pick(file, paths, usual, "checkpoint")
    if entry in pieces:
        raise pieces[entry]
    return entry
