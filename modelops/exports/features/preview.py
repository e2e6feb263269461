"""A picture of the first utterances, as spectrograms."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from modelops.exports.pictures import Canvas
from modelops.tensors.dtypes import Array

_WIDTH, _HEIGHT, _MARGIN, _CAPTION = 640, 81, 12, 20

# A palette image compresses several times as fast as RGB. The greys are for anti-aliased text.
_INK, _PAPER, _LOWEST, _HIGHEST = 0, 31, 32, 255
_PALETTE = {
    _INK: (34, 34, 34),
    _PAPER: (255, 255, 255),
    _LOWEST: (16, 16, 64),
    106: (40, 110, 150),
    181: (80, 190, 120),
    _HIGHEST: (255, 235, 90),
}


def draw_features(utterances: Sequence[tuple[str, Array]]) -> bytes:
    """Draw each matrix below its caption, as a PNG.

    Time runs to the right on one scale, and the first column is at the bottom.
    """
    step = _CAPTION + _HEIGHT + _MARGIN
    canvas = Canvas(_WIDTH + 2 * _MARGIN, len(utterances) * step + _MARGIN, "L", _PAPER)
    longest = max(len(matrix) for _, matrix in utterances)
    for index, (caption, matrix) in enumerate(utterances):
        panel = Image.fromarray(_levels(matrix).T[::-1].copy())
        size = max(_WIDTH * len(matrix) // longest, 1), _HEIGHT
        canvas.label(_MARGIN, _MARGIN + index * step, caption, _INK)
        canvas.image.paste(panel.resize(size, Image.Resampling.NEAREST), (_MARGIN, _MARGIN + index * step + _CAPTION))
    channels = [np.interp(range(256), list(_PALETTE), channel) for channel in zip(*_PALETTE.values(), strict=True)]
    canvas.image.putpalette(np.stack(channels, axis=1).astype("u1").tobytes())
    return canvas.png()


def _levels(matrix: Array) -> Array:
    """Map a matrix's values to palette indices, clipping the lowest and the highest 1%."""
    values = matrix[:: len(matrix) // (2 * _WIDTH) + 1].astype("f8")
    finite = np.sort(values[np.isfinite(values)])
    low, high = finite[[len(finite) // 100, -1 - len(finite) // 100]] if len(finite) else (0.0, 0.0)
    shares = np.nan_to_num((values - low) / (high - low or 1.0)).clip(0, 1)
    return np.asarray(_LOWEST + shares * (_HIGHEST - _LOWEST), "u1")
