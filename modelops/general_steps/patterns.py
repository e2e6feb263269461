"""Regular expressions as parameters."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated

from pydantic import BeforeValidator

from modelops.base.errors import InputError, NoMatchError
from modelops.base.forms import raise_all
from modelops.base.text import some
from modelops.checkpoint.network import Network
from modelops.checkpoint.places import Place

Rule = tuple[re.Pattern[str], str]
"""A pattern and its replacement."""


def texts(value: object) -> tuple[str, ...]:
    items = value if isinstance(value, list | tuple) else [value]
    # Flags and YAML both read `[12]` as a list of one number, which as a pattern would match other keys.
    if not all(isinstance(item, str) and item for item in items):
        raise ValueError("give text that is not empty; a lone [12] is read as a list, so write (?:[12])")
    return tuple(map(str, items))


def compiled(pattern: str) -> re.Pattern[str]:
    try:
        return re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        is_glob = pattern.startswith("*")
        raise ValueError(f"not a regular expression ({error})" + "; for any text write .*" * is_glob) from None


def search(pattern: re.Pattern[str], network: str, key: str) -> re.Match[str] | None:
    """Find `pattern` in a key or, if it starts with a network's name and a slash, as `vae/` does, in `network/key`."""
    if (found := pattern.search(key)) or "/" not in pattern.pattern:
        return found
    found = pattern.match(f"{network}/{key}")
    return found if found and found.end() > len(network) else None


def matching_keys(pattern: str, networks: Mapping[Place, Network]) -> set[tuple[Place, str]]:
    """The place and the key of each weight that `pattern` matches."""
    regex, names = re.compile(pattern), {place: network.name for place, network in networks.items()}
    return {(place, key) for place in networks for key in networks[place].state if search(regex, names[place], key)}


def matches_nothing(flag: str, pattern: str, keys: Iterable[str]) -> InputError:
    return InputError(f"{flag} '{pattern}' matches no key.", f"the keys are {some(dict.fromkeys(keys), 4)}.")


def require_matches(heading: str, problems: Sequence[InputError], *, has_any: bool) -> None:
    """Raise the `problems`, if any. Without `has_any` the error is a `NoMatchError`, which skips an optional step."""
    try:
        raise_all(heading, problems)
    except InputError as error:
        raise error if has_any else NoMatchError(error.message, error.hint) from None


Patterns = Annotated[tuple[str, ...], BeforeValidator(lambda value: [compiled(text).pattern for text in texts(value)])]
