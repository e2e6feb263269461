"""Drafts: results that are known by shape alone, and can be made from the weights, an average or a moment."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from modelops.base.errors import InputError
from modelops.base.text import some
from modelops.tensors.data import Data
from modelops.tensors.dtypes import DType
from modelops.tensors.parts import Trace
from modelops.tensors.tensor import PLAIN, Tensor
from modelops.tensors.views import Arranged, Demand, SharedRead, Tiling


@dataclass(frozen=True, eq=False)
class Draft:
    shape: tuple[int, ...]
    dtype: DType | None
    """None for an entry that is not a tensor."""
    key: str | None = None
    """Its key in the step's input, if it is that entry unchanged."""
    tiling: Tiling = field(default=Tiling((), ()))
    inputs: tuple["Draft", ...] = ()
    demands: tuple[Demand, ...] = ()
    """For each input, what all the results of the match need of it."""
    parts: tuple[Trace, ...] = ()
    """The ledger's words for each move, and then for each fill."""
    copy: int = 0
    """How many earlier results of the match have the same values. Copies are not tied to each other."""

    @classmethod
    def of(cls, key: str, item: Any) -> "Draft":
        return cls(item.shape, item.dtype, key) if isinstance(item, Tensor) else cls((), None, key)

    @cached_property
    def sources(self) -> tuple[str, ...]:
        """The keys in the step's input that it is made from."""
        keys = (key for draft in self.inputs for key in draft.sources)
        return tuple(dict.fromkeys(keys)) if self.key is None else (self.key,)


class Maker:
    """Makes lazy tensors of drafts. Equal changes of the same data give the same data, so that ties survive."""

    def __init__(self) -> None:
        self._tensors: dict[object, Tensor] = {}
        self._data: dict[object, Data] = {}
        self._readers: dict[object, SharedRead] = {}

    def make(self, draft: Draft, tensors: Mapping[str, Tensor], zero_fill: bool = False) -> Tensor:
        if draft.key is not None:
            return tensors[draft.key]
        identity = (draft, zero_fill, *(tensors[key] for key in draft.sources))
        if identity not in self._tensors or not draft.sources:
            self._tensors[identity] = self._arranged(draft, tensors, zero_fill)
        return self._tensors[identity]

    def _arranged(self, draft: Draft, tensors: Mapping[str, Tensor], zero_fill: bool) -> Tensor:
        inputs, plan = [self.make(each, tensors, zero_fill) for each in draft.inputs], draft.tiling
        origins = tuple(dict.fromkeys(origin for tensor in inputs for origin in tensor.origins))
        if len({tensor.dtype for tensor in inputs}) > 1:
            raise InputError(f"{some(origins)} differ in type, so they cannot be joined.", "cast them first.")
        dtype = inputs[0].dtype if inputs else draft.dtype
        assert dtype is not None
        if zero_fill:
            plan = replace(plan, fills=tuple(replace(fill, value=0) for fill in plan.fills))
        needs = zip((tensor.data for tensor in inputs), draft.demands, strict=True)
        data: Data = Arranged(dtype, plan, [self._readers.setdefault(need, SharedRead(*need)) for need in needs])
        if inputs:
            data = self._data.setdefault((plan, draft.copy, *(tensor.data for tensor in inputs)), data)
        moved = zip(plan.moves, draft.parts, strict=False)
        parts = [each for move, part in moved for each in part.within(inputs[move.source].parts)]
        parts += [replace(part, how="filled with 0") if zero_fill else part for part in draft.parts[len(plan.moves) :]]
        return Tensor(draft.shape, data, inputs[0].form if inputs else PLAIN, origins, tuple(dict.fromkeys(parts)))
