"""Finding the container that some files make up. Jobs get their containers here, and know no particular one."""

import posixpath
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from modelops.base.errors import CheckError, InputError, UnsupportedError
from modelops.base.text import some
from modelops.formats.containers.container import Arrangement, Container, Decoder, has_checkpoint_suffix
from modelops.formats.containers.distributed.folder import Distributed
from modelops.formats.containers.distributed.metadata import is_distributed
from modelops.formats.containers.family_files import is_support
from modelops.formats.containers.folders.folder import ModelFolder, may_be_weights
from modelops.formats.containers.folders.networks import Naming, with_index
from modelops.formats.containers.folders.recognising import CHECKPOINT, config_of, held_by_mlflow, is_stale, model_at
from modelops.formats.containers.mlflow_model import MlflowCheckpoint, MlflowModel
from modelops.formats.containers.mlmodel import FLAVOUR, MLMODEL, read_flavours
from modelops.formats.containers.one_file import OneFile
from modelops.storage.files import Files

_NO_PART_OF_A_MODEL = re.compile(r"(?:^|.*?/)(__pycache__/|\.(?!metadata/?$)[^/]*/?)")
"""What is hidden, and so may hold secrets, apart from the index of a distributed checkpoint."""
# What trainers save beside a sharded model. None of it may be taken for the model, or offered in its place.
_TRAINER_STATE = re.compile(r"(training_args|optimizer|scheduler|scaler|meta|(rng_state|random_states)(_\d+)?)\.\w+")


def one_file(files: Files, entry: str, decoder: Decoder, sidecars: Iterable[str] | None = None) -> Container:
    """The checkpoint in the file `entry`. Unless `sidecars` has their paths, its family finds them."""
    named = None if sidecars is None else {posixpath.basename(path): path for path in sidecars}
    return OneFile(files=files, entry=entry, decoder=decoder, sidecars=named)


def model_folder(files: Files, entry: str | None, decoder: Decoder, *, is_stored: bool = False) -> Container | None:
    """The model that a whole folder makes up, or None if it is not one. `entry` picks a variant.

    Of a folder that `is_stored`, no file is left behind: an earlier release may have stored hidden ones.
    """
    hidden = {path: found[0] for path in files.paths if (found := _NO_PART_OF_A_MODEL.match(path))}
    everything, files = files, files.within("", (path for path in files.paths if path not in hidden))
    model = Distributed.of(files, decoder) if is_distributed(files.paths) else _with_networks(files, entry, decoder)
    if model is None:
        return None
    links = visible(files.unlisted)
    if links and (model.flavours or model.kind in ("diffusers", "sentence-transformers")):
        raise InputError(
            f"{files.root} may have parts that modelops cannot see: {some(links)}.",
            "each is a link to a folder or to nothing, or may not be read; replace it with a copy, or remove it.",
        )
    if is_stored:
        return replace(model, files=everything)
    model = replace(model, left_behind=[*dict.fromkeys(hidden.values()), *links])
    return _without_spare_weights(model) if files.root.uri.startswith("hf://") else model


def _without_spare_weights(model: Container) -> Container:
    """A model on the Hub, without the other copies of its weights, which are often most of a repository."""
    files = model.files
    size = sum(files.sizes[path] for path in model.weight_files)
    # Beside an adapter, other weights are no copy: they were trained with it.
    others = other_checkpoints(model) if model.kind != "peft" and not model.flavours else []
    spare = {*model.stale, *(path for path in others if path.startswith("original/") or 4 * files.sizes[path] >= size)}
    return replace(
        model,
        files=files.within("", (path for path in files.paths if path not in spare)),
        carried=tuple(path for path in model.carried if path not in spare),
        stale=(),
        left_behind=[*sorted(spare), *model.left_behind],
    )


def found_again(files: Files, written: Arrangement, decoder: Decoder) -> Container:
    """The container of files that have just been written, as any later command will find it."""
    if not written.is_folder:
        return one_file(files, written.own_entry, decoder, (path for path in files.paths if path != written.own_entry))
    if (model := model_folder(files, written.entry, decoder)) is None:
        raise CheckError("the files that were written do not make up a model.")
    return model


def whole_checkpoints(files: Files, pieces: Mapping[str, UnsupportedError], is_open_choice: bool) -> list[str]:
    """What `--file` can pick. An index stands for its shards, and DCP's `.metadata` for its pieces."""
    folders = [path for path in files.paths if stands_for_a_folder(path) and not is_support(posixpath.dirname(path))]
    lone = [path for path in files.paths if has_checkpoint_suffix(path) and not is_support(path)]
    if not pieces:
        return [path for path in folders if posixpath.dirname(path) not in map(posixpath.dirname, lone)] + lone
    whole = [path for path in lone if path not in pieces and not _TRAINER_STATE.fullmatch(posixpath.basename(path))]
    indexed = set(map(posixpath.dirname, folders))
    unjoined = [refusal for path, refusal in pieces.items() if posixpath.dirname(path) not in indexed]
    if is_open_choice and unjoined and (folders or len(whole) != 1 or whole != lone):
        names = some(map(shlex.quote, folders + whole), 12)
        others = f" Or pick another checkpoint with --file: {names}." if names else ""
        raise UnsupportedError(unjoined[0].message, f"{unjoined[0].hint}{others}")
    return folders + whole


def stands_for_a_folder(path: str) -> bool:
    name = posixpath.basename(path)
    return name == ".metadata" or (name.endswith(".json") and Naming.of(name) is not None)


def is_variant(entry: str) -> bool:
    """Whether a weight file is one that a library loads only on request, such as `model.fp16.safetensors`."""
    return (naming := Naming.of(posixpath.basename(entry))) is not None and naming.variant is not None


def other_checkpoints(model: Container) -> list[str]:
    """The files that a model folder carries along, but that may be checkpoints of their own."""
    return [path for path in model.carried if may_be_weights(path)]


def visible(paths: Sequence[str]) -> list[str]:
    """Those of the paths that are not hidden."""
    return [path for path in paths if not _NO_PART_OF_A_MODEL.match(f"{path}/")]


def _with_networks(files: Files, entry: str | None, decoder: Decoder) -> ModelFolder | None:
    flavours = tuple(str(name) for name in read_flavours(files) if name != FLAVOUR)
    found = model_at(files, "", entry) or (held_by_mlflow(files, flavours, entry) if flavours else None)
    if found is None:
        return None
    kind, root, networks = found
    networks = [with_index(files, network) for network in networks]
    configs = {
        path: network.name for network in networks if network.naming and (path := config_of(network)) in files.sizes
    }
    used = {*configs, *(path for network in networks for path in (network.entry, *network.weight_files))}
    others = [path for path in files.paths if path not in used and not (flavours and path == MLMODEL)]
    stale = {path for path in others if is_stale(path, files, kind, root, networks)}
    container = MlflowCheckpoint if kind == CHECKPOINT else MlflowModel if flavours else ModelFolder
    return container(
        files=files,
        decoder=decoder,
        entry=networks[0].entry,
        kind=kind,
        flavours=flavours,
        root=root,
        found=tuple(networks),
        configs=configs,
        carried=tuple(path for path in others if path not in stale),
        stale=tuple(sorted(stale)),
    )
