"""Removing speakers from a config, and what that means for whoever trains with it next."""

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
    if _has_prefixes(old) and not _has_prefixes(new):
        yield warning(f"test_prefixes in {new.file} is now empty, which stops training. Add an item of a kept speaker.")
    if old.is_1x and (rows := new.parallel_rows()) != list(range(len(rows))) and rows != old.parallel_rows():
        yield warning(
            f"{new.file} is in the form of DiffSinger 1.x, and now gives the kept speakers' rows in spk_ids. "
            "A trainer that numbers speakers by position instead will move them to other rows."
        )


def unedited_lists(configs: Sequence[Config], dropped: Collection[int]) -> Iterator[str]:
    """Yield a problem for each config whose lists of data sets lie partly or wholly where no edit reaches them."""
    is_parallel = any(row in dropped for config in configs for row in config.parallel_rows())
    for config in (config for config in configs if not config.entries()):
        bases, has_speakers = some(config.listed("base_config")), bool(config.listed("speakers"))
        inherited = [key for key in ("raw_data_dir", "test_prefixes") if key not in config.settings]
        if bases and not any(other.rows() or other.is_1x for other in configs):
            yield f"{config.file} inherits its speakers from {bases}, so give that file too, with --with"
        elif bases and inherited and _edit_parallel_lists(config, dropped):
            yield f"{config.file} inherits {some(inherited)}, which must stay in step with `speakers`, so copy that in"
        elif is_parallel and not has_speakers and any(map(config.listed, ("raw_data_dir", "spk_ids", "test_prefixes"))):
            yield f"{config.file} has lists that must stay in step with another file's `speakers`, so copy that in"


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
