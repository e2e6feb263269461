"""The limits on nesting and on numbers that every text which people write must keep, whatever its format."""

import json
from collections.abc import Callable
from typing import Any

from modelops.base import limits
from modelops.base.errors import InputError

_TOO_LARGE = 10**limits.MAX_DIGITS


def too_deep(name: str) -> InputError:
    return InputError(f"{name} nests values too deeply: the limit is {limits.MAX_DEPTH} levels.")


def too_long(name: str) -> InputError:
    return InputError(f"{name} has a number of more than {limits.MAX_DIGITS} digits, which is the limit.")


def check_bounds(value: object, name: str) -> None:
    """Refuse a parsed value that is too deep for code that recurses, or has an integer too long to print or convert."""
    level = [value]
    for _ in range(limits.MAX_DEPTH + 1):
        if any(isinstance(item, int) and abs(item) >= _TOO_LARGE for item in level):
            raise too_long(name)
        holders = {id(item): item for item in level if isinstance(item, dict | list | tuple | set | frozenset)}
        level = [part for item in holders.values() for part in item]
        level += [part for item in holders.values() if isinstance(item, dict) for part in item.values()]
        if not level:
            return
    raise too_deep(name)


def parse_bounded(parse: Callable[[str], Any], text: str, name: str) -> Any:
    """Call a parser such as `tomllib.loads`, and refuse what exceeds the limits. Its syntax errors pass through."""
    try:
        value = parse(text)
    except RecursionError:
        raise too_deep(name) from None
    except ValueError as error:
        # Python has no error class for an integer that it refuses to read.
        if "integer string conversion" in str(error):
            raise too_long(name) from None
        raise
    check_bounds(value, name)
    return value


def load_json(text: str, name: str) -> Any:
    """Parse JSON within the limits. A syntax error is a `json.JSONDecodeError`, as from `json.loads`."""
    return parse_bounded(json.loads, text, name)
