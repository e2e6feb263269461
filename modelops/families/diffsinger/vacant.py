"""The rows that an earlier drop filled. A checkpoint does not record them, so most are known by their values."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np

from modelops.families.diffsinger.fills import random_row
from modelops.families.diffsinger.tables import Table
from modelops.tensors.dtypes import Array

_ROUNDING = 0.01
"""The tolerance for recognising a fill, relative to the row's norm.

It allows for a cast since the drop, and no trained row comes this near.
"""


@dataclass(frozen=True)
class Vacant:
    rows: set[int]
    means: set[int]
    """The vacant rows that hold a mean of other rows, from which one of those rows could be recovered."""


def zero_rows(table: Table) -> set[int]:
    return {number for number, row in enumerate(table.values()) if not row.any()}


def vacant_rows(table: Table, occupied: Collection[int] | None, seed: int, filled: Collection[int]) -> Vacant:
    """Find the rows of zeros, and the rows outside `occupied` that hold another fill.

    `occupied` is None if no sidecar says which rows have speakers. Only rows of zeros are then found.
    `filled` lists the rows that are on record as filled, whatever they hold.
    """
    zeros = zero_rows(table)
    if occupied is None:
        return Vacant(zeros, set())
    values, raws = table.values().astype("f8"), [row.tobytes() for row in table.rows]
    unnamed = [row for row in range(len(table)) if row not in zeros and row not in occupied]
    counts, of_speakers = Counter(raws), {raws[row] for row in occupied if row < len(table)}

    def is_near(row: int, other: Array) -> bool:
        return bool(np.linalg.norm(values[row] - other) <= _ROUNDING * np.linalg.norm(values[row]))

    with np.errstate(all="ignore"):
        copies = {row for row in unnamed if raws[row] in of_speakers}
        drawn = {row for row in unnamed if any(is_near(row, random_row(s, row, values.shape[1])) for s in {0, seed})}
        # Several equal rows that match no speaker can only be a mean. A lone row must equal the mean of the others.
        means = {row for row in unnamed if counts[raws[row]] > 1} - copies
        rest = sorted(set(range(len(table))) - zeros - copies - drawn - means)
        total, singles = values[rest].sum(axis=0), set(unnamed).intersection(rest)
        means |= {row for row in singles if len(rest) > 2 and is_near(row, (total - values[row]) / (len(rest) - 1))}
    # Training has moved the rows that such a fill was made from, so it may be an old copy or mean of any of them.
    means |= set(filled) - zeros - copies - drawn
    return Vacant(zeros | copies | drawn | means, means)
