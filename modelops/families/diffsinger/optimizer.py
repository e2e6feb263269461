"""Finding a table's optimizer moments without the model. An optimizer knows its parameters only by position."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from modelops.base.errors import InputError
from modelops.base.text import counted
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.network import Network
from modelops.checkpoint.places import name_of, tensors_in
from modelops.checkpoint.slots import Slot
from modelops.checkpoint.training import Optimizer, optimizers_in
from modelops.checkpoint.tree import holds_tensor
from modelops.families.diffsinger.tables import main_weights
from modelops.tensors.scanning import distinct
from modelops.tensors.tensor import Tensor

ENTRY = "optimizer_states"
_BUFFER = re.compile(r"(^|\.)(betas|spec_min|spec_max|_float_tensor|posterior_[^.]*|[^.]*alphas_cumprod[^.]*)$")


def moments_of(checkpoint: Checkpoint, tables: Sequence[Tensor]) -> dict[str, Tensor]:
    """Return the optimizer's moments for `tables`, by path. Raises `InputError` unless it is certain which they are."""
    for other in checkpoint.anatomy.optimizers:
        if other.place[0] != ENTRY and holds_tensor(other.saved):
            raise _uncertain(f"'{name_of(other.place)}' holds an optimizer that DiffSinger did not write")
    if not holds_tensor(saved := checkpoint.get(ENTRY)):
        return {}
    *muon, adamw = _optimizers(saved)
    weights, first = Network((), main_weights(checkpoint)), muon[0].slots if muon else []
    parameters = [weights.tensors[key] for key in weights.trainable if not _BUFFER.search(key)]
    if (count := len(first) + len(adamw.slots)) != len(parameters):
        raise _uncertain(f"the optimizer has {counted(count, 'parameter')}, but the weights have {len(parameters)}")
    found: dict[str, Tensor] = {}
    for table in distinct(tables):
        slots = _possible_slots(parameters, table, first, adamw.slots)
        if len(slots) != 1:
            raise _uncertain("several slots fit it" if slots else "the optimizer's shapes do not fit the weights")
        slot = adamw.slots[slots.pop()]
        found |= tensors_in(slot.state, (*adamw.place, "state", slot.id))
    return {path: tensor for path, tensor in found.items() if tensor.numel > 1}  # a single value is a step count


def _optimizers(saved: Any) -> list[Optimizer]:
    """A plain optimizer, or Muon and then AdamW."""
    if not isinstance(saved, list | tuple) or len(saved) != 1:
        raise _uncertain(f"{ENTRY} is not a list of one optimizer")
    is_chain = isinstance(saved[0], Mapping) and "optimizers" in saved[0]
    found = list(optimizers_in(saved[0], (ENTRY, 0)) if is_chain else optimizers_in(saved, (ENTRY,)))
    has_own_state = is_chain and holds_tensor(saved[0].get("state"))
    if len(found) != 1 + is_chain or has_own_state or not all(map(_lists_each_slot_once, found)):
        raise _uncertain(f"{ENTRY} is not a torch optimizer's state, or Muon's followed by AdamW's")
    if (most := max(len(optimizer.groups) for optimizer in found)) > 1:
        raise _uncertain(f"the optimizer has {most} parameter groups, whose order is not recorded")
    return found


def _lists_each_slot_once(optimizer: Optimizer) -> bool:
    ids, state = [slot.id for slot in optimizer.slots], (optimizer.saved or {})["state"]
    is_once = all(isinstance(id, int) for id in ids) and len(set(ids)) == len(ids)
    return is_once and isinstance(state, dict) and state.keys() <= set(ids)


def _takes(slot: Slot, parameter: Tensor) -> bool:
    return all(item.shape == parameter.shape for item in tensors_in(slot.state, ()).values() if item.numel > 1)


def _possible_slots(
    parameters: Sequence[Tensor], table: Tensor, muon: Sequence[Slot], adamw: Sequence[Slot]
) -> set[int]:
    """Return every AdamW slot that the table could have.

    It tries each way of splitting the parameters, in order, between Muon and AdamW.
    """
    deals: dict[int, set[int]] = {0: set()}  # maps the number of Muon slots used to the table's possible slots
    for dealt, parameter in enumerate(parameters):
        is_table = parameter.data is table.data
        may_be_muon = len(parameter.shape) >= 2 and not is_table
        following: dict[int, set[int]] = {}
        for used, slots in deals.items():
            if may_be_muon and used < len(muon) and _takes(muon[used], parameter):
                following.setdefault(used + 1, set()).update(slots)
            if (slot := dealt - used) < len(adamw) and _takes(adamw[slot], parameter):
                following.setdefault(used, set()).update({slot} if is_table else slots)
        deals = following
    return deals.get(len(muon), set())


def _uncertain(reason: str) -> InputError:
    return InputError(
        f"the speaker table's place in the optimizer state is not certain: {reason}.",
        "remove the optimizer in the same job: --apply strip-training-state --apply spk-embed.",
    )
