"""Resolving the row numbers and speaker names that a user typed to the rows of a table."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from typing import TypeAlias

from modelops.base.errors import InputError
from modelops.base.forms import noting, raise_all
from modelops.base.text import counted, some, suggest

Speaker: TypeAlias = int | str

_COMMA = re.compile("[,\N{FULLWIDTH COMMA}]")
_NUMBER = re.compile(r"-?[0-9]{1,18}")
_LIST_THEM = "list them with `modelops inspect`."


def parse_speakers(value: object) -> tuple[Speaker, ...]:
    """Parse a list of speakers, sorted and without repeats, so that the same list in another order is the same job."""
    words = set()
    for item in value if isinstance(value, list | tuple | set | frozenset | range) else [value]:
        if isinstance(item, bool) or not isinstance(item, int | str):
            raise ValueError("give row numbers or names, such as 1,3 or alto,bass")
        words |= {word.strip() for word in _COMMA.split(str(item))} - {""}
    # A word such as 007 stays text, since it may be a name.
    numbers = {word: int(word) for word in words if _NUMBER.fullmatch(word) and str(int(word)) == word}
    return (*sorted(numbers.values()), *sorted(words - numbers.keys()))


def listed_rows(flag: str, speakers: Iterable[Speaker], count: int, names: Mapping[str, int] | None) -> set[int]:
    """Return the rows that `speakers` name in a table of `count` rows. All unknown speakers are reported at once."""
    listed, problems = set(), list[InputError]()
    for speaker in speakers:
        with noting(problems):
            listed.add(_row_of(flag, speaker, count, names))
    raise_all(f"{flag} does not fit the checkpoint", problems)
    return listed


def dropped_rows(flag: str, speakers: Iterable[Speaker], count: int, names: Mapping[str, int] | None) -> list[int]:
    """The rows that `--drop` or `--retain` removes from a table of `count`: at least one, and not all."""
    listed = listed_rows(flag, speakers, count, names)
    dropped = listed if flag == "--drop" else set(range(count)) - listed
    if not dropped:
        raise InputError(f"{flag} names every speaker, so there is none to drop.", "leave at least one out of it.")
    if len(dropped) == count:
        raise InputError(f"{flag} names every speaker, so none would be kept.", "leave at least one out of it.")
    return sorted(dropped)


def misleading_numbers(speakers: Iterable[Speaker], count: int, names: Mapping[str, int]) -> list[int]:
    """Return the numbers in `speakers` that are read as rows, but are also the name of a speaker in another row."""
    return [row for row in speakers if isinstance(row, int) and row < count and names.get(str(row), row) != row]


def _row_of(flag: str, speaker: Speaker, count: int, names: Mapping[str, int] | None) -> int:
    if isinstance(speaker, int) and 0 <= speaker < count:
        return speaker
    word, known = str(speaker), names or {}
    if word in known:
        return known[word]
    if _NUMBER.fullmatch(word):
        if 0 <= int(word) < count:
            return int(word)
        raise InputError(
            f"the checkpoint has {counted(count, 'speaker')} (0-{count - 1}), but {flag} names {word}.", _LIST_THEM
        )
    if names is None:
        raise InputError(
            f"{flag} names '{word}', but the checkpoint has no spk_map.json to look names up in.",
            "give row numbers, add --with spk_map.json, or import the whole experiment folder.",
        )
    if (row := row_named(word, names)) is None:
        raise InputError(f"spk_map.json has no speaker named '{word}'.", suggest(word, names))
    return row


def row_named(word: str, names: Mapping[str, int]) -> int | None:
    """Return the row of the speaker named `word`, or None. Without an exact match, case and width are ignored."""
    if word in names:
        return names[word]
    alike = {name: row for name, row in names.items() if _folded(name) == _folded(word)}
    if len(set(alike.values())) > 1:
        raise InputError(f"'{word}' could be any of the speakers {some(alike)}.", "type the name exactly.")
    return next(iter(alike.values()), None)


def _folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).strip().casefold()
