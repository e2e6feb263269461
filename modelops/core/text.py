"""Text on its way in from people, and on its way out to them."""

import codecs
import difflib
import json
import re
import unicodedata
from collections.abc import Iterable

from modelops.core.errors import InputError

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_LOOKALIKE = re.compile(r"[\u00a0\u2000-\u200b\u202f\u3000\u2018\u2019\u201c\u201d\uff0c\uff1a]")
_USER_INFO = re.compile(r"(?<=://)[^/\s]*@")
_QUERY = re.compile(r"(\b(?:https?|postgres|mysql|mssql)[\w+]*://[^\s?'\"]*|url: /[^\s?'\"]*)\?[^\s'\"]*", re.I)


def decode_text(raw: bytes, name: str) -> str:
    """Decode a text file as editors save it, with plain newlines and no byte order mark."""
    encoding = next((codec for mark, codec in _MARKS if raw.startswith(mark)), "utf-8-sig")
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw[: error.start].count(b"\n") + 1
        raise InputError(f"{name}, line {line}: the text is not UTF-8.", "save the file as UTF-8.") from None
    if "\0" in text:
        raise InputError(f"{name} holds NUL bytes, so it is not UTF-8 text.", "save the file as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")


def lookalike_hint(text: str, at: int | None = None) -> str | None:
    """For text that does not parse: a space or a mark that only looks plain, at the fault if its place is known."""
    if not (found := _LOOKALIKE.search(text) if at is None else _LOOKALIKE.match(text, at)):
        return None
    line, name = text.count("\n", 0, found.start()) + 1, unicodedata.name(found[0]).lower()
    return f"line {line} has a {name} (U+{ord(found[0]):04X}); outside a value, type the plain one."


def invalid_json(name: object, error: json.JSONDecodeError, hint: str) -> InputError:
    message = f"{name}, line {error.lineno}: this is not valid JSON: {error.msg}."
    return InputError(message, lookalike_hint(error.doc, error.pos) or hint)


def without_credentials(text: str) -> str:
    """Remove user names, passwords and query strings (which sign URLs) from every URL in `text`."""
    return _QUERY.sub(r"\1", _USER_INFO.sub("", text))


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest of the `known` names, or else all of them."""
    names = {name.lower(): name for name in known}
    if close := difflib.get_close_matches(word.lower(), names, n=1):
        return f"did you mean '{names[close[0]]}'?"
    return f"the valid names are {some(names.values(), 30)}." if names else "there are none to choose from."


def some(items: Iterable[object], limit: int = 5) -> str:
    """The first few items, and how many more there are."""
    texts = [str(item) for item in items]
    more = f" and {len(texts) - limit} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + more


def ended(text: str) -> str:
    """With a full stop, unless it is a question."""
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
