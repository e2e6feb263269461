"""A picture of the first utterances, as spectrograms."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from modelops.core.dtypes import Array
from modelops.exports.pictures import Canvas

_WIDTH, _HEIGHT, _MARGIN, _CAPTION = 640, 81, 12, 20
_SHADES = np.array([(16, 16, 64), (40, 110, 150), (80, 190, 120), (255, 235, 90)])


def draw_features(utterances: Sequence[tuple[str, Array]]) -> bytes:
    """Each caption over its matrix. Time runs to the right on one scale, and the first column is at the bottom."""
    step = _CAPTION + _HEIGHT + _MARGIN
    canvas = Canvas(_WIDTH + 2 * _MARGIN, len(utterances) * step + _MARGIN)
    longest = max(len(matrix) for _, matrix in utterances)
    ramp = [np.interp(np.arange(256), np.linspace(0, 255, len(_SHADES)), channel) for channel in _SHADES.T]
    for index, (caption, matrix) in enumerate(utterances):
        panel = Image.fromarray(_levels(matrix).T[::-1].copy())
        panel.putpalette(np.stack(ramp, axis=1).astype("u1").tobytes())
        size = max(_WIDTH * len(matrix) // longest, 1), _HEIGHT
        canvas.label(_MARGIN, _MARGIN + index * step, caption)
        canvas.image.paste(panel.resize(size, Image.Resampling.NEAREST), (_MARGIN, _MARGIN + index * step + _CAPTION))
    return canvas.png()


def _levels(matrix: Array) -> Array:
    """From 0 to 255, over all but the most extreme of its values."""
    values = matrix[:: len(matrix) // (2 * _WIDTH) + 1].astype("f8")
    finite = np.sort(values[np.isfinite(values)])
    low, high = finite[[len(finite) // 100, -1 - len(finite) // 100]] if len(finite) else (0.0, 0.0)
    return np.asarray(np.nan_to_num((values - low) / (high - low or 1.0)).clip(0, 1) * 255, "u1")
