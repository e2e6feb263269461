"""Reference transcripts, spelled as a network would spell what it hears."""

import re
import unicodedata
from collections.abc import Collection
from typing import Any, cast

_ABBREVIATIONS = {
    "capt": "captain",
    "co": "company",
    "col": "colonel",
    "dr": "doctor",
    "drs": "doctors",
    "esq": "esquire",
    "ft": "fort",
    "gen": "general",
    "hon": "honorable",
    "jr": "junior",
    "lt": "lieutenant",
    "ltd": "limited",
    "maj": "major",
    "mr": "mister",
    "mrs": "missus",
    "rev": "reverend",
    "sgt": "sergeant",
    "st": "saint",
}
_SIGNS = {"&": "and", "+": "plus", "%": "percent"}
_CENTS, _PENCE = ("cent", "cents"), ("penny", "pence")
_CURRENCIES = {
    "$": (("dollar", "dollars"), _CENTS),
    "€": (("euro", "euros"), _CENTS),
    "£": (("pound", "pounds"), _PENCE),
}
# Letters that Unicode does not decompose, and the apostrophes that editors type.
_ASCII = {"ß": "ss", "æ": "ae", "œ": "oe", "ø": "o", "đ": "d", "ð": "d", "þ": "th", "ł": "l"} | dict.fromkeys(
    "\u2018\u2019\u02bc", "'"
)
_ABBREVIATION = re.compile(rf"\b({'|'.join(_ABBREVIATIONS)})\.")
_NUMBER = re.compile(
    r"(?P<currency>[$€£])?(?P<whole>[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+)"
    r"(?:\.(?P<fraction>[0-9]+)|(?P<ordinal>st|nd|rd|th)\b)?"
)


def normalise(text: str, alphabet: Collection[str]) -> str:
    """Lower-case ASCII words, with numbers and abbreviations spelled out and other punctuation as spaces.

    Characters of the network's `alphabet` stay as they are, so that it may be of another language.
    """
    text = "".join(char if char in alphabet else _ascii(char) for char in unicodedata.normalize("NFC", text.lower()))
    if "0" not in alphabet:
        text = _NUMBER.sub(lambda found: f" {_spoken(found)} ", text)
    text = _ABBREVIATION.sub(lambda found: f"{_ABBREVIATIONS[found[1]]} ", text)
    kept = (char if char in alphabet or char.isalnum() else f" {_SIGNS.get(char, '')} " for char in text)
    return " ".join("".join(kept).split())


def _ascii(char: str) -> str:
    parts = unicodedata.normalize("NFKD", char).lower()
    # Accents go, and so do invisible characters such as the soft hyphen.
    return "".join(_ASCII.get(part, part) for part in parts if unicodedata.category(part) not in ("Mn", "Cf"))


def _spoken(found: re.Match[str]) -> str:
    digits, fraction = found["whole"].replace(",", ""), found["fraction"] or ""
    if len(digits) > 15:
        return _words(digits + fraction, group=1)
    number = int(digits)
    words = f"{_words(number)} point {_words(fraction, group=1)}" if fraction else _words(number)
    if found["currency"]:
        unit, hundredth = _CURRENCIES[found["currency"]]
        if len(fraction) not in (0, 2):
            return f"{words} {unit[1]}"
        cents = int(fraction or 0)
        amounts = [(number, unit)] * (number > 0 or not cents) + [(cents, hundredth)] * (cents > 0)
        return " ".join(f"{_words(count)} {names[count != 1]}" for count, names in amounts)
    if found["ordinal"]:
        return _words(f"{number}th")
    if fraction or found["whole"] != digits or not 1000 < number < 3000 or 2000 <= number < 2010:
        return words
    return _words(number, group=2, zero="oh") if number % 100 else f"{_words(number // 100)} hundred"


def _words(number: int | str, **style: Any) -> str:
    import inflect  # which takes seconds, and most transcripts have no digits

    spelled = inflect.engine().number_to_words(cast(Any, number), andword="", **style)
    return " ".join(re.findall("[a-z]+", str(spelled)))
