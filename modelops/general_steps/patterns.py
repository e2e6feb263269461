"""Regular expressions as parameters."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Annotated

from pydantic import BeforeValidator

from modelops.base.errors import InputError, NoMatchError
from modelops.base.text import some
from modelops.checkpoint.network import Network
from modelops.checkpoint.places import Place
from modelops.engine.plan import raise_all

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


def scoped(pattern: str, networks: Mapping[Place, Network]) -> dict[Place, re.Pattern[str]]:
    """Return what `pattern` looks for in each network that it applies to.

    It applies to all, unless it starts with the name of some and a slash, as `vae/` does, and matches no key as it is.
    """
    whole = re.compile(pattern)
    slashes = [index for index, char in enumerate(pattern) if char == "/"]
    if slashes and not any(whole.search(key) for network in networks.values() for key in network.state):
        for index in reversed(slashes):
            name, rest = pattern[:index], pattern[index + 1 :]
            with suppress(re.error):  # the slash is within a group
                if places := [place for place, network in networks.items() if re.fullmatch(name, network.name)]:
                    return dict.fromkeys(places, re.compile("^" * (name.startswith("^") or not rest) + rest))
    return dict.fromkeys(networks, whole)


def matching_keys(pattern: str, networks: Mapping[Place, Network]) -> set[tuple[Place, str]]:
    """The place and the key of each weight that `pattern` matches."""
    searches = scoped(pattern, networks).items()
    return {(place, key) for place, regex in searches for key in filter(regex.search, networks[place].state)}


def matches_nothing(flag: str, pattern: str, keys: Iterable[str]) -> InputError:
    return InputError(f"{flag} '{pattern}' matches no key.", f"the keys are {some(dict.fromkeys(keys), 4)}.")


def apply_rules(flag: str, rules: Iterable[Rule], keys: list[str]) -> tuple[list[str], list[InputError]]:
    """Apply each rule to the result of the one before. Returns the new names, and an error for each unmatched rule."""
    names, problems = keys, []
    for pattern, replacement in rules:
        if not any(map(pattern.search, names)):
            problems.append(matches_nothing(flag, pattern.pattern, names))
        names = [pattern.sub(replacement, name) for name in names]
    return names, problems


def require_matches(heading: str, problems: Sequence[InputError], *, has_any: bool) -> None:
    """Raise the `problems`, if any. Without `has_any` the error is a `NoMatchError`, which skips an optional step."""
    try:
        raise_all(heading, problems)
    except InputError as error:
        raise error if has_any else NoMatchError(error.message, error.hint) from None


Patterns = Annotated[tuple[str, ...], BeforeValidator(lambda value: [compiled(text).pattern for text in texts(value)])]
