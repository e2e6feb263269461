"""Reading the dotted names of modules."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import TypeAlias

from modelops.checkpoint.places import words_in

Path: TypeAlias = tuple[str, ...]
"""A name, split at its dots."""

WRAPPERS = frozenset({"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"})
"""What DistributedDataParallel, torch.compile, FSDP and activation checkpointing put into names."""
NUMBER = re.compile(r"[0-9]{1,18}")


def unwrapped(path: Path) -> Path:
    return tuple(part for part in path if part not in WRAPPERS)


def template_of(path: Path) -> Path:
    """The name with `#` for each number: `layers.#.fc#`."""
    return tuple(NUMBER.sub("#", part) for part in path)


def numbers_in(path: Path) -> tuple[int, ...]:
    return tuple(map(int, NUMBER.findall(".".join(path))))


def named_parts(template: Path) -> Path:
    """The parts of a template that are more than an index."""
    return tuple(part for part in template if part != "#")


@lru_cache(4096)
def words_of(part: str) -> tuple[str, ...]:
    return tuple(words_in(part))


def abbreviates(first: str, second: str) -> bool:
    """Whether two words are equal or one is short for the other, as `q` is for `query` and `attn` for `attention`."""
    short, long = sorted((first, second), key=len)
    letters = iter(long)
    return short[:1] == long[:1] and all(letter in letters for letter in short)


def are_alike(first: str, second: str) -> bool:
    """Whether two parts of names are the same word for word, apart from abbreviations and letter case."""
    ours, theirs = words_of(first), words_of(second)
    return len(ours) == len(theirs) and all(map(abbreviates, ours, theirs))


def common_start(paths: Iterable[Path]) -> int:
    """How many leading parts all the paths share."""
    columns = list(zip(*paths, strict=False))
    return next((index for index, column in enumerate(columns) if len(set(column)) > 1), len(columns))
