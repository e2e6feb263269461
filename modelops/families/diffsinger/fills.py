"""What takes the place of a dropped speaker's row."""

import hashlib
import struct
from statistics import NormalDist
from typing import Literal, TypeAlias

import numpy as np

from modelops.families.diffsinger.tables import Table
from modelops.tensors.dtypes import Array

Fill: TypeAlias = Literal["zeros", "random", "mean", "mean-kept", "cyclic"]


def filled(table: Table, dropped: list[int], kept: list[int], fill: Fill, seed: int) -> Table:
    """The table with new values in the rows `dropped`, made from the rows `kept`. Both are in ascending order."""
    if fill == "zeros":
        return table.with_rows(dropped, 0)
    if fill == "cyclic":
        return table.with_rows(dropped, table.rows[[kept[turn % len(kept)] for turn in range(len(dropped))]])
    values = table.values()
    if fill == "random":
        new = np.stack([random_row(seed, row, values.shape[1]) for row in dropped])
    else:
        with np.errstate(over="ignore", invalid="ignore"):  # the runner reports a new NaN or infinity
            new = (values if fill == "mean" else values[kept]).mean(axis=0, dtype="f8", keepdims=True)
    return table.with_rows(dropped, table.encode(new))


def random_row(seed: int, row: int, width: int) -> Array:
    """Return standard normal values that depend only on the arguments.

    Neither NumPy nor torch promises the same stream in its next version, so the bits come from SHAKE-256. Replays of
    stored versions depend on these values, so a change needs a new revision of the step.
    """
    words = struct.iter_unpack("<I", hashlib.shake_256(f"spk-embed/{seed}/{row}".encode()).digest(4 * width))
    return np.array([NormalDist().inv_cdf((word + 0.5) / 2**32) for (word,) in words], "f4")
