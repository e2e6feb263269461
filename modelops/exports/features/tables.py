"""The recipe's text files: the vocabulary, the labels, and the scp that says where each matrix is."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from modelops.base.errors import InputError, listed
from modelops.base.text import decode_text
from modelops.exports.features.kaldi import Span

RESERVED = ("blank", "UNK")
UNKNOWN_ID = 1

_OFFSET = re.compile(r":([0-9]{1,18})$")
_SPAN = re.compile(r"([0-9]{1,10}):([0-9]{1,10})")
_SCP_HINT = "a line is an id, then FILE:OFFSET or FILE, optionally followed by [r0:r1] or [r0:r1,c0:c1]."


@dataclass(frozen=True, slots=True)
class Entry:
    """One line of the scp."""

    id: str
    line: int
    path: str
    offset: int
    rows: Span | None
    columns: Span | None


def parse_vocabulary(raw: bytes, name: str) -> dict[str, int]:
    """Map each token to its id. A line with several fields is a lexicon entry: a word, and then its tokens."""
    tokens = [token for _, first, rest in _lines(raw, name) for token in rest.split() or [first]]
    if not tokens:
        raise InputError(f"the vocabulary {name} is empty.")
    return {token: number for number, token in enumerate(dict.fromkeys([*RESERVED, *tokens]))}


def parse_labels(raw: bytes, name: str) -> dict[str, str]:
    """Each utterance's tokens, as text."""
    labels: dict[str, str] = {}
    for number, utterance, text in _lines(raw, name):
        if labels.setdefault(utterance, text) != text and labels[utterance].split() != text.split():
            raise InputError(f"{name}, line {number}: utterance {utterance} has another label on an earlier line.")
    return labels


def parse_scp(raw: bytes, name: str) -> list[Entry]:
    entries: dict[str, Entry] = {}
    problems = []
    for number, utterance, location in _lines(raw, name):
        try:
            if utterance in entries:
                raise ValueError(f"is on line {entries[utterance].line} already")
            entries[utterance] = _entry(utterance, number, location)
        except ValueError as error:
            problems.append(f"line {number}: utterance {utterance} {error}.")
    if problems:
        raise InputError(listed(f"{name} cannot be used", problems), _SCP_HINT)
    if not entries:
        raise InputError(f"{name} lists no utterances, so the export would be empty.")
    return list(entries.values())


def is_command(location: str) -> bool:
    return location.startswith("|") or location.endswith("|")


def _entry(utterance: str, line: int, location: str) -> Entry:
    spans: list[Span | None] = [None, None]
    if location.endswith("]") and "[" in location:
        location, _, ranges = location[:-1].rpartition("[")
        parts = "".join(ranges.split()).split(",")
        if len(parts) > 2:
            raise ValueError(f"has the range [{ranges}], which is not rows and columns")
        location, spans[: len(parts)] = location.rstrip(), map(_span, parts)
    offset = _OFFSET.search(location)
    path = location[: offset.start()].rstrip() if offset else location
    if is_command(path):
        raise ValueError("has a shell pipe (|) for its location, and modelops never runs a command")
    if not path:
        raise ValueError("has no location")
    return Entry(utterance, line, path, int(offset[1]) if offset else 0, *spans)


def _span(text: str) -> Span | None:
    if text in (":", ""):
        return None
    if not (found := _SPAN.fullmatch(text)) or int(found[1]) > int(found[2]):
        raise ValueError(f"has the range {text}, which is not FIRST:LAST")
    return Span(int(found[1]), int(found[2]))


def _lines(raw: bytes, name: str) -> Iterator[tuple[int, str, str]]:
    """The number, first field and remainder of each line that is not blank."""
    for number, line in enumerate(decode_text(raw, name).split("\n"), 1):
        # Joining files with `cat` leaves byte order marks in the middle.
        if fields := line.lstrip("\ufeff").split(None, 1):
            yield number, fields[0], "".join(fields[1:]).rstrip()
