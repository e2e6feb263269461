"""Converting one tensor to another precision, and detecting when it underflows to all zeros."""

import re
import shlex
from collections.abc import Sequence

import numpy as np

from modelops.checkpoint.findings import Check, StreamCheck, Watcher
from modelops.tensors.dtypes import Array
from modelops.tensors.tensor import Tensor

_NO_UNDERFLOW = "no weight underflows to all zeros"


class Rounding:
    """A tensor's values in another type. Underflow is detected during the conversion, so they are read only once."""

    def __init__(self, tensor: Tensor, dtype: str) -> None:
        self.data = tensor.map_elements(self._convert, dtype).data
        self._had_values = self._has_values = False

    @property
    def has_underflowed(self) -> bool:
        return self._had_values and not self._has_values

    def _convert(self, values: Array) -> Array:
        # torch takes float64 to the 16-bit types by way of float32, which now and then rounds differently.
        with np.errstate(over="ignore", invalid="ignore"):  # the runner reports a new infinity
            narrow = values.astype("<f4", copy=False)
            if not self._has_values and values.size:
                dtype, extremes = self.data.dtype, np.array([narrow.min(), narrow.max()])
                self._has_values = bool(dtype.decode(dtype.encode(extremes)).any())
                self._had_values = self._had_values or self._has_values or bool(values.any())
        return narrow


def underflow_check(weights: Sequence[tuple[str, str, Rounding]], *, can_keep: bool) -> StreamCheck:
    """Fails if any of the `weights`, given by path and key, had values and is written as zeros."""

    def verdict() -> Check:
        lost = {path: key for path, key, rounding in weights if rounding.has_underflowed}
        pattern = f"^({'|'.join(map(re.escape, dict.fromkeys(lost.values())))})$"
        keep = f", or leave them as they were with --keep {shlex.quote(pattern)}" * can_keep
        return Check.of(_NO_UNDERFLOW, list(lost), id="zeros", hint=f"Choose a type with a wider range{keep}.")

    return StreamCheck(_NO_UNDERFLOW, lambda _: Watcher(verdict))
