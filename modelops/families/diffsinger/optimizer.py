"""Finding a table's optimizer moments without the model. An optimizer knows its parameters only by position."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from modelops.base.errors import InputError
from modelops.base.text import counted
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.tree import holds_tensor, leaves, path_of
from modelops.families.diffsinger.tables import main_weights
from modelops.tensors.scanning import distinct
from modelops.tensors.tensor import Tensor

ENTRY = "optimizer_states"
_BUFFERS = ("betas", "spec_min", "spec_max", "_float_tensor")


@dataclass(frozen=True)
class _Slot:
    moments: Mapping[str, Tensor]
    """The parameter's optimizer moments, by path. A frozen parameter has none."""

    def takes(self, parameter: Tensor) -> bool:
        return all(moment.shape == parameter.shape for moment in self.moments.values())


def moments_of(checkpoint: Checkpoint, tables: Sequence[Tensor]) -> dict[str, Tensor]:
    """Return the optimizer's moments for `tables`, by path. Raises `InputError` unless it is certain which they are."""
    for key, entry in checkpoint.tree.items():
        if key != ENTRY and isinstance(entry, Mapping) and "param_groups" in entry and holds_tensor(entry):
            raise _uncertain(f"'{key}' holds an optimizer that DiffSinger did not write")
    saved = checkpoint.get(ENTRY)
    if not holds_tensor(saved):
        return {}
    if not isinstance(saved, list | tuple) or len(saved) != 1:
        raise _uncertain(f"{ENTRY} is not a list of one optimizer")
    optimizers, parameters = _optimizers(saved[0]), _parameters(main_weights(checkpoint))
    if (count := sum(map(len, optimizers))) != len(parameters):
        raise _uncertain(f"the optimizer has {counted(count, 'parameter')}, but the weights have {len(parameters)}")
    muon, adamw = optimizers if len(optimizers) == 2 else ([], optimizers[0])
    found: dict[str, Tensor] = {}
    for table in distinct(tables):
        slots = _possible_slots(parameters, table, muon, adamw)
        if len(slots) != 1:
            raise _uncertain("several slots fit it" if slots else "the optimizer's shapes do not fit the weights")
        found |= adamw[slots.pop()].moments
    return found


def _parameters(state: Mapping[Any, Any]) -> list[Tensor]:
    """Return the tensors that `model.parameters()` gave the optimizer: no buffers, and each tied tensor only once."""
    seen, parameters = set(), []
    for key, tensor in state.items():
        if isinstance(tensor, Tensor) and tensor.data not in seen:
            seen.add(tensor.data)
            name = str(key).rpartition(".")[2]
            if not (name in _BUFFERS or "alphas_cumprod" in name or name.startswith("posterior_")):
                parameters.append(tensor)
    return parameters


def _optimizers(saved: Any) -> list[list[_Slot]]:
    """The slots of a plain optimizer, or those of Muon and then of AdamW."""
    if not (isinstance(saved, Mapping) and "optimizers" in saved):
        return [_slots(saved, ENTRY, 0)]
    chain = saved["optimizers"]
    if not isinstance(chain, list | tuple) or len(chain) != 2 or holds_tensor(saved.get("state")):
        raise _uncertain("the chained optimizer is not Muon followed by AdamW")
    return [_slots(item, ENTRY, 0, "optimizers", index) for index, item in enumerate(chain)]


def _slots(optimizer: Any, *keys: object) -> list[_Slot]:
    try:
        groups, state = optimizer["param_groups"], dict(optimizer["state"])
        if len(groups) != 1:
            raise _uncertain(f"the optimizer has {len(groups)} parameter groups, whose order is not recorded")
        numbers = list(groups[0]["params"])
        if len(set(numbers)) != len(numbers) or not state.keys() <= set(numbers):
            raise ValueError
    except (KeyError, TypeError, ValueError, IndexError):
        raise _uncertain(f"{path_of(*keys)} is not a torch optimizer's state") from None
    slots = []
    for number in numbers:
        held = leaves(state.get(number), path_of(*keys, "state", number))
        # A single value is a step count.
        slots.append(_Slot({path: leaf for path, leaf in held if isinstance(leaf, Tensor) and leaf.numel > 1}))
    return slots


def _possible_slots(
    parameters: Sequence[Tensor], table: Tensor, muon: Sequence[_Slot], adamw: Sequence[_Slot]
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
            if may_be_muon and used < len(muon) and muon[used].takes(parameter):
                following.setdefault(used + 1, set()).update(slots)
            if (slot := dealt - used) < len(adamw) and adamw[slot].takes(parameter):
                following.setdefault(used, set()).update({slot} if is_table else slots)
        deals = following
    return deals.get(len(muon), set())


def _uncertain(reason: str) -> InputError:
    return InputError(
        f"the speaker table's place in the optimizer state is not certain: {reason}.",
        "remove the optimizer in the same job: --apply strip-training-state --apply spk-embed.",
    )
