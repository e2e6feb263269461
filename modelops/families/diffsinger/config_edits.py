"""Removing speakers from a config, and the warnings for whoever trains with it next."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any

from modelops.base.text import some
from modelops.checkpoint.findings import Note, warning
from modelops.families.diffsinger.configs import Config
from modelops.families.diffsinger.selection import row_named

_DATASET_PREFIX = re.compile(r"([0-9]{1,9}):(.*)", re.DOTALL)


def without_speakers(config: Config, dropped: Collection[int]) -> Config:
    """The config without the data sets of the speakers in the rows `dropped`."""
    edits = _edit_datasets(config, dropped) | _edit_parallel_lists(config, dropped)
    names = {name: row for name, row in config.names.items() if row not in dropped}
    return replace(config, settings={**config.settings, **edits}, names=names)


def edit_warnings(old: Config, new: Config) -> Iterator[Note]:
    if (bases := old.listed("base_config")) and (inherited := _lists_left_out(old)):
        yield warning(
            f"{old.file} has no {' or '.join(inherited)} of its own, and inherits from {some(bases)}. "
            "Inherited lists are edited only in a file that is among the sidecars; take the speakers out of any other."
        )
    if _has_prefixes(old) and not _has_prefixes(new):
        yield warning(f"test_prefixes in {new.file} is now empty, which stops training. Add an item of a kept speaker.")
    if old.is_1x and (rows := new.parallel_rows()) != list(range(len(rows))) and rows != old.parallel_rows():
        yield warning(
            f"{new.file} is in the form of DiffSinger 1.x, and now gives the kept speakers' rows in spk_ids. "
            "A trainer that numbers speakers by position instead will move them to other rows."
        )


def _lists_left_out(config: Config) -> list[str]:
    if config.entries():
        return []
    if not config.listed("speakers"):
        return ["`speakers`"] if config.is_1x else ["`datasets`", "`speakers`"]
    return [f"`{key}`" for key in ("raw_data_dir", "test_prefixes") if key not in config.settings]


def _has_prefixes(config: Config) -> bool:
    return bool(config.listed("test_prefixes")) or any(item.get("test_prefixes") for item, _ in config.entries())


def _edit_datasets(config: Config, dropped: Collection[int]) -> dict[str, Any]:
    datasets = config.listed("datasets")
    if config.is_1x:
        kept = [name for name in datasets if row_named(str(name), config.names) not in dropped]
    else:
        # Without an id of its own, an entry would move up into the gap.
        kept = [item | {"spk_id": row} for item, row in config.entries() if row not in dropped]
    return {"datasets": kept} if len(kept) < len(datasets) else {}


def _edit_parallel_lists(config: Config, dropped: Collection[int]) -> dict[str, Any]:
    rows = config.parallel_rows()
    kept = [index for index, row in enumerate(rows) if row not in dropped]
    if len(kept) == len(rows):
        return {}
    lists = {"speakers": config.listed("speakers"), "spk_ids": rows, "raw_data_dir": config.listed("raw_data_dir")}
    edits = {key: [items[index] for index in kept] for key, items in lists.items() if items}
    if prefixes := config.listed("test_prefixes"):
        edits["test_prefixes"] = _moved_prefixes(prefixes, kept)
    return edits


def _moved_prefixes(prefixes: Sequence[Any], kept: Sequence[int]) -> list[Any]:
    """Renumber test prefixes for the data sets that are kept. `2:song` refers to the data set at position 2."""
    moved = []
    for prefix in prefixes:
        if not (isinstance(prefix, str) and (found := _DATASET_PREFIX.fullmatch(prefix))):
            moved.append(prefix)
        elif int(found[1]) in kept:
            moved.append(f"{kept.index(int(found[1]))}:{found[2]}")
    return moved
