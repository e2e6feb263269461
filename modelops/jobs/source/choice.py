"""Which of an origin's files are the model: a folder as a whole, or one checkpoint."""

import posixpath

from modelops.formats.containers.container import Container, Decoder
from modelops.formats.containers.finding import model_folder, one_file, stands_for_a_folder, whole_checkpoints
from modelops.formats.containers.pieces import pieces_among, refuse_folder_of_pieces
from modelops.jobs.source.resolve import Origin


def choose(
    origin: Origin, file: str | None, decoder: Decoder, needs_whole_model: bool
) -> tuple[Container, str | None, str]:
    """Choose what `file` names, or else the origin's only model, as a `Source`'s container, file and prefix.

    A piece of a model, such as a shard, is chosen only if `file` names it and `needs_whole_model` is false.
    """
    files, ours = origin.files, origin.folder
    if ours is not None and ours.flavour.folder is None:
        entry = origin.pick(file, [ours.flavour.checkpoint], [ours.flavour.checkpoint], "checkpoint")
        if needs_whole_model and (refusal := pieces_among(files).get(entry)):
            raise refusal
        return one_file(files, entry, decoder, ours.flavour.sidecars), entry, ""
    files, prefix = (ours.content, ours.prefix) if ours else (files.without_scratch(), "")
    is_open_choice = files.is_folder and file is None
    if is_open_choice:
        recorded = ours.flavour.checkpoint.removeprefix(prefix) if ours else None
        if model := model_folder(files, recorded, decoder, is_stored=bool(origin.stored) and not needs_whole_model):
            return model, None, prefix
        refuse_folder_of_pieces(files.paths, origin.label)
    pieces = pieces_among(files) if needs_whole_model or is_open_choice else {}
    entry = origin.pick(file, files.paths, whole_checkpoints(files, pieces, is_open_choice), "checkpoint")
    if files.is_folder and stands_for_a_folder(entry):
        folder, name = posixpath.split(entry)
        if model := model_folder(files.within(folder), name, decoder):
            return model, entry, prefix + entry.removesuffix(name)
    if entry in pieces:
        raise pieces[entry]
    return one_file(files, entry, decoder), entry if files.is_folder else None, prefix
