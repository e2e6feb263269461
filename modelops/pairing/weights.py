"""What is known of each entry of a state dict: its shape, its ties and a hash of its values."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from modelops.checkpoint.inert import Object
from modelops.checkpoint.weights import State
from modelops.tensors.data import Data
from modelops.tensors.dtypes import Chunk
from modelops.tensors.scanning import scan
from modelops.tensors.tensor import Tensor

Shape: TypeAlias = tuple[int, ...] | None

_COARSEST_FIRST = ("bfloat16", "float16", "float32", "float64")
_ENOUGH_VALUES = 6
"""How many different values make a tensor distinctive.

Zeros, ones, masks and counters have fewer, and are often equal by coincidence.
"""
_SAMPLE = 256


@dataclass(frozen=True, slots=True)
class Weight:
    key: str
    shape: Shape
    """None for a value that is not a tensor, such as a module's extra state."""
    is_floating: bool = True
    storage: Data | None = None
    """The tensor's data, which is the same object for tied weights."""
    values: str | None = None
    """A hash of its shape and values. None if they are unknown, or no tensor on the other side has its shape."""
    is_distinctive: bool = False
    """Whether its values are too varied to equal another tensor's by chance."""


def shape_of(value: Any) -> Shape:
    """The shape of a tensor, even of one on the meta device, or None for any other value."""
    if isinstance(value, Object) and value.maker.name == "_rebuild_meta_tensor_no_storage":
        size = next(iter(value.args[1:2]), None)
        return tuple(size) if isinstance(size, tuple) and all(isinstance(length, int) for length in size) else None
    return value.shape if isinstance(value, Tensor) else None


def read_weights(old: State, new: State) -> tuple[list[Weight], list[Weight]]:
    """Describe both state dicts. Each tensor whose shape is on both sides is streamed once.

    Floats of one shape are compared in the coarsest of their types, so a cast copy is still recognised.
    """
    sides = [{key: value for key, value in state.items() if isinstance(value, Tensor)} for state in (old, new)]
    shapes = {tensor.shape for tensor in sides[0].values()} & {tensor.shape for tensor in sides[1].values()}
    types: dict[Shape, set[str]] = defaultdict(set)
    for tensor in (*sides[0].values(), *sides[1].values()):
        types[tensor.shape].add(tensor.dtype.name)

    def comparable(tensor: Tensor) -> Tensor:
        if tensor.dtype.name not in _COARSEST_FIRST:
            return tensor
        coarsest = next(name for name in _COARSEST_FIRST if name in types[tensor.shape])
        return tensor if coarsest == tensor.dtype.name else tensor.map_elements(np.asarray, coarsest)

    def read(state: State, tensors: Mapping[str, Tensor], label: str) -> list[Weight]:
        compared = {(item.data, item.shape): comparable(item) for item in tensors.values() if item.shape in shapes}
        variety = _Variety()
        scan(compared.values(), label, [variety.see])
        weights = []
        for key, value in state.items():
            if not isinstance(value, Tensor):
                weights.append(Weight(key, shape_of(value)))
            elif (seen := compared.get((value.data, value.shape))) is None:
                weights.append(Weight(key, value.shape, value.dtype.is_floating, value.data))
            else:
                values, is_varied = f"{seen!r} {seen.sha256()}", seen.data in variety.varied
                weights.append(Weight(key, value.shape, value.dtype.is_floating, value.data, values, is_varied))
        return weights

    return read(old, sides[0], "Reading the old weights"), read(new, sides[1], "Reading the new weights")


class _Variety:
    """Notes which tensors have many different values, from the start of each chunk and a sample across it."""

    def __init__(self) -> None:
        self.varied: set[Data] = set()

    def see(self, tensor: Tensor, chunk: Chunk) -> None:
        if tensor.data not in self.varied:
            elements = np.frombuffer(chunk, f"V{tensor.dtype.size}")
            sample = {*elements[:_SAMPLE].tolist(), *elements[:: len(elements) // _SAMPLE | 1].tolist()}
            if len(sample) >= _ENOUGH_VALUES:
                self.varied.add(tensor.data)
