"""Summarising many paths as a few patterns, in which `#` stands for a number and `*` for the rest of a name."""

import re
from collections.abc import Callable, Collection, Iterable
from typing import TypeVar

T = TypeVar("T")
K = TypeVar("K")

_INDEX = re.compile(r"(?<![^./])\d+(?![^./])")
_PART = re.compile(r"[^./]*[./]?")
LEVELS = (None, 100, 4, 3, 2, 1, 0)
"""How many parts of a path each level of detail keeps. The first level keeps the numbers too."""


def pattern_of(path: str, level: int = 1) -> str:
    if (parts := LEVELS[level]) is None or path.startswith("sidecar:"):
        return path
    path = _INDEX.sub("#", path)
    head = "".join(_PART.findall(path)[:parts])
    return path if head == path else f"{head}*"


def grouped(items: Iterable[T], key: Callable[[T], K]) -> dict[K, list[T]]:
    groups: dict[K, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups


def by_pattern(items: Collection[T], path_of: Callable[[T], str], limit: int | None) -> dict[str, list[T]]:
    """Group items by the most detailed patterns that give at most `limit` groups. A lone item keeps its own path."""
    for level in range(len(LEVELS)):
        groups = grouped(items, key=lambda item: pattern_of(path_of(item), level))
        if limit is None or len(groups) <= limit:
            break
    return {pattern if len(same) > 1 else path_of(same[0]): same for pattern, same in groups.items()}
