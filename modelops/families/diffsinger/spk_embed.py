"""The step that drops speakers."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from glob import escape
from typing import Annotated, Self

import numpy as np
from pydantic import BeforeValidator, Field, model_validator

from modelops.base.errors import InputError
from modelops.base.text import some
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.findings import Check, Finding, Metric, Note, warning
from modelops.engine.step import Effects, Params, step
from modelops.families.diffsinger import optimizer
from modelops.families.diffsinger.fills import Fill, filled
from modelops.families.diffsinger.report import speaker_findings
from modelops.families.diffsinger.roster import Drop, Roster
from modelops.families.diffsinger.selection import Speaker, dropped_rows, misleading_numbers, parse_speakers
from modelops.families.diffsinger.sidecars import CONFIG, MAP
from modelops.families.diffsinger.tables import Table, find_copies, main_weights, speaker_tables
from modelops.families.diffsinger.traces import Removal, trace_checks
from modelops.tensors.data import Data
from modelops.tensors.tensor import Tensor

_CLEAN = "the speakers that were meant are gone, and the sidecars agree"
_Speakers = Annotated[
    tuple[Speaker, ...] | None, BeforeValidator(lambda value: None if value is None else parse_speakers(value))
]


class SpkEmbed(Params):
    drop: _Speakers = Field(None, description="The speakers to drop, by row or name: 1,3 or alto,bass.")
    retain: _Speakers = Field(None, description="The speakers to keep. All others are dropped.")
    fill: Fill = Field("zeros", description="What takes a dropped row's place.")
    seed: int = Field(0, description="For --fill random.")

    @model_validator(mode="after")
    def _has_one_list(self) -> Self:
        if (self.drop is None) == (self.retain is None):
            raise ValueError("give exactly one of --drop and --retain")
        if not self.speakers:
            raise ValueError(f"{self.flag} is empty; it needs at least one speaker")
        return self

    @property
    def flag(self) -> str:
        return "--retain" if self.drop is None else "--drop"

    @property
    def speakers(self) -> tuple[Speaker, ...]:
        return self.drop or self.retain or ()


@dataclass(frozen=True)
class _Targets:
    """Everything in a checkpoint that holds data about the speakers, and so must be edited."""

    drop: Drop
    """Which rows of the model's own table are dropped and kept."""
    rows: Mapping[int, tuple[list[int], list[int]]]
    """The rows to overwrite and the rows to keep, keyed by a table's row count.

    A file with both an acoustic and a variance table may have two counts.
    """
    tables: Mapping[str, Tensor]
    moments: Mapping[str, Tensor]

    @classmethod
    def of(cls, checkpoint: Checkpoint, params: SpkEmbed) -> "_Targets":
        own = list(speaker_tables(checkpoint).values())
        roster = Roster.of(checkpoint, Table.of(own[0]), params.seed)
        drop = roster.drop(params.flag, params.speakers)
        rows = {len(roster.table): (sorted([*drop.dropped, *drop.refilled]), drop.kept)}
        for count in {table.shape[0] for table in own} - rows.keys():
            dropped = dropped_rows(params.flag, params.speakers, count, roster.names)
            rows[count] = (dropped, sorted(set(range(count)) - set(dropped)))
        tables = find_copies(checkpoint.tensors(), own)
        return cls(drop, rows, tables, optimizer.moments_of(checkpoint, own))


def _effects(checkpoint: Checkpoint, params: SpkEmbed) -> Effects:
    targets = _Targets.of(checkpoint, params)
    sidecars = [f"sidecar:{name}" for name in targets.drop.sidecars()]
    return Effects(changes=tuple(map(escape, [*targets.tables, *targets.moments, *sidecars])))


@step("spk-embed", revision=3, effects=_effects, accepts="diffsinger:*")
def spk_embed(checkpoint: Checkpoint, params: SpkEmbed) -> Checkpoint:
    """Drop speakers from a DiffSinger model, without renumbering the others.

    Their rows are overwritten in the table and in every copy of it, their optimizer moments are zeroed, and
    their names leave spk_map.json and the config. Rows of fixed pitch shifting go with their speaker. The output
    is searched for the old rows as it is written. This is not unlearning.
    """
    targets, tensors = _Targets.of(checkpoint, params), checkpoint.tensors()
    edited: dict[str, Tensor] = {}
    for path, moment in targets.moments.items():
        edited[path] = Table.of(moment).with_rows(targets.rows[moment.shape[0]][0], 0).in_place_of(moment)

    removals, done = [], dict[Data, Tensor]()
    for path, model in targets.tables.items():
        tensor = tensors[path]
        if tensor.data not in done:
            table = Table.of(model)
            dropped, kept = targets.rows[len(table)]
            new = filled(table, dropped, kept, params.fill, params.seed)
            removals.append(_removal(table, new, dropped, params.fill))
            done[tensor.data] = new.in_place_of(tensor)
        edited[path] = replace(tensor, data=done[tensor.data].data)

    sidecars = targets.drop.sidecars()
    if not sidecars and all(tensor.equals(tensors[path]) for path, tensor in edited.items()):
        raise InputError(
            f"rows {some(targets.drop.dropped, 20)} already hold what --fill {params.fill} would write.",
            "these speakers have been dropped before; list the rest with `modelops inspect`.",
        )
    result = checkpoint.map_tensors(lambda path, tensor: edited.get(path, tensor))
    for name, content in sidecars.items():
        result = result.with_sidecar(name, content)
    problems = list(_problems(checkpoint, targets, params))
    return result.with_findings(
        *_findings(targets, params),
        *([Check.of(_CLEAN, problems, id="speakers")] if problems else []),
        Metric("speakers.tables_edited", len(done)),
        Metric("speakers.moments_zeroed", len(targets.moments)),
        *trace_checks(result, removals),
    )


def _removal(old: Table, new: Table, dropped: list[int], fill: Fill) -> Removal:
    # A row that an earlier job filled from the same seed gets the same values again, and reveals no speaker.
    harmless = new.values() if fill == "random" else np.delete(old.values(), dropped, axis=0)
    return Removal(old, dropped, harmless)


def _findings(targets: _Targets, params: SpkEmbed) -> Iterator[Finding]:
    roster, dropped = targets.drop.roster, targets.drop.dropped
    names = roster.names or {}
    fill = f"random, from seed {params.seed}" if params.fill == "random" else params.fill
    yield from speaker_findings(targets.drop, fill)
    moments = f" The same rows were zeroed in {some(targets.moments)}." if targets.moments else ""
    yield Note(f"The rows were replaced in {some(targets.tables, 20)}.{moments}")
    if roster.names is None:
        text = f"There was no {MAP} among the sidecars. A map kept elsewhere still names the dropped speakers."
        yield Note(text, lacks=MAP)
    elif names and set(names.values()) <= set(dropped):
        yield warning(f"No kept row has a name, so {MAP} is now empty. DiffSinger's exporter rejects an empty map.")
    if not roster.configs:
        yield Note("There was no config among the sidecars, so none was edited.", lacks=CONFIG)
    if params.fill == "mean":
        yield warning(
            "--fill mean averages all rows, so the dropped rows can be solved from the result: a single one exactly, "
            "and of several, their sum. Use --fill mean-kept to leave nothing of them."
        )
    yield from targets.drop.warnings()


def _problems(checkpoint: Checkpoint, targets: _Targets, params: SpkEmbed) -> Iterator[str]:
    roster = targets.drop.roster
    names = roster.names or {}
    for row in misleading_numbers(params.speakers, len(roster.table), names):
        yield f"{params.flag} {row} is read as row {row}, so for the speaker named '{row}' give row {names[str(row)]}"
    for path in _unnamed_lookalikes(checkpoint, targets):
        yield f"{path} has the table's shape and may be an average of it, so remove it first with drop-keys"
    yield from targets.drop.problems()


def _unnamed_lookalikes(checkpoint: Checkpoint, targets: _Targets) -> list[str]:
    """List unedited tensors with the table's shape and no name to identify them, such as an EMA kept as a list."""
    shapes = {table.shape for table in targets.tables.values()}
    state = main_weights(checkpoint)
    others = tuple(str(key).removeprefix("model.") for key in state)
    return [
        path
        for path, tensor in checkpoint.tensors().items()
        if tensor.shape in shapes
        and path not in targets.tables
        and not (path.startswith(f"{optimizer.ENTRY}/") and "/state/" in path)
        and not path.endswith(others)
    ]
