"""Reference transcripts, spelled as a network would spell what it hears."""

import re
import unicodedata
from collections.abc import Collection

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
_CURRENCIES = {"$": ("dollar", "cent"), "€": ("euro", "cent"), "£": ("pound", "penny")}
# Letters that Unicode does not decompose, and the apostrophes that editors type.
_ASCII = {"ß": "ss", "æ": "ae", "œ": "oe", "ø": "o", "đ": "d", "ð": "d", "þ": "th", "ł": "l"} | dict.fromkeys(
    "\u2018\u2019\u02bc", "'"
)
_SMALL = (
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"),
    *("thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen"),
)
_TENS = ("twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety")
_SCALES = ((10**12, "trillion"), (10**9, "billion"), (10**6, "million"), (1000, "thousand"), (100, "hundred"))
_ORDINALS = {
    "one": "first",
    "two": "second",
    "three": "third",
    "five": "fifth",
    "eight": "eighth",
    "nine": "ninth",
    "twelve": "twelfth",
}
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
        return _one_by_one(digits + fraction)
    number = int(digits)
    words = f"{_cardinal(number)} point {_one_by_one(fraction)}" if fraction else _cardinal(number)
    if found["currency"]:
        unit, hundredth = _CURRENCIES[found["currency"]]
        if len(fraction) not in (0, 2):
            return f"{words} {unit}s"
        cents = int(fraction or 0)
        amounts = [(number, unit)] * (number > 0 or not cents) + [(cents, hundredth)] * (cents > 0)
        return " ".join(f"{_cardinal(count)} {name if count == 1 else _plural(name)}" for count, name in amounts)
    if found["ordinal"]:
        head, _, last = words.rpartition(" ")
        return f"{head} {_ORDINALS.get(last) or re.sub('y$', 'ie', last) + 'th'}"
    is_year = not fraction and found["whole"] == digits and 1000 < number < 3000 and not 2000 <= number < 2010
    return _year(number) if is_year else words


def _plural(name: str) -> str:
    return "pence" if name == "penny" else f"{name}s"


def _one_by_one(digits: str) -> str:
    return " ".join(_SMALL[int(digit)] for digit in digits)


def _year(number: int) -> str:
    century, rest = divmod(number, 100)
    return f"{_cardinal(century)} {'hundred' if not rest else 'oh ' * (rest < 10) + _cardinal(rest)}"


def _cardinal(number: int) -> str:
    if number < 20:
        return _SMALL[number]
    if number < 100:
        head, rest = _TENS[number // 10 - 2], number % 10
    else:
        size, name = next(scale for scale in _SCALES if number >= scale[0])
        head, rest = f"{_cardinal(number // size)} {name}", number % size
    return f"{head} {_cardinal(rest)}" if rest else head
