"""The training state that has a slot for each parameter: optimizers, and averages that are lists."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.findings import Note
from modelops.checkpoint.places import Place, children, entry_at, is_within, keys_of, name_of, opened, tensors_in
from modelops.checkpoint.slots import Slot
from modelops.checkpoint.training import Optimizer, is_optimizer_file
from modelops.checkpoint.tree import path_of
from modelops.checkpoint.weights import is_array
from modelops.general_steps.following.moments import reseated, state_of
from modelops.general_steps.following.seating import CannotFollowError, Seating
from modelops.tensors.tensor import Tensor


@dataclass(frozen=True)
class Verdict(Note):
    """What a step did about one holder of slots. The check on the job's result reads it."""

    holder: str = ""
    problem: CannotFollowError | None = None


@dataclass(frozen=True, eq=False)
class Holder:
    name: str
    place: Place | None
    """None for a file beside the weights."""
    groups: Sequence[Sequence[Slot]] = ()
    optimizer: Optimizer | None = None
    is_average: bool = False
    obstacle: str = ""
    """Why its slots can never be bound, if that is so."""
    by_name: bool = False
    contents: tuple[object, ...] = ()
    """Its tensors' data, or its file's, by which it can be recognised after a step."""

    def after(self, seating: Seating) -> tuple[Any, str] | None:
        """Its new value and how its slots were bound, or None if it needs no change. Raises `CannotFollowError`."""
        if self.obstacle:
            if seating.trades_names or seating.disturbs(list(chain(*self.groups)), by_name=self.by_name):
                raise CannotFollowError(f"its slots may change, and {self.obstacle}", "untrained")
            return None
        if (plan := seating.plan(self.groups)) is None:
            return None
        if self.optimizer:
            return reseated(self.optimizer, plan, seating), plan.how
        seats = chain(*plan.groups)
        return [
            state_of(seat, seating)["average"] if seat.slots else seating.changes[seat.weight[0]].state[seat.weight[1]]
            for seat in seats
        ], plan.how

    def verdict(self, text: str, problem: CannotFollowError | None = None) -> Verdict:
        about = self.name if self.place is None else path_of(*entry_at(self.place))
        kind = "average" if self.is_average else "optimizer state"
        return Verdict(f"The {kind} in '{self.name}' {text}.", about=about, holder=self.name, problem=problem)


def holders_in(checkpoint: Checkpoint) -> list[Holder]:
    anatomy, found = checkpoint.anatomy, []
    for it in anatomy.optimizers:
        if it.saved is None:
            found.append(Holder(name_of(it.place), it.place, obstacle="it is spread over flat keys", by_name=True))
        else:
            found.append(Holder(name_of(it.place), it.place, it.groups, it, contents=_data(it.saved)))
    for place, tensors in anatomy.listed_averages.items():
        groups = _grouped(tensors, [it for it in anatomy.optimizers if it.place[:-1] == place[:-1] != ()])
        found.append(Holder(name_of(place), place, groups, is_average=True, contents=_data(tensors)))
    found += _unknown_state(checkpoint)
    for path, data in checkpoint.carried.items():
        if is_optimizer_file(path):
            obstacle = "a model folder does not record the order of its parameters"
            found.append(Holder(path, None, obstacle=obstacle, contents=(data,)))
    return found


def _grouped(tensors: Sequence[Tensor], wrapped: Sequence[Optimizer]) -> list[list[Slot]]:
    """A slot for each tensor. A wrapper round an optimizer lists its averages as that lists its parameters."""
    if len(wrapped) == 1 and len(wrapped[0].slots) == len(tensors):
        averages = iter(tensors)
        groups = wrapped[0].groups
        return [[Slot(slot.id, {"average": next(averages)}, slot.name) for slot in group] for group in groups]
    return [[Slot(index, {"average": tensor}) for index, tensor in enumerate(tensors)]]


def _unknown_state(checkpoint: Checkpoint) -> Iterator[Holder]:
    """What an optimizer's entry holds in a form other than torch's, such as flat master weights."""
    anatomy = checkpoint.anatomy
    known = [*((*it.place, "state") for it in anatomy.optimizers), *anatomy.listed_averages]
    known += [pair.ema.place for pair in anatomy.followers if pair.ema.place]
    starts = tuple(f"{path_of(*place)}/" for place in known)
    top, tree = opened(checkpoint.tree)
    for _, place, value in children(tree, top):
        wraps = any(is_within(it.place, place) for it in anatomy.optimizers)
        if place in anatomy.training_state and (wraps or "optim" in str(keys_of(place)[-1]).lower()):
            rest = {path: it for path, it in tensors_in(value, place).items() if not path.startswith(starts)}
            if paths := [path for path, tensor in rest.items() if is_array(tensor) and tensor.dtype.is_floating]:
                obstacle, by_name = "it is not in torch's form", any("." in path for path in paths)
                slots = [Slot(path, {"any": rest[path]}) for path in paths]
                yield Holder(paths[0], place, [slots], obstacle=obstacle, by_name=by_name, contents=_data(rest))


def _data(node: Any) -> tuple[object, ...]:
    return tuple(tensor.data for tensor in tensors_in(node, ()).values())
