"""The two files that name a model's speakers: `spk_map.json` and `config.yaml`."""

import itertools
import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from modelops.core.errors import InputError
from modelops.core.text import counted, decode_text, invalid_json
from modelops.families.diffsinger.selection import row_named
from modelops.formats.yaml_text import dump_yaml, load_yaml, plain

MAP, CONFIG = "spk_map.json", "config.yaml"
SIDECARS = (MAP, CONFIG, "lang_map.json", "dictionary*.txt")

_RIGHT_FILES = "give the files of this very model; the acoustic and variance models each have their own."
_DATASET_PREFIX = re.compile(r"([0-9]{1,9}):(.*)", re.DOTALL)


def named(sidecars: Mapping[str, bytes], wanted: str) -> str | None:
    """The sidecar called `wanted`, in any letter case."""
    found = [name for name in sidecars if name.lower() == wanted]
    if len(found) > 1:
        raise InputError(f"there are two sidecars for {wanted}: {found[0]} and {found[1]}.", "leave one of them out.")
    return found[0] if found else None


def read_names(sidecars: Mapping[str, bytes], count: int) -> dict[str, int] | None:
    """The row of each named speaker in a table of `count`, or None without a map."""
    if (file := named(sidecars, MAP)) is None:
        return None
    example = 'it maps names to rows, as in {"alto": 0, "bass": 1}.'
    try:
        pairs = json.loads(decode_text(sidecars[file], file), object_pairs_hook=tuple)
    except json.JSONDecodeError as error:
        raise invalid_json(file, error, example) from None
    except (ValueError, RecursionError):
        pairs = None
    if not isinstance(pairs, tuple):
        raise InputError(f"{file} is not a map of speakers.", example)
    names: dict[str, int] = {}
    for name, value in pairs:
        if re.search("[\ud800-\udfff]", name):
            raise InputError(f"{file} has the name {name!a}, which is not valid Unicode.")
        if (row := _row(value)) is None:
            raise InputError(f"{file} gives '{name}' something other than a row number.", example)
        if row >= count:
            raise InputError(
                f"{file} puts '{name}' in row {row}, but the table has {counted(count, 'row')}.", _RIGHT_FILES
            )
        if names.setdefault(name, row) != row:
            raise InputError(f"{file} puts '{name}' in both row {names[name]} and row {row}.", "remove one of them.")
    return names


def without_speakers(
    sidecars: Mapping[str, bytes], names: Mapping[str, int], dropped: Collection[int]
) -> dict[str, bytes]:
    """Those of the two files that change when the speakers in the rows `dropped` leave them."""
    changed = {}
    kept = {name: row for name, row in names.items() if row not in dropped}
    if (file := named(sidecars, MAP)) is not None and kept != names:
        changed[file] = json.dumps(kept, ensure_ascii=False).encode()
    if (file := named(sidecars, CONFIG)) is not None:
        config = plain(load_yaml(sidecars[file], file, repeated_keys=True))
        if not isinstance(config, dict):
            raise InputError(f"{file} does not hold DiffSinger's settings.", _RIGHT_FILES)
        if edits := _edit_datasets(file, config, names, dropped) | _edit_parallel_lists(file, config, names, dropped):
            changed[file] = dump_yaml(config | edits)
    return changed


def _edit_datasets(
    file: str, config: Mapping[str, Any], names: Mapping[str, int], dropped: Collection[int]
) -> dict[str, Any]:
    datasets = config.get("datasets") or []
    if not isinstance(datasets, list) or not all(isinstance(item, dict) and "speaker" in item for item in datasets):
        raise InputError(f"{file}: `datasets` is not a list of entries that each have a `speaker`.", _RIGHT_FILES)
    rows = _rows(file, [item["speaker"] for item in datasets], [item.get("spk_id") for item in datasets], names)
    # Without an id of its own, an entry would move up into the gap.
    kept = [item | {"spk_id": row} for item, row in zip(datasets, rows, strict=True) if row not in dropped]
    return {"datasets": kept} if len(kept) < len(datasets) else {}


def _edit_parallel_lists(
    file: str, config: Mapping[str, Any], names: Mapping[str, int], dropped: Collection[int]
) -> dict[str, Any]:
    """The layout of v2.0.0, where an empty `spk_ids` means that each speaker's row is its position."""
    lists = {key: _as_list(config.get(key)) for key in ("speakers", "spk_ids", "raw_data_dir")}
    speakers = lists["speakers"]
    if not speakers:
        return {}
    for key, items in lists.items():
        if items and len(items) != len(speakers):
            raise InputError(
                f"{file} has {counted(len(speakers), 'speaker')}, but {len(items)} under `{key}`.",
                "the lists must be of one length.",
            )
    lists["spk_ids"] = _rows(file, speakers, lists["spk_ids"] or [None] * len(speakers), names)
    kept = [index for index, row in enumerate(lists["spk_ids"]) if row not in dropped]
    if len(kept) == len(speakers):
        return {}
    edits = {key: [items[index] for index in kept] for key, items in lists.items() if items}
    if prefixes := _as_list(config.get("test_prefixes")):
        edits["test_prefixes"] = _moved_prefixes(prefixes, kept)
    return edits


def _moved_prefixes(prefixes: Sequence[Any], kept: Sequence[int]) -> list[Any]:
    """A prefix such as `2:song` belongs to the data set at position 2, wherever that now is."""
    moved = []
    for prefix in prefixes:
        if not (isinstance(prefix, str) and (found := _DATASET_PREFIX.fullmatch(prefix))):
            moved.append(prefix)
        elif int(found[1]) in kept:
            moved.append(f"{kept.index(int(found[1]))}:{found[2]}")
    return moved


def _rows(file: str, speakers: Sequence[Any], ids: Sequence[Any], names: Mapping[str, int]) -> list[int]:
    """Each entry's row: the one that it states, else the map's, else the lowest that is free."""
    rows = []
    for speaker, stated in zip(speakers, ids, strict=True):
        row, mapped = _row(stated), row_named(str(speaker), names)
        if stated is not None and row is None:
            raise InputError(f"{file} gives '{speaker}' the id {stated!r}, which is not a row number.")
        if row is not None and mapped not in (None, row):
            raise InputError(f"{file} puts '{speaker}' in row {row}, but {MAP} in row {mapped}.", _RIGHT_FILES)
        rows.append(mapped if row is None else row)
    taken = {*rows, *names.values()}
    free = (row for row in itertools.count() if row not in taken)
    return [next(free) if row is None else row for row in rows]


def _row(value: object) -> int | None:
    found = re.fullmatch(r"\s*([0-9]{1,18})(\.0*)?\s*", str(value)) if type(value) in (int, float, str) else None
    return int(found[1]) if found else None


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
