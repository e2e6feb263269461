"""Describing a table's speakers, for `inspect` and after an edit. It gives rows and names, never values."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from modelops.base.path_patterns import grouped
from modelops.base.text import some
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.findings import Finding, Headline, Metric, Note
from modelops.families.diffsinger.roster import Drop
from modelops.families.diffsinger.sidecars import read_names
from modelops.families.diffsinger.tables import Table, speaker_tables, table_keys

_MOST_TWINS = 20
_MOST_METRICS = 50


def describe(checkpoint: Checkpoint) -> dict[str, Any]:
    if not table_keys(checkpoint):
        return {"speaker_table": None, "speakers": []}
    key, tensor = next(iter(speaker_tables(checkpoint).items()))
    table = Table.of(tensor)
    names = _names_by_row(read_names(checkpoint.sidecars, len(table)) or {})
    twins = grouped(range(len(table)), lambda row: table.rows[row].tobytes())
    speakers = [
        {
            "row": row,
            "name": names.get(row),
            "zero": not values.any(),
            "identical_to": [twin for twin in twins[raw.tobytes()][: _MOST_TWINS + 1] if twin != row][:_MOST_TWINS],
        }
        for row, (raw, values) in enumerate(zip(table.rows, table.values(), strict=True))
    ]
    return {"speaker_table": key, "hidden_size": tensor.shape[1], "speakers": speakers}


def speaker_findings(drop: Drop, fill: str) -> Iterator[Finding]:
    roster, dropped, kept = drop.roster, drop.dropped, drop.kept
    by_row = _names_by_row(roster.names or {})
    for speaker, rows in roster.shifting.rows.items():
        for turn, row in enumerate(rows, 1):
            by_row.setdefault(row, f"{by_row.get(speaker, f'row {speaker}')} shifted {turn}")
    for speaker, rows in roster.former.rows.items():
        for row in rows:
            by_row.setdefault(row, f"{by_row.get(speaker, f'row {speaker}')} former row {row}")

    def text(rows: Iterable[int]) -> str:
        return ", ".join(f"{row} ({by_row[row]})" if row in by_row else str(row) for row in rows)

    yield Headline(f"Dropped {some(by_row.get(row, f'row {row}') for row in dropped)}")
    yield Note(f"Dropped rows: {text(dropped)}. They were filled with: {fill}.")
    yield Note(f"Kept rows: {text(kept)}.")
    if earlier := sorted(roster.vacant.rows - set(dropped)):
        yield Note(f"Rows dropped earlier: {text(earlier)}.")
    yield Note(
        "To train on, binarize the data again first. The trainer copies spk_map.json from binary_data_dir at each "
        "start, so the old data would bring the dropped speakers back."
    )
    yield Note(
        "This is not unlearning: the other weights were trained on the dropped voices, and are unchanged. "
        "The parent version still holds the dropped speakers, as does every other checkpoint of that training run."
    )
    yield Metric("speakers.dropped", len(dropped))
    yield Metric("speakers.kept", len(kept))
    for fate, rows in (("dropped", dropped), ("kept", kept)):
        if len(rows) <= _MOST_METRICS:
            yield from (
                Metric(f"speakers.{fate}.{label}", row, f"row {row}") for row, label in _labels(rows, by_row).items()
            )


def _names_by_row(names: Mapping[str, int]) -> dict[int, str]:
    by_row: dict[int, str] = {}
    for name, row in names.items():
        by_row[row] = f"{by_row[row]}, {name}" if row in by_row else name
    return by_row


def _labels(rows: Sequence[int], by_row: Mapping[int, str]) -> dict[int, str]:
    """Return a label for each row that is valid in an MLflow metric name. If two would collide, all use row numbers."""
    labels = {row: re.sub(r"[^\w-]+", "_", by_row.get(row) or f"row_{row}")[:100] for row in rows}
    is_clear = len({label.casefold() for label in labels.values()}) == len(rows)
    return labels if is_clear else {row: f"row_{row}" for row in rows}
