"""The record of who last trained each pitch-shifted row, which stays in the config through any further training.

Binarizing with fewer speakers moves the shifted audio to lower rows. The rows that it leaves still hold their voices,
and nothing but this record says whose.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from modelops.base.errors import InputError
from modelops.families.diffsinger.configs import Config
from modelops.families.diffsinger.sidecars import RIGHT_FILES, as_row

OWNERS = "modelops_row_owners"


@dataclass(frozen=True)
class Owners:
    rows: Mapping[int, Sequence[int]] = field(default_factory=dict)
    """Maps a speaker's own row to the shifted rows that the speaker was the last to train."""
    filled: frozenset[int] = frozenset()
    """The rows that a drop filled."""
    step: int | None = None
    """The `global_step` of the checkpoint that the record was written for."""

    @property
    def all_rows(self) -> set[int]:
        return self.of_speakers(self.rows) | self.filled

    def of_speakers(self, speakers: Collection[int]) -> set[int]:
        return {row for speaker in speakers for row in self.rows.get(speaker, ())}

    def without(self, taken: Collection[int]) -> "Owners":
        rows = {speaker: left for speaker, own in self.rows.items() if (left := sorted(set(own) - set(taken)))}
        return Owners(rows, self.filled - set(taken), self.step)

    def after_drop(self, trained: Mapping[int, Sequence[int]], filled: Collection[int], step: object) -> "Owners":
        """The record once the rows now being `trained` are added, and a drop has `filled` some rows."""
        speakers = sorted({*self.rows, *trained})
        rows = {speaker: [*self.rows.get(speaker, ()), *trained.get(speaker, ())] for speaker in speakers}
        return Owners(Owners(rows).without(filled).rows, self.filled | set(filled), as_row(step))

    def as_setting(self) -> dict[str, Any]:
        return {"global_step": self.step, "rows": dict(self.rows), "filled": sorted(self.filled)}


def read_owners(configs: Sequence[Config], count: int) -> Owners:
    """Read the record for a table of `count` rows. It is empty if no config has one."""
    found = {config.file: recorded_rows(config, OWNERS, count) for config in configs if OWNERS in config.settings}
    first = next(iter(found.values()), Owners())
    if any(other != first for other in found.values()):
        raise InputError(
            f"{' and '.join(found)} disagree about `{OWNERS}`.",
            "keep only the config that this checkpoint was trained with.",
        )
    return first


def recorded_rows(config: Config, key: str, count: int) -> Owners:
    """Read the rows that spk-embed has recorded under `key`, for a table of `count` rows."""
    record: Any = config.settings[key]
    try:
        rows = {int(speaker): [int(row) for row in own] for speaker, own in record["rows"].items()}
        owners = Owners(rows, frozenset(map(int, record.get("filled", ()))), as_row(record.get("global_step")))
    except (TypeError, KeyError, ValueError, AttributeError, OverflowError):
        raise InputError(f"{config.file}: `{key}` is not as spk-embed wrote it.", RIGHT_FILES) from None
    if outside := [row for row in (*rows, *owners.all_rows) if not 0 <= row < count]:
        raise InputError(f"{config.file}: `{key}` names row {outside[0]}, but the table has {count}.", RIGHT_FILES)
    return owners
