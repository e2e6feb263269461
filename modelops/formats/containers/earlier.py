"""Which files in a folder belong to the model that was there before, so that a loader would mix them with a new one."""

import posixpath
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path

from modelops.base import limits
from modelops.base.errors import InputError
from modelops.checkpoint.config import parse_json
from modelops.checkpoint.known_classes import TOKENIZER_FILE
from modelops.checkpoint.training import is_training_file
from modelops.formats.containers.folders.networks import ADAPTER, SHARD, Naming, rank
from modelops.formats.containers.folders.recognising import listed_parts
from modelops.formats.containers.mlmodel import MLMODEL
from modelops.storage.local import LocalLocation
from modelops.storage.location import safe_path
from modelops.storage.publish import was_interrupted

_LISTS = ("model_index.json", "modules.json")
_MLFLOW_FOLDERS = ("model", "data", "components/*", "peft")
_TEMPLATES = "additional_chat_templates"
_SETTINGS = re.compile(
    r"((generation|(video_|audio_)?(pre)?processor|audio_tokenizer|quanti[sz](e|ation)|scheduler|router|sentence_\w+)_)?"
    r"config\.json|config_sentence_transformers\.json|model_index\.json|modules\.json|trainer_state\.json"
    r"|training_args\.bin|MLmodel"
)


def earlier_files(folder: Path, arriving: Collection[str]) -> list[str]:
    """List the files in `folder` that a loader would use with the `arriving` ones, or in their place.

    The weights come first. An adapter displaces an earlier adapter, but not the base that it is added to.
    """
    roles = {(posixpath.dirname(path), _role(posixpath.basename(path))) for path in arriving}
    brought = {role for _, role in roles}
    is_whole_model = "settings" in brought and ("weights" in brought or MLMODEL in arriving)
    if not is_whole_model and any(naming.variant for naming in _namings(arriving)):
        roles = {(inner, role) for inner, role in roles if role != "weights"}  # a variant is loaded only on request
    parts = set(_earlier_parts(folder)) if is_whole_model else set()
    found: list[str] = []
    for inner in {inner for inner, _ in roles} | parts:
        there = {path.name: _role(path.name) for path in (folder / inner).glob("*") if not path.is_dir()}
        leaving = {role for place, role in roles if place == inner and role in ("weights", "adapter", "tokenizer")}
        held_a_model = inner in parts or "weights" in there.values() or was_interrupted(folder)
        if is_whole_model and held_a_model:
            leaving |= {"weights", "tokenizer", "settings"}
        if "weights" in leaving:
            leaving.add("adapter")
        if "tokenizer" in leaving:
            there |= {
                f"{_TEMPLATES}/{path.name}": "tokenizer" for path in (folder / inner / _TEMPLATES).glob("*.jinja")
            }
        found += [posixpath.join(inner, name) for name, role in there.items() if role in leaving]
    # A loader that misses its first choice takes the next, so the first choice must be the last of the weights to go.
    return sorted(sorted(found), key=lambda path: (holds_weights(path), *_rank(path)), reverse=True)


def holds_weights(path: str) -> bool:
    """Whether a loader takes a file of this name for weights, or for their index."""
    name = posixpath.basename(path)
    return bool(Naming.of(name) or SHARD.fullmatch(name) or name == ".metadata" or name.endswith(".distcp"))


def _namings(paths: Collection[str]) -> Iterator[Naming]:
    return filter(None, (Naming.of(posixpath.basename(path)) for path in paths))


def _rank(path: str) -> tuple[bool, ...]:
    naming = Naming.of(name := posixpath.basename(path))
    return naming is None or naming.variant is not None, *rank(name)


def _role(name: str) -> str | None:
    if name == "adapter_config.json" or (name.startswith(ADAPTER) and holds_weights(name)):
        return "adapter"
    if holds_weights(name):
        return "weights"
    if TOKENIZER_FILE.fullmatch(name):
        return "tokenizer"
    return "settings" if _SETTINGS.fullmatch(name) or is_training_file(name) else None


def _earlier_parts(folder: Path) -> Iterator[str]:
    """The folders that the earlier model's lists of parts name, with the top one. Linked folders may be shared."""
    inner = (
        [path for pattern in _MLFLOW_FOLDERS for path in folder.glob(pattern)] if (folder / MLMODEL).exists() else []
    )
    for name in (*_LISTS, MLMODEL):
        if (folder / name).is_file():
            yield ""
    for name in _LISTS:
        with suppress(InputError):
            body = parse_json(LocalLocation(folder / name).read_bytes(limits.MAX_SIDECAR_BYTES), name)
            inner += [folder / safe_path(part) for part in listed_parts(body) if part]
    yield from (path.relative_to(folder).as_posix() for path in inner if not path.is_symlink())
