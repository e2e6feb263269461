"""Which speaker is in which row of a model's table, and what a drop does to the rows and to the sidecars."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from modelops.base.errors import InputError
from modelops.base.text import some
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.findings import Note, warning
from modelops.families.diffsinger.config_edits import edit_warnings, unedited_lists, without_speakers
from modelops.families.diffsinger.configs import Config, read_configs
from modelops.families.diffsinger.owners import OWNERS, Owners, read_owners
from modelops.families.diffsinger.selection import Speaker, dropped_rows, listed_rows
from modelops.families.diffsinger.shifts import (
    RECORD,
    Shifted,
    Shifting,
    implied_rows,
    read_shifting,
    with_owners,
    with_record,
)
from modelops.families.diffsinger.sidecars import CONFIG, MAP, named, read_names
from modelops.families.diffsinger.tables import Table, category_of
from modelops.families.diffsinger.vacant import Vacant, vacant_rows, zero_rows


@dataclass(frozen=True)
class Roster:
    """A model's speaker table, with everything that its sidecars say about the rows."""

    checkpoint: Checkpoint
    table: Table
    names: Mapping[str, int] | None
    configs: Sequence[Config]
    other_configs: Sequence[Config]
    """The configs of the voice's other model (acoustic or variance), which has a table of its own."""
    shifting: Shifting
    vacant: Vacant
    speakers: set[int]
    """The rows of the speakers that the map or a config lists."""
    former: Owners
    """What is on record about the rows that no speaker trains any more."""

    @classmethod
    def of(cls, checkpoint: Checkpoint, table: Table, seed: int) -> "Roster":
        names, category = read_names(checkpoint.sidecars, len(table)), category_of(checkpoint)
        found = read_configs(checkpoint.sidecars, names or {})
        own = [config for config in found if config.category in (None, category)] or found
        shifting, owners = Shifting({}), Owners()
        if category == "acoustic":
            owners = read_owners(own, len(table))
            shifting = read_shifting(own, len(table), checkpoint.get("global_step"), zero_rows(table), owners)
        speakers = {*(names or {}).values(), *(row for config in own for row in config.rows())}
        occupied = speakers | shifting.of_speakers(speakers)
        former = owners.without(occupied)
        if not shifting.is_recorded:
            # An id without a speaker has no audio, so the rows that it implies stay with their former owners.
            left = former.of_speakers(former.rows)
            rows = {speaker: [row for row in its if row not in left] for speaker, its in shifting.rows.items()}
            shifting = replace(shifting, rows={speaker: its for speaker, its in rows.items() if its})
        held = occupied | former.of_speakers(former.rows)
        vacant = vacant_rows(table, held if speakers else None, seed, former.filled)
        others = [config for config in found if config not in own]
        return cls(checkpoint, table, names, own, others, shifting, vacant, speakers, former)

    def drop(self, flag: str, speakers: Sequence[Speaker]) -> "Drop":
        """Work out the rows to drop and to keep. Pitch-shifted rows follow their speaker, unless listed themselves."""
        count, shifting = len(self.table), self.shifting
        listed = listed_rows(flag, speakers, count, self.names)
        rows = listed | shifting.of_speakers(listed) | self.former.of_speakers(listed)
        if flag == "--retain":  # a row that a dropped speaker shares must go
            rows -= shifting.of_speakers(shifting.rows.keys() - listed) - listed
            rows -= self.former.of_speakers(self.former.rows.keys() - listed) - listed
        elif listed & self.speakers:
            self._require_owners(rows)
        dropped = dropped_rows(flag, sorted(rows), count, None)
        if not (kept := sorted(set(range(count)) - set(dropped) - self.vacant.rows)):
            raise InputError(
                f"{flag} leaves only rows that were dropped earlier, so no speaker would be kept.",
                "list the speakers with `modelops inspect`.",
            )
        return Drop(self, dropped, kept)

    def _require_owners(self, dropped: set[int]) -> None:
        """Refuse to leave rows of unknown owners between the shifted rows and a higher row that a drop has filled."""
        if not self.shifting.rows:
            return
        known = self.former.all_rows
        between = range(max(self.shifting.all_rows) + 1, max(self.vacant.rows - known, default=0))
        if unknown := sorted(set(between) - self.vacant.rows - known - dropped):
            raise InputError(
                f"rows {some(unknown, 20)} may be pitch-shifted rows from before an earlier drop, and no `{OWNERS}` "
                "in the config says whose voices they hold.",
                f"no speaker uses them now, so add {','.join(map(str, unknown))} to --drop.",
            )


@dataclass(frozen=True)
class Drop:
    """Which rows a job drops and which it keeps. A row that is in neither list was dropped earlier."""

    roster: Roster
    dropped: list[int]
    kept: list[int]

    @cached_property
    def refilled(self) -> list[int]:
        """The rows dropped earlier that must be filled again, since their fill reveals a speaker who is dropped now."""
        vacant = self.roster.vacant
        if vacant.rows.issuperset(self.dropped):
            return []
        return sorted({*self._copies_among(vacant.rows), *vacant.means} - set(self.dropped))

    def sidecars(self) -> dict[str, bytes]:
        """Return the new contents of the speaker map and the configs, for those that change."""
        roster, changed = self.roster, {}
        kept = {name: row for name, row in (roster.names or {}).items() if row not in self.dropped}
        if (file := named(roster.checkpoint.sidecars, MAP)) is not None and kept != roster.names:
            changed[file] = json.dumps(kept, ensure_ascii=False).encode()
        for old, new in zip(roster.configs, self._configs, strict=True):
            if self._needs_record and RECORD not in new.settings:
                new = with_record(new, roster.shifting.rows, roster.checkpoint.get("global_step"))
            new = with_owners(new, self._owners)
            if new.settings != old.settings:
                changed[new.file] = new.to_bytes()
        return changed

    def warnings(self) -> Iterator[Note]:
        roster = self.roster
        for old, new in zip(roster.configs, self._configs, strict=True):
            yield from edit_warnings(old, new)
        for other in roster.other_configs:
            yield warning(f"{other.file} is for the {other.category} model, so it was not edited. Edit that model too.")
        yield from self._shift_warnings()
        if refilled := self.refilled:
            yield warning(
                f"Rows {some(refilled, 20)} were filled again: an earlier drop filled them from a row that goes now."
            )

    def problems(self) -> Iterator[str]:
        """Yield each way in which a dropped speaker may survive, or a sidecar be left wrong, with its way out."""
        roster = self.roster
        yield from unedited_lists(roster.configs, self.dropped)
        idle = roster.vacant.rows - set(self.dropped)
        if stale := [name for name, row in (roster.names or {}).items() if row in idle]:
            yield f"{MAP} still names {some(stale)}, whose rows are zero, so drop them too"
        if twins := self._copies_among(self.kept):
            yield f"rows {some(twins, 20)} are identical to dropped ones and give those voices, so drop them too"
        if category_of(roster.checkpoint) == "acoustic" and roster.speakers.intersection(self.dropped):
            yield from self._unsettled_shifts()

    def _copies_among(self, rows: Iterable[int]) -> list[int]:
        """Return the `rows` that are identical to the row of a speaker who is being dropped."""
        table = self.roster.table
        leaving = {table.rows[row].tobytes() for row in self.dropped if row not in self.roster.vacant.rows}
        return [row for row in rows if table.rows[row].tobytes() in leaving]

    @cached_property
    def _owners(self) -> Owners:
        roster = self.roster
        trained = {speaker: rows for speaker, rows in roster.shifting.rows.items() if speaker in roster.speakers}
        return roster.former.after_drop(trained, self.dropped, roster.checkpoint.get("global_step"))

    @cached_property
    def _configs(self) -> list[Config]:
        return [without_speakers(config, set(self.dropped)) for config in self.roster.configs]

    @cached_property
    def _moved(self) -> Shifted:
        """The new shifted rows of each kept speaker whose rows change when the data is binarized again."""
        shifting = self.roster.shifting
        config = next((config for config in self._configs if config.file == shifting.file), None)
        if config is None or not shifting.rows or not (config.names or any(item.rows() for item in self._configs)):
            return {}
        rows = implied_rows(config, self._configs, len(self.roster.table)) or {}
        return {row: new for row, new in rows.items() if row in self.kept and new != shifting.rows.get(row)}

    @cached_property
    def _parted(self) -> list[int]:
        """The pitch-shifted rows that are kept while their speaker is not, or the other way round."""
        kept, shifted = set(self.kept), self.roster.shifting.rows
        return sorted({row for speaker, own in shifted.items() for row in own if (row in kept) != (speaker in kept)})

    @property
    def _needs_record(self) -> bool:
        return bool(self._moved or self._parted)

    def _shift_warnings(self) -> Iterator[Note]:
        shifting = self.roster.shifting
        if self._moved:
            moves = (f"{list(shifting.rows.get(row, ()))} to {new} for row {row}" for row, new in self._moved.items())
            yield warning(
                f"Binarizing again will move the kept speakers' pitch-shifted audio to other rows: {some(moves)}. "
                f"This checkpoint's rows are recorded in {shifting.file}, under {RECORD}."
            )
        if gone := [row for row in self._parted if row in self.dropped]:
            yield warning(f"Rows {some(gone, 20)} are dropped, though a kept speaker's shifted audio trained them.")
        if left := [row for row in self._parted if row in self.kept]:
            yield warning(
                f"Rows {some(left, 20)} are kept, though they are the pitch-shifted rows of a speaker who is not. "
                "They still give that voice."
            )

    def _unsettled_shifts(self) -> Iterator[str]:
        """Yield the problems where the sidecars do not settle which rows are the pitch-shifted ones."""
        roster, shifting = self.roster, self.roster.shifting
        size, count = max(roster.speakers) + 1, len(roster.table)
        if shifting.file is None and 2 * size <= count and (spare := [row for row in self.kept if row >= size]):
            yield (
                f"rows {some(spare, 12)} have no name, and some hold the dropped voices if fixed pitch shifting "
                f"was on, so give the {CONFIG} that the trainer saved"
            )
        if not shifting.rows or shifting.is_recorded:
            return
        turns = range(1, max(shifting.all_rows) // size + 1)
        by_id = {row + turn * size for row in roster.speakers.intersection(self.dropped) for turn in turns}
        if any(config.parallel_rows() for config in roster.configs) and (left := sorted(by_id & set(self.kept))):
            yield (
                "the pitch-shifted rows were found by each data set's position, as in DiffSinger v2.0.0, but a "
                f"trainer that goes by id put the dropped voices in rows {some(left, 20)}, so drop those too"
            )
        if roster.names is None and not roster.former.all_rows and count >= (size + 1) * (len(turns) + 1):
            yield (
                f"the table has room for more speakers than {shifting.file} lists, which would move the "
                f"pitch-shifted rows, so give the {MAP} that the trainer saved"
            )
