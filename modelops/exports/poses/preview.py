"""A picture of generated poses over their references."""

from collections.abc import Sequence

import numpy as np

from modelops.exports.pictures import Canvas
from modelops.tensors.dtypes import Array

_CELL, _COLUMNS, _MARGIN, _CAPTION = 128, 6, 12, 20
_GENERATED, _REFERENCE = "#d55e00", "#0072b2"
_MOST_JOINTS = 1000


def draw_poses(clips: Sequence[tuple[str, Array, Array]], coords: int) -> bytes:
    """Draw a row for each pair of chunks, as a PNG. It shows each joint's first two coordinates at a few frames."""
    step = _CAPTION + _CELL + _MARGIN
    canvas = Canvas(_COLUMNS * _CELL + 2 * _MARGIN, _MARGIN + _CAPTION + len(clips) * step)
    canvas.label(_MARGIN, 8, "generated (dots)", _GENERATED)
    canvas.label(_MARGIN + _CELL, 8, "reference (rings)", _REFERENCE)
    for row, (caption, *pair) in enumerate(clips):
        top = _MARGIN + 2 * _CAPTION + row * step
        canvas.label(_MARGIN, top - _CAPTION, caption)
        frames = sorted({column * (len(pair[0]) - 1) // (_COLUMNS - 1) for column in range(_COLUMNS)})
        generated, reference = _fitted(np.stack([_points(side[frames], coords) for side in pair]))
        for column, frame in enumerate(frames):
            left = _MARGIN + column * _CELL
            canvas.draw.rectangle((left, top, left + _CELL, top + _CELL), outline="#cccccc")
            canvas.label(left + 4, top + 2, str(frame), "#888888")
            for x, y in _finite(reference[column]):
                canvas.draw.circle((left + x, top + y), 3, outline=_REFERENCE)
            for x, y in _finite(generated[column]):
                canvas.draw.circle((left + x, top + y), 1.5, fill=_GENERATED)
    return canvas.png()


def _points(frames: Array, coords: int) -> Array:
    """Return points of shape `[frame, joint, (x, y)]`.

    Frames that are not 2D or 3D joints are plotted value by value.
    """
    with np.errstate(invalid="ignore"):
        values = frames[:, : _MOST_JOINTS * coords].astype("f8")
    joints = values.shape[1] // coords
    if coords > 1 and joints:
        return values[:, : joints * coords].reshape(len(values), joints, coords)[..., :2]
    return np.stack([np.broadcast_to(np.linspace(0, 1, values.shape[1]), values.shape), -values], axis=-1)


def _fitted(points: Array) -> Array:
    """Scale points to pixels within a cell, using one scale for both sides, both axes and all frames."""
    finite = _finite(points.reshape(-1, 2))
    if not len(finite):
        return points
    low, high = finite.min(axis=0), finite.max(axis=0)
    return np.asarray((points - (low + high) / 2) * (_CELL - 24) / ((high - low).max() or 1) + _CELL / 2)


def _finite(points: Array) -> Array:
    return np.asarray(points[np.isfinite(points).all(axis=1)])
