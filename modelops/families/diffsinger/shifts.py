"""The further rows that fixed pitch shifting trains for each speaker. No file names them, so they are worked out.

With S the largest speaker id plus 1, target i (from 0) of speaker s trains row s + (i + 1) * S. With parallel lists,
s is the position of each of the speaker's data sets.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from modelops.base.errors import InputError
from modelops.base.text import counted, some
from modelops.families.diffsinger.configs import Config
from modelops.families.diffsinger.owners import OWNERS, Owners, recorded_rows
from modelops.families.diffsinger.sidecars import MAP, RIGHT_FILES, as_row

RECORD = "modelops_shifted_rows"
_AS_SAVED = "give the config.yaml and spk_map.json that the trainer saved beside this checkpoint."

Shifted: TypeAlias = Mapping[int, Sequence[int]]
"""Maps a speaker's own row to its pitch-shifted rows."""


@dataclass(frozen=True)
class Shifting:
    """What a model's configs say of fixed pitch shifting."""

    rows: Shifted
    """Each speaker's pitch-shifted rows. Empty if pitch shifting was off."""
    file: str | None = None
    """The config that says whether pitch shifting was on, or None if none does."""
    is_recorded: bool = False
    """Whether an earlier drop recorded the rows in the config, because its lists no longer imply them."""

    @property
    def all_rows(self) -> set[int]:
        return {row for rows in self.rows.values() for row in rows}

    def of_speakers(self, speakers: Collection[int]) -> set[int]:
        return {row for speaker in speakers for row in self.rows.get(speaker, ())}


def read_shifting(
    configs: Sequence[Config], count: int, step: object, blank: Collection[int], owners: Owners
) -> Shifting:
    """Find the pitch-shifted rows of a table of `count` rows.

    `blank` lists the rows that are zero, and `step` is the checkpoint's `global_step`.
    """
    found = []
    for config in configs:
        if RECORD in config.settings:
            found.append(Shifting(_recorded(config, count, step), config.file, is_recorded=True))
        elif (rows := implied_rows(config, configs, count)) is not None:
            _require_trained_since(config, rows, owners, step)
            _require_same_start(config, rows, _telling(blank, rows, owners))
            found.append(Shifting(rows, config.file))
    for shifting in found:
        if shifting.rows != found[0].rows:
            raise InputError(
                f"{found[0].file} and {shifting.file} disagree about fixed pitch shifting: the shifted rows are "
                f"{_rows_text(found[0].all_rows)} by one, and {_rows_text(shifting.all_rows)} by the other.",
                "keep only the config that this checkpoint was trained with.",
            )
        if max(shifting.all_rows, default=0) >= count:
            raise _too_few_rows(str(shifting.file), max(shifting.all_rows) + 1, count)
    return found[0] if found else Shifting({})


def implied_rows(config: Config, configs: Sequence[Config], count: int) -> Shifted | None:
    """Return the shifted rows that binarizing with `config` gives, or None if it does not say.

    If `config` lists no data sets, those of another of the `configs` are used.
    """
    if not (targets := _count_targets(config)):
        return None if targets is None else {}
    lists = next((other for other in (config, *configs) if other.rows()), config)
    if not (ids := lists.rows() or list(config.names.values())):
        raise InputError(
            f"{config.file} has fixed pitch shifting on, but lists no speakers, and no {MAP} does either, "
            "so the shifted rows cannot be found.",
            _AS_SAVED,
        )
    size = max(ids) + 1
    if (needed := size * (targets + 1)) > count:
        raise _too_few_rows(config.file, needed, count)
    owners = ids if lists.parallel_rows() and not lists.entries() else range(size)
    rows: dict[int, list[int]] = {}
    for target in range(1, targets + 1):
        for place, speaker in enumerate(owners):
            rows.setdefault(speaker, []).append(place + target * size)
    return rows


def with_record(config: Config, rows: Shifted, step: object) -> Config:
    """Write the rows into a config that has shifting on, for a later drop to find. DiffSinger ignores the key."""
    if not _count_targets(config):
        return config
    record = {"global_step": as_row(step), "rows": {speaker: list(own) for speaker, own in rows.items()}}
    return replace(config, settings={**config.settings, RECORD: record})


def with_owners(config: Config, owners: Owners) -> Config:
    """Write the record of owners into a config that has one already, or has shifting on."""
    if OWNERS not in config.settings and not _count_targets(config):
        return config
    return replace(config, settings={**config.settings, OWNERS: owners.as_setting()})


def _count_targets(config: Config) -> int | None:
    """The number of shifted rows that each speaker has, or None if the config does not say."""
    augmentation = config.settings.get("augmentation_args")
    section = augmentation.get("fixed_pitch_shifting") if isinstance(augmentation, dict) else None
    if not isinstance(section, dict):
        return None if augmentation is None or config.listed("base_config") else 0
    # 1.x has no switch: the section is there or it is not.
    if (enabled := section.get("enabled", config.is_1x or None)) is None:
        return None
    if enabled not in (True, False):
        raise InputError(
            f"{config.file}: fixed_pitch_shifting has `enabled: {enabled!r}`, which could mean on or off.",
            "write true or false, without quotes.",
        )
    if enabled and not isinstance(section.get("targets"), list):
        raise InputError(
            f"{config.file} has fixed pitch shifting on, but no list of `targets` to find the shifted rows by.",
            "add the targets that it inherits, or give the config.yaml that the trainer saved instead.",
        )
    return len(section["targets"]) if enabled else 0


def _recorded(config: Config, count: int, step: object) -> Shifted:
    record = recorded_rows(config, RECORD, count)
    then, now = record.step, as_row(step)
    if None not in (then, now) and then != now:
        retire = "remove that key" if OWNERS in config.settings else f"rename that key to {OWNERS}"
        raise InputError(
            f"`{RECORD}` in {config.file} gives the pitch-shifted rows at step {then}, but this checkpoint is of step "
            f"{now}. They are still there, or else binarizing again has moved them.",
            f"if it was trained on data binarized with this config, {retire}. "
            f"If not, set the key's global_step to {now}.",
        )
    return record.rows


def _require_trained_since(config: Config, rows: Shifted, owners: Owners, step: object) -> None:
    """Refuse a config that implies other rows than were recorded for this very checkpoint."""
    if owners.step is None or owners.step != as_row(step):
        return
    for speaker in owners.rows.keys() & rows.keys() - owners.filled:
        if set(rows[speaker]) & owners.of_speakers(owners.rows.keys() - {speaker}) - set(owners.rows[speaker]):
            raise InputError(
                f"{config.file} implies other pitch-shifted rows than this checkpoint has, since it has not been "
                f"trained after the last drop, at step {owners.step}.",
                f"give the config that the drop wrote, with its `{RECORD}`.",
            )


def _telling(blank: Collection[int], rows: Shifted, owners: Owners) -> set[int]:
    """The zero rows, apart from those that nothing trains because their speaker is on record as dropped."""
    return set(blank) - {row for speaker in owners.filled & set(blank) for row in rows.get(speaker, ())}


def _require_same_start(config: Config, rows: Shifted, blank: Collection[int]) -> None:
    """Refuse if the map or the table implies a different highest speaker id, which would move the shifted rows."""
    if not rows:
        return
    speaker, own = min(rows.items(), key=lambda item: item[1][0])
    if config.names and (mapped := max(config.names.values()) + 1) != own[0]:
        raise InputError(
            f"the pitch-shifted rows start at row {own[0]} by {config.file}, but at row {mapped} by {MAP}.", _AS_SAVED
        )
    if own[0] in blank and not all(row in blank for row in (speaker, *own)):
        raise InputError(
            f"row {own[0]} is zero. By {config.file} it is a pitch-shifted row of speaker {speaker}, but it may be "
            "that of a speaker who was dropped earlier, and then all shifted rows lie elsewhere.",
            "start from the checkpoint, map and config that have every speaker, and drop them in one job.",
        )


def _too_few_rows(file: str, needed: int, count: int) -> InputError:
    return InputError(
        f"fixed pitch shifting in {file} needs {counted(needed, 'row')}, but the table has {count}.", RIGHT_FILES
    )


def _rows_text(rows: Collection[int]) -> str:
    return some(sorted(rows), 12) or "none"
