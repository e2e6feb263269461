"""Rebuilding an optimizer's state for a new seating."""

from collections.abc import Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

from modelops.checkpoint.places import words_in
from modelops.checkpoint.training import Optimizer
from modelops.checkpoint.tree import holds_tensor, like, map_tensors, value_sha256
from modelops.checkpoint.weights import AVERAGE_WORDS
from modelops.general_steps.following.seating import CannotFollowError, Plan, Seat, Seating
from modelops.tensors.data import Data
from modelops.tensors.tensor import Tensor

_WEIGHT_WORDS = AVERAGE_WORDS | {"z", "ax", "master", "slow"}
"""State under such a name is a copy of the weights, so it is filled as they are, and not with 0."""
_MOMENTS = ("exp_avg", "row_var", "col_var")
"""State that is no scalar, even where it has one element."""


def reseated(optimizer: Optimizer, plan: Plan, seating: Seating) -> Mapping[str, Any]:
    saved = optimizer.saved or {}
    if not (isinstance(saved["state"], dict) and isinstance(saved["param_groups"], list | tuple)):
        raise CannotFollowError("its state is not kept in plain dicts and lists")
    seats = list(chain(*plan.groups))
    ids = {seat: number if optimizer.goes_by_position else plan.names[seat.weight] for number, seat in enumerate(seats)}
    state = {ids[seat]: made for seat in seats if (made := state_of(seat, seating))}
    groups = []
    for old, group in zip(saved["param_groups"], plan.groups, strict=True):
        names = (
            {"param_names": [plan.names[seat.weight] for seat in group]} if plan.names and "param_names" in old else {}
        )
        groups.append(like(old, {**old, "params": [ids[seat] for seat in group], **names}))
    return like(saved, {**saved, "state": like(saved["state"], untied(state)), "param_groups": groups})


def state_of(seat: Seat, seating: Seating) -> Mapping[str, Any]:
    if not seat.is_remade:
        return seat.slots[0].state if seat.slots else {}
    place, key = seat.weight
    change, first = seating.changes[place], seat.slots[0].state
    if any(slot.state.keys() != first.keys() for slot in seat.slots):
        raise CannotFollowError(f"{key} joins parameters of which only some have been trained")
    state = {}
    for name, value in first.items():
        values = {source: slot.state[name] for source, slot in zip(change.sources[key], seat.slots, strict=True)}
        if all(isinstance(it, Tensor) and it.shape == seating.shape((place, at)) for at, it in values.items()):
            is_count = name == "step"  # which has the shape of a parameter that is a single number
            state[name] = value if is_count else change.remake(key, values, _WEIGHT_WORDS.isdisjoint(words_in(name)))
        elif str(name).startswith(_MOMENTS) or (value.numel > 1 if isinstance(value, Tensor) else holds_tensor(value)):
            raise CannotFollowError(f"the axes of {key} change, and its {name} does not have its shape")
        elif len({it.sha256() if isinstance(it, Tensor) else value_sha256(it) for it in values.values()}) > 1:
            raise CannotFollowError(f"{key} joins parameters whose {name} differs")
        else:
            state[name] = value
    return state


def untied(node: Any) -> Any:
    """Give each tensor data of its own. torch loads a shared one as it is, and then updates it once for each name."""
    seen: set[Data] = set()

    def own(path: str, tensor: Tensor) -> Tensor:
        if tensor.data in seen:
            return replace(tensor, data=tensor.data.copy())
        seen.add(tensor.data)
        return tensor

    return map_tensors(node, own)
