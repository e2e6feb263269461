"""DiffSinger's configs among the sidecars, and the data sets that each one lists."""

import itertools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from modelops.base.errors import InputError
from modelops.base.text import ascii_in, counted
from modelops.base.yaml_text import dump_yaml, load_yaml, plain
from modelops.families.diffsinger.selection import row_named
from modelops.families.diffsinger.sidecars import CONFIG, MAP, RIGHT_FILES, as_row, named

_OWN_KEYS = ("num_spk", "use_spk_id", "spk_ids", "raw_data_dir", "binary_data_dir", "base_config", "augmentation_args")
_KEYS = {*_OWN_KEYS, "datasets", "speakers", "speaker", "spk_id", "test_prefixes", "task_cls", "binarizer_cls"}
_KEYS |= {"fixed_pitch_shifting", "enabled", "targets"}
_TELLING_KEY = re.compile(rf"""\b({"|".join(_OWN_KEYS)}|speakers?)["']?[ \t]*:""", re.I)
_SUFFIXES = (".yaml", ".yml")


@dataclass(frozen=True)
class Config:
    """One config file, together with the speaker map that its names are looked up in."""

    file: str
    settings: Mapping[Any, Any]
    names: Mapping[str, int]

    @property
    def category(self) -> str | None:
        """`acoustic` or `variance`, if the config says which model it is for."""
        for key in ("task_cls", "binarizer_cls", "base_config"):
            words = " ".join(str(item).rpartition("/")[2] for item in self.listed(key)).lower()
            if len(found := [word for word in ("acoustic", "variance") if word in words]) == 1:
                return found[0]
        return None

    @property
    def is_1x(self) -> bool:
        """Whether this config is from DiffSinger 1.6 or 1.7, in which `datasets` is a list of names."""
        datasets = self.listed("datasets")
        return bool(datasets) and all(isinstance(item, str | int) for item in datasets)

    def to_bytes(self) -> bytes:
        """Serialise the settings as YAML, or as JSON if the file's name ends in `.json`."""
        if self.file.lower().endswith(".json"):
            return json.dumps(self.settings, ensure_ascii=False, default=str, indent=2).encode()
        return dump_yaml(self.settings)

    def listed(self, key: str) -> list[Any]:
        """A setting as a list, where a lone value stands for a list of one."""
        value = self.settings.get(key)
        return value if isinstance(value, list) else [] if value is None else [value]

    def entries(self) -> list[tuple[dict[str, Any], int]]:
        """Return each entry of `datasets` with its speaker's row. The older config formats have no such entries."""
        datasets = [] if self.is_1x else self.settings.get("datasets") or []
        if not isinstance(datasets, list) or not all(isinstance(item, dict) and "speaker" in item for item in datasets):
            raise InputError(
                f"{self.file}: `datasets` is not a list of entries that each have a `speaker`.", RIGHT_FILES
            )
        rows = self._rows([item["speaker"] for item in datasets], [item.get("spk_id") for item in datasets])
        return list(zip(datasets, rows, strict=True))

    def parallel_rows(self) -> list[int]:
        """The row of each data set in the parallel lists of 1.x and v2.0.0."""
        if not (speakers := self.listed("speakers")):
            return []
        for key in ("spk_ids", "raw_data_dir"):
            if (items := self.listed(key)) and len(items) != len(speakers):
                raise InputError(
                    f"{self.file} has {counted(len(speakers), 'speaker')}, but {len(items)} under `{key}`.",
                    "the lists must be of one length.",
                )
        return self._rows(speakers, self.listed("spk_ids") or [None] * len(speakers))

    def rows(self) -> list[int]:
        """The row of each data set, in whichever form they are listed."""
        return [row for _, row in self.entries()] or self.parallel_rows()

    def _rows(self, speakers: Sequence[Any], ids: Sequence[Any]) -> list[int]:
        """Return each speaker's row: the id in the config, or else the row in the map, or else the lowest free row."""
        rows = []
        for speaker, stated in zip(speakers, ids, strict=True):
            row, mapped = as_row(stated), row_named(str(speaker), self.names)
            if stated is not None and row is None:
                raise InputError(f"{self.file} gives '{speaker}' the id {stated!r}, which is not a row number.")
            if row is not None and mapped not in (None, row):
                raise InputError(f"{self.file} puts '{speaker}' in row {row}, but {MAP} in row {mapped}.", RIGHT_FILES)
            rows.append(mapped if row is None else row)
        taken = {*rows, *self.names.values()}
        free = (row for row in itertools.count() if row not in taken)
        return [next(free) if row is None else row for row in rows]


def read_configs(sidecars: Mapping[str, bytes], names: Mapping[str, int]) -> list[Config]:
    """Read every sidecar that holds DiffSinger's settings, whatever its name. If none does, read `config.yaml`."""
    files = [file for file in sorted(sidecars) if _is_config(file, sidecars[file])]
    configs = []
    for file in files or filter(None, [named(sidecars, CONFIG)]):
        if not isinstance(settings := _load(file, sidecars[file]), dict):
            raise InputError(f"{file} does not hold DiffSinger's settings.", RIGHT_FILES)
        configs.append(Config(file, settings, names))
    return configs


def configs_in_folder(files: Sequence[str], read: Callable[[str], bytes]) -> list[str]:
    """The YAML files to bring along from a folder that lacks the `config.yaml` which the trainer saves."""
    if any(file.lower() == CONFIG and _is_config(file, read(file)) for file in files):
        return []
    return [file for file in files if file.lower().endswith(_SUFFIXES) and _is_config(file, read(file))]


def _is_config(file: str, raw: bytes) -> bool:
    if file.lower() in (MAP, "lang_map.json") or not _TELLING_KEY.search(ascii_in(raw)):
        return False
    with suppress(InputError):
        if not isinstance(settings := _load(file, raw), dict):
            return False
        datasets = Config(file, settings, {}).listed("datasets")
        has_speakers = any(
            "speakers" in settings or (isinstance(item, dict) and "speaker" in item) for item in datasets
        )
        return has_speakers or any(key in settings for key in _OWN_KEYS)
    # An unparsable YAML file with such a key counts as a config, so that it is reported later instead of ignored.
    return file.lower().endswith(_SUFFIXES)


def _load(file: str, raw: bytes) -> Any:
    return _with_usual_keys(plain(load_yaml(raw, file, repeated_keys=True)), file)


def _with_usual_keys(value: Any, file: str) -> Any:
    """Lower-case the keys that modelops uses, and leave all others as they were written."""
    if not isinstance(value, dict):
        return [_with_usual_keys(item, file) for item in value] if isinstance(value, list) else value
    result = {}
    for written, item in value.items():
        if (key := written.lower() if str(written).lower() in _KEYS else written) in result:
            raise InputError(f"{file} gives '{key}' twice, in different letter case.", "remove one of them.")
        result[key] = _with_usual_keys(item, file)
    return result
