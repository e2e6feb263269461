"""Short forms of what holds alike for each of a model's numbered layers, for parameters that are recorded."""

import re
from collections.abc import Collection, Mapping

_NUMBER = re.compile(r"(?<![^.])\d+(?=\.)")


def key_patterns(chosen: Collection[str], keys: Collection[str]) -> tuple[str, ...]:
    """Regular expressions that match the `chosen` ones among `keys`, and no other."""
    mixed = {_template(key) for key in set(keys).difference(chosen)}
    forms = dict.fromkeys(key if _template(key) in mixed else _template(key) for key in chosen)
    return tuple("^" + re.escape(form).replace(r"\*", r"\d+") + "$" for form in forms)


def renaming_of(names: Mapping[str, str]) -> dict[str, str]:
    """Shorten a map of names by writing `*` for the layers' numbers, if `renamed` then still gives the same."""
    short = {_template(old): _template(new) for old, new in names.items()}
    return short if all(renamed(old, short) == new for old, new in names.items()) else dict(names)


def renamed(name: str, renaming: Mapping[str, str]) -> str:
    numbers = iter(_NUMBER.findall(name))
    return renaming.get(name) or re.sub(r"\*", lambda _: next(numbers, "*"), renaming.get(_template(name), name))


def _template(key: str) -> str:
    return _NUMBER.sub("*", key)
