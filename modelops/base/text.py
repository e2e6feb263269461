"""Decoding text files that people wrote, and formatting text for messages."""

import difflib
import io
import json
import re
import reprlib
import shlex
from collections.abc import Iterable

from modelops.base.errors import InputError

# Azure's URIs have the container where others have the user.
_USER_INFO = re.compile(r"(\b(?:wasbs?|abfss?)://[^/\s:@]+@(?![^/\s]*@))|(?<=://)[^/\s]*@", re.I)
_QUERY = re.compile(r"(\b(?:https?|postgres|mysql|mssql)[\w+]*://[^\s?'\"]*|url: /[^\s?'\"]*)\?[^\s'\"]*", re.I)
LFS_POINTER = b"version https://git-lfs"


def decode_text(raw: bytes, name: str) -> str:
    """Decode UTF-8, with or without a byte order mark, to text with plain newlines."""
    try:
        text = io.TextIOWrapper(io.BytesIO(raw), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"{name}, line {line}: the text is not UTF-8.", "save the file as UTF-8.") from None
    if found := re.search("[\0\x1a]", text):  # valid UTF-8, but a reader would take it for part of a word
        line = text.count("\n", 0, found.start()) + 1
        raise InputError(f"{name}, line {line}: {found[0]!a} is not text.", "save the file as plain UTF-8.")
    return text


def refuse_pointer(content: bytes, name: object) -> None:
    if content.startswith(LFS_POINTER):
        raise InputError(f"{name} is a Git LFS pointer, not the file itself.", "fetch it with `git lfs pull`.")


def ascii_in(raw: bytes) -> str:
    """The ASCII characters of a file, to search for a key in. A config is then refused for its encoding, not missed."""
    return raw.decode("ascii", "ignore").replace("\0", "").replace("\r", "\n")


def invalid_json(name: object, error: json.JSONDecodeError, hint: str) -> InputError:
    found = f", at {error.doc[error.pos]!a}" if error.pos < len(error.doc) else ""
    return InputError(f"{name}, line {error.lineno}: this is not valid JSON: {error.msg}{found}.", hint)


def without_credentials(text: str) -> str:
    """Remove user names, passwords and query strings (which sign URLs) from every URL in `text`."""
    return _QUERY.sub(r"\1", _USER_INFO.sub(r"\1", text))


def command(*words: object) -> str:
    """A modelops command for a message, quoted so that it can be pasted into a shell."""
    return f"`{shlex.join(['modelops', *map(str, words)])}`"


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest of the `known` names, or else all of them."""
    names = {name.lower(): name for name in known}
    if close := difflib.get_close_matches(word.lower(), names, n=1):
        return f"did you mean '{names[close[0]]}'?"
    return f"the valid names are {some(names.values(), 30)}." if names else "there are none to choose from."


def some(items: Iterable[object], limit: int = 5) -> str:
    """Join the first `limit` items with commas, and say how many more there are."""
    texts = [str(item) for item in items]
    more = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + more


def ended(text: str) -> str:
    """End `text` with a full stop, unless it is a question."""
    return text if text.endswith("?") else f"{text.rstrip('.')}."


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def size_text(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 1000:
            return f"{size:.0f} B" if unit == "B" else f"{size:.2f} {unit}"
        size /= 1000
    return f"{size:.2f} TB"


def number_text(value: float) -> str:
    return f"{int(value):,}" if float(value).is_integer() and abs(value) < 1e15 else f"{value:.6g}"


def short_text(value: object) -> str:
    try:
        return reprlib.repr(value)
    except ValueError:  # Python refuses to print an integer of thousands of digits
        return f"<{type(value).__name__}>"
