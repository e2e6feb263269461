"""What a step does to one network, in a form that can be repeated on its averages and its optimizer's moments."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from modelops.checkpoint.weights import State
from modelops.tensors.tensor import Tensor

Remake: TypeAlias = Callable[[str, Mapping[str, Tensor], bool], Tensor]


def _only_source(key: str, tensors: Mapping[str, Tensor], zero_fill: bool) -> Tensor:
    (tensor,) = tensors.values()
    return tensor


@dataclass(frozen=True)
class Change:
    """The new form of one plain network."""

    state: State
    """The new `Network.state`, in order. What is saved beside the weights, such as an epoch, need not be in it."""
    sources: Mapping[str, tuple[str, ...]]
    """The old keys that each new key is made from: none, if it is new or wholly replaced. The rest are dropped."""
    remake: Remake = _only_source
    """`remake(key, tensors, zero_fill)` makes `key` by the same rule, from other tensors of its sources' shapes.

    `tensors` has exactly those sources, by old key. With `zero_fill`, whatever the rule fills in is 0.
    """
