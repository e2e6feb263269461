"""Exact dynamic time warping."""

import numpy as np

from modelops.tensors.dtypes import Array


def align(first: Array, second: Array) -> tuple[list[int], list[int]]:
    """Return each sequence's frame indices along the cheapest warping path. Ties go to the diagonal step."""
    rows, columns = len(first), len(second)
    total = np.full((rows + 1, columns + 1), np.inf)
    total[0, 0], total[1:, 1:] = 0, _distances(first, second)
    # The cells of an anti-diagonal do not depend on each other, and lie `columns` apart in the flat array.
    flat, above = total.reshape(-1), columns + 1
    for diagonal in range(2, rows + columns + 1):
        start = max(1, diagonal - columns) * columns + diagonal
        stop = min(rows, diagonal - 1) * columns + diagonal + 1
        best = np.minimum(flat[start - 1 : stop - 1 : columns], flat[start - above : stop - above : columns])
        np.minimum(best, flat[start - above - 1 : stop - above - 1 : columns], out=best)
        flat[start:stop:columns] += best
    path, cell = [], flat.size - 1
    while cell:
        path.append(cell)
        cell = min(cell - above - 1, cell - above, cell - 1, key=flat.item)
    path.reverse()
    return [cell // above - 1 for cell in path], [cell % above - 1 for cell in path]


def _distances(first: Array, second: Array) -> Array:
    """The Euclidean distance of every frame to every frame of the other side, by one matrix product."""
    centre = second.mean(axis=0)
    left, right = first - centre, second - centre
    scale = np.einsum("ij,ij->i", left, left)[:, None] + np.einsum("ij,ij->i", right, right)
    squares = scale - 2 * (left @ right.T)
    # For nearly equal frames the subtraction leaves only rounding error, so those distances are computed directly.
    doubtful = squares <= 1e-8 * scale
    for row in np.flatnonzero(doubtful.any(axis=1)):
        squares[row, doubtful[row]] = np.square(second[doubtful[row]] - first[row]).sum(axis=1)
    return np.asarray(np.sqrt(squares))
