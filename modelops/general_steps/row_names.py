"""What the rows of a checkpoint's weights stand for: its labels, tokens and speakers."""

import posixpath
import re
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from modelops.base.bounds import parse_bounded
from modelops.base.errors import InputError
from modelops.base.text import decode_text
from modelops.base.yaml_text import load_yaml, plain
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.config import parse_json
from modelops.checkpoint.known_classes import VOCABULARY_FILE, is_vocabulary

_SETTING = re.compile(
    r"id2label|label2id|labels|(label|class)_names|classes|class_to_idx|vocab(ulary)?|speakers|spk_(ids|map)", re.I
)
_FILE = re.compile(
    rf"{VOCABULARY_FILE.pattern}|(tokenizer_config|\w+_vocab|added_tokens|spk_map|lang_map|speakers|speaker_ids)\.json"
    r"|(tokens|labels|classes|dict(ionary)?([-_.].*)?)\.txt|.*\.(spm|tiktoken)",
    re.I,
)


def differing_row_names(ours: Checkpoint, theirs: Checkpoint) -> list[str]:
    """List the files and settings in which both checkpoints name their rows, and name them differently."""
    first, second = dict(_row_names(ours)), dict(_row_names(theirs))
    found = [name for name in first if None not in (first[name], second.get(name)) and first[name] != second[name]]
    # Tokenizers that have no file in common cannot be shown to be the same.
    own, other = (set(filter(is_vocabulary, side)) for side in (first, second))
    return found + (sorted(own) if other and own.isdisjoint(other) else [])


def _row_names(checkpoint: Checkpoint) -> Iterator[tuple[str, Any]]:
    yield from _settings(checkpoint.tree, "")
    # A parent's files are compared by their paths from its own config, which an MLflow model keeps in a subfolder.
    root = posixpath.commonpath([posixpath.dirname(path) for path in checkpoint.configs] or [""])
    for path in (*checkpoint.carried, *checkpoint.sidecars):
        name = path.removeprefix(f"{root}/").lower()
        if _FILE.fullmatch(posixpath.basename(name)):
            raw = (
                checkpoint.sidecars[path]
                if path in checkpoint.sidecars
                else b"".join(checkpoint.carried[path].chunks())
            )
            yield name, _without_options(posixpath.basename(name), _parsed(raw, name))
        elif path in checkpoint.sidecars:
            yield from _settings(_parsed(checkpoint.sidecars[path], name), posixpath.dirname(name))


def _settings(document: Any, folder: str) -> Iterator[tuple[str, Any]]:
    """Yield each list or map of names in a config, at any depth, by its key."""
    for key, value in document.items() if isinstance(document, Mapping) else ():
        if _SETTING.fullmatch(str(key)) and isinstance(value, Mapping | list | tuple):
            items = dict(value.items() if isinstance(value, Mapping) else enumerate(value))
            if items and all(isinstance(item, str | int) for item in items.values()):
                yield posixpath.join(folder, key.lower()), {str(row): str(item) for row, item in items.items()}
        yield from _settings(value, folder)


def _without_options(name: str, content: Any) -> Any:
    """A tokenizer's tokens, without options such as padding, which vary between the saves of one run."""
    with suppress(KeyError, TypeError, AttributeError):
        if name == "tokenizer.json":
            vocabulary = content["model"]["vocab"]
            tokens = vocabulary if isinstance(vocabulary, dict) else {item[0]: n for n, item in enumerate(vocabulary)}
            return tokens | {item["content"]: item["id"] for item in content.get("added_tokens", ())}
        if name == "tokenizer_config.json":
            return {row: item["content"] for row, item in content["added_tokens_decoder"].items()}
    return None if name == "tokenizer_config.json" else content


def _parsed(raw: bytes, name: str) -> Any:
    """A file's values, however it was formatted, or else its bytes."""
    with suppress(InputError, ValueError):
        match posixpath.splitext(name)[1]:
            case ".json":
                return parse_json(raw, name)
            case ".yaml" | ".yml":
                return plain(load_yaml(raw, name, repeated_keys=True))
            case ".toml":
                return parse_bounded(tomllib.loads, decode_text(raw, name), name)
            case ".txt":
                return decode_text(raw, name).rstrip("\r\n").replace("\r\n", "\n")
    return raw
