"""Bounds on what a file may claim, checked before anything is allocated. See docs/reference/limits.md."""

import math
from collections.abc import Iterable

KIB = 1 << 10
MIB = 1 << 20
GIB = 1 << 30

CHUNK_BYTES = 2 * MIB
"""How much tensor data moves at a time. A multiple of every element size."""

MAX_DEPTH = 100
MAX_DIGITS = 300
"""The longest integer in a text. One of this length still converts to a float."""
MAX_NODES = 20_000_000
MAX_DIMENSIONS = 32
MAX_STRUCTURE_BYTES = 1 * GIB
MAX_SIDECAR_BYTES = 16 * MIB

MAX_REPEATS = 10_000
"""The most combinations in a rule's `for`, and the most tensors in one stack."""
MAX_EXPRESSION = 200
MAX_PLACEHOLDERS = 8
MAX_STARS = 3
MAX_FILLED_BYTES = 64_000_000_000


def is_count(number: int) -> bool:
    """Whether `number` can be a length, a stride or an offset, with room to spare in a signed 64-bit integer."""
    return 0 <= number < 1 << 62


def is_possible_shape(shape: Iterable[int], element_size: int) -> bool:
    """Whether an array can have this shape. Axes of length 0 are skipped, since the others must still fit."""
    return is_count(math.prod(filter(None, shape)) * element_size)


def expanded_bytes(file_size: int) -> int:
    """The most bytes that a file may expand to, through strides, shared storage or compression."""
    return 1 * GIB + 64 * file_size


def expanded_nodes(file_size: int) -> int:
    """The most values that a pickle may expand to. A shared value counts once for each reference to it."""
    return min(MAX_NODES, 200_000 + 16 * file_size)
