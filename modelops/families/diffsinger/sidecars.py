"""The files that travel with a model, and `spk_map.json`, which names its speakers."""

import json
import re
from collections.abc import Mapping
from functools import partial

from modelops.base.bounds import parse_bounded
from modelops.base.errors import InputError
from modelops.base.text import counted, decode_text, invalid_json

MAP, CONFIG = "spk_map.json", "config.yaml"
SIDECARS = (MAP, CONFIG, "lang_map.json", "dictionary*.txt")

RIGHT_FILES = "give the files of this very model; the acoustic and variance models each have their own."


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
        pairs = parse_bounded(partial(json.loads, object_pairs_hook=tuple), decode_text(sidecars[file], file), file)
    except json.JSONDecodeError as error:
        raise invalid_json(file, error, example) from None
    if not isinstance(pairs, tuple):
        raise InputError(f"{file} is not a map of speakers.", example)
    names: dict[str, int] = {}
    for name, value in pairs:
        if re.search("[\ud800-\udfff]", name):
            raise InputError(f"{file} has the name {name!a}, which is not valid Unicode.")
        if (row := as_row(value)) is None:
            raise InputError(f"{file} gives '{name}' something other than a row number.", example)
        if row >= count:
            raise InputError(
                f"{file} puts '{name}' in row {row}, but the table has {counted(count, 'row')}.", RIGHT_FILES
            )
        if names.setdefault(name, row) != row:
            raise InputError(f"{file} puts '{name}' in both row {names[name]} and row {row}.", "remove one of them.")
    return names


def as_row(value: object) -> int | None:
    """A whole number from 0 up, however it was written, or None for anything else."""
    found = re.fullmatch(r"\s*([0-9]{1,18})(\.0*)?\s*", str(value)) if type(value) in (int, float, str) else None
    return int(found[1]) if found else None
