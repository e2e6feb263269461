"""Speech manifests: Jasper's own JSON list, and JSON Lines with `audio_filepath` and `text`."""

import json
import math
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from modelops.base import limits
from modelops.base.bounds import parse_bounded
from modelops.base.errors import InputError, listed
from modelops.base.text import decode_text, invalid_json

MAX_BYTES = 256 * limits.MIB
MAX_TRANSCRIPT = 100_000

_BLANK = re.compile(r"\s*")
_FORMS = """write one {"audio_filepath": "a.wav", "text": "..."} on each line, or give one of Jasper's own manifests."""


@dataclass(frozen=True)
class Utterance:
    where: str
    """The utterance's line or entry number in the manifest, for messages."""
    audio: Path
    text: str
    offset: float = 0
    seconds: float | None = None
    """The segment's duration, or None to read to the end of the file."""


def parse_manifest(raw: bytes, path: Path) -> list[Utterance]:
    utterances, problems = [], []
    for where, entry in _entries(decode_text(raw, str(path)), path):
        try:
            utterances.append(_utterance(entry, where, path.parent))
        except ValueError as error:
            problems.append(f"{where}: {error}.")
    if problems:
        raise InputError(listed(f"{path} is not a valid manifest", problems, 10), _FORMS)
    if not utterances:
        raise InputError(f"{path} lists no utterances.", _FORMS)
    return utterances


def _entries(text: str, path: Path) -> Iterator[tuple[str, Any]]:
    """The items of a JSON list, or a series of JSON values, each with its place."""
    decoder, line, start, end = json.JSONDecoder(object_pairs_hook=_fields), 1, 0, 0
    while (blank := _BLANK.match(text, end)) and blank.end() < len(text):
        line, start = line + text.count("\n", start, blank.end()), blank.end()
        try:
            value, end = parse_bounded(partial(decoder.raw_decode, idx=start), text, f"{path}, from line {line},")
        except json.JSONDecodeError as error:
            raise invalid_json(path, error, _FORMS) from None
        except ValueError as error:
            raise InputError(f"{path}, from line {line}: {error}.") from None
        if isinstance(value, list):
            yield from ((f"entry {number}", item) for number, item in enumerate(value, 1))
        else:
            yield f"line {line}", value


def _fields(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if fields.setdefault(key.strip().lower(), value) is not value:
            raise ValueError(f"'{key}' is given twice")
    return fields


def _utterance(entry: Any, where: str, folder: Path) -> Utterance:
    if not isinstance(entry, dict):
        raise ValueError("it is not a JSON object")
    name = _original_file(entry["files"]) if "files" in entry else entry.get("audio_filepath")
    if not isinstance(name, str) or not name.strip() or not name.isprintable():
        raise ValueError("it names no audio file in `audio_filepath` or `files`")
    text = entry.get("text", entry.get("transcript"))
    if not isinstance(text, str):
        raise ValueError("it has no string in `text` or `transcript`")
    if len(text) > MAX_TRANSCRIPT:
        raise ValueError(f"its transcript is longer than the limit of {MAX_TRANSCRIPT:,} characters")
    # Only an offset marks a segment. A duration alone describes the whole file, and is often rounded.
    if entry.get("offset") is None:
        return Utterance(where, _found(name, folder), text)
    seconds = None if entry.get("duration") is None else _seconds(entry, "duration")
    return Utterance(where, _found(name, folder), text, _seconds(entry, "offset"), seconds)


def _original_file(files: Any) -> Any:
    """Return the name of the file at speed 1. Jasper also lists faster and slower copies, for training."""
    listing = files if isinstance(files, list) else []
    originals = [file for file in listing if isinstance(file, dict) and file.get("speed", 1) in (1, "1", "1.0")]
    if len(originals) != 1:
        raise ValueError(f"`files` must list one file at speed 1, and lists {len(originals)}")
    return originals[0].get("fname")


def _seconds(entry: dict[str, Any], key: str) -> float:
    try:
        if 0 <= (seconds := float(entry[key])) < math.inf:
            return seconds
    except (TypeError, ValueError, OverflowError):
        pass
    raise ValueError(f"its `{key}` is not a number of seconds")


def _found(name: str, folder: Path) -> Path:
    """Resolve an audio path. A relative one is looked for beside the manifest, and then in the working folder."""
    spellings = [os.path.expanduser(spelling) for spelling in (name, name.strip().replace("\\", "/"))]
    places = [root / spelling for root in (folder, Path()) for spelling in spellings]
    return next(filter(os.path.exists, places), places[0])
