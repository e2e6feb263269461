"""Working out which slots an optimizer needs after a change, and which of its old slots each is made from."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, product
from typing import TypeAlias

from modelops.base.text import counted, some
from modelops.checkpoint.anatomy import Anatomy
from modelops.checkpoint.network import may_be_trained
from modelops.checkpoint.places import Place
from modelops.checkpoint.slots import Order, Shape, Slot, assignment
from modelops.general_steps.following.change import Change, Spelling
from modelops.tensors.tensor import Tensor

Weight: TypeAlias = tuple[Place, str]
"""A network's place, and a key in it."""
Groups: TypeAlias = Sequence[Sequence[Slot]]

_NUMBER = re.compile(r"(?<![^.])[0-9]{1,9}(?![^.])")


class CannotFollowError(Exception):
    """Why training state cannot follow a change. `settings` are the step's parameters that might settle it."""

    def __init__(self, reason: str, *settings: str) -> None:
        super().__init__(reason)
        self.settings = settings


@dataclass(frozen=True)
class Binding:
    """The old weight of each slot of each group."""

    weights: Sequence[Sequence[Weight]]
    order: Order | None
    """None if the code lists them in an order of its own, which only their recorded names show."""
    spelling: Spelling | None = None
    """How the slots' names differ from the keys, if it is by those that they were bound."""
    is_vague: bool = False
    """Whether the slots fit in several ways. `weights` then has one list, of all that they might belong to."""


@dataclass(frozen=True)
class Seat:
    """A slot of the new optimizer."""

    weight: Weight
    slots: tuple[Slot, ...]
    """The old slot of each of its sources. There is none if it starts afresh."""
    is_remade: bool = False


@dataclass(frozen=True)
class Plan:
    """The groups of the new optimizer."""

    groups: Sequence[Sequence[Seat]]
    names: Mapping[Weight, str]
    """The name that the optimizer records for each weight, if it records any."""
    how: str
    """How the old slots were bound, for a note."""

    @property
    def outcome(self) -> object:
        """What is equal for two plans that give the same optimizer. Slots without state are all alike."""

        def content(seat: Seat) -> object:
            has_state = any(slot.state for slot in seat.slots)
            made = (seat.slots, seat.is_remade and seat.weight[1]) if has_state else bool(seat.slots)
            return made, self.names.get(seat.weight)

        return tuple(tuple(map(content, group)) for group in self.groups)


@dataclass(frozen=True)
class Seating:
    """The changes of one step, and what the user has said about the parameters."""

    anatomy: Anatomy
    changes: Mapping[Place, Change]
    untrained: Callable[[str], bool] = lambda key: False
    order: Order | None = None

    def plan(self, groups: Groups) -> Plan | None:
        """Return the new groups, or None if they are the old ones. Raises `CannotFollowError` unless that is sure."""
        slots = [slot for group in groups for slot in group]
        if not slots:
            return None
        if self.order != "sorted" and any(slot.state and not isinstance(slot.id, str) for slot in slots):
            self._require_numeric_order()
        is_named = all(slot.name for slot in slots)
        plans = (
            [self._seated(groups, it) for it in self._by_name(groups)] if is_named else self._by_shape(groups, slots)
        )
        if is_named and not plans and self.disturbs(slots, by_name=isinstance(slots[0].id, str)):
            raise CannotFollowError(f"its names, such as '{slots[0].name}', are not those of the weights")
        if len({plan and plan.outcome for plan in plans}) > 1:
            if len({fit.order for fit in self.bindings(groups)}) > 1 and not is_named:
                reason = "its slots fit the parameters both as they are declared and sorted by name"
                raise CannotFollowError(reason, "slots")
            raise CannotFollowError("its slots fit several networks", "untrained")
        return plans[0] if plans else None

    def disturbs(self, slots: Sequence[Slot] = (), order: Order = "declared", *, by_name: bool = False) -> bool:
        """Whether the change could alter one of these slots, whichever weights they belong to."""
        weights = self._listed(self.anatomy.leaders, order)
        shapes = set(map(self.shape, weights))
        if slots and all(any(map(slot.fits, shapes)) for slot in slots):
            taken = {shape for shape in shapes if any(slot.fits(shape) for slot in slots)}
            weights = [weight for weight in weights if self.shape(weight) in taken]
        state = {"any": True} if not slots or any(slot.state for slot in slots) else {}
        stand_ins = [Slot(key, state, key if by_name else None) for _, key in weights]
        try:
            return self._seated([stand_ins], Binding([weights], order, Spelling() if by_name else None)) is not None
        except CannotFollowError:
            return True

    def bindings(self, groups: Groups) -> list[Binding]:
        """Each order and network in which the slots' shapes fit. If no network does alone, all are tried as one."""

        def fitting(choices: Iterable[Sequence[Place]]) -> Iterator[Binding]:
            for places, order in product(choices, self._orders):
                weights = self._listed(places, order)
                if (fit := assignment(groups, list(map(self.shape, weights)))) == "several":
                    yield Binding([weights], order, is_vague=True)
                elif isinstance(fit, list):
                    yield Binding([[weights[index] for index in group] for group in fit], order)

        places = list(self.anatomy.leaders)
        return list(fitting([place] for place in places)) or list(fitting([places] if len(places) > 1 else []))

    def fits(self, groups: Groups) -> bool:
        """Whether the slots could be those of the parameters as they are."""
        slots = list(chain(*groups))
        if slots and all(isinstance(slot.id, str) for slot in slots):
            return any(self._by_name(groups))
        return not slots or any(self._by_name(groups) if slots[0].name else ()) or bool(self.bindings(groups))

    def shape(self, weight: Weight) -> Shape:
        return self.anatomy.networks[weight[0]].tensors[weight[1]].shape

    @property
    def _orders(self) -> tuple[Order, ...]:
        return (self.order,) if self.order else ("declared", "sorted")

    def _require_numeric_order(self) -> None:
        """Code declares numbered layers in order, so slots that stand in another would go to the wrong ones."""
        for place, change in self.changes.items():
            keys = [key for key, item in change.state.items() if may_be_trained(key, item) and not self.untrained(key)]
            if (late := _out_of_order(keys)) and place in self._trainable and not _out_of_order(self._trainable[place]):
                raise CannotFollowError(f"{late} comes after a layer with a higher number", "like")

    @property
    def trades_names(self) -> bool:
        """Whether a weight takes a name that another had."""
        return any(
            sources not in ((), (key,)) and place in self._trainable and key in self.anatomy.networks[place].state
            for place, change in self.changes.items()
            for key, sources in change.sources.items()
        )

    def _listed(self, places: Iterable[Place], order: Order) -> list[Weight]:
        arrange = sorted if order == "sorted" else list
        return [(place, key) for place in places for key in arrange(self._trainable[place])]

    @cached_property
    def _trainable(self) -> dict[Place, list[str]]:
        return {
            place: [key for key in network.trainable if not self.untrained(key)]
            for place, network in self.anatomy.leaders.items()
        }

    def _by_shape(self, groups: Groups, slots: Sequence[Slot]) -> list[Plan | None]:
        if not (disturbed := [order for order in self._orders if self.disturbs(slots, order)]):
            return []
        fits, counts = self.bindings(groups), f"its {counted(len(slots), 'slot')}"
        if not fits and self._orders[0] in disturbed:
            raise CannotFollowError(f"{counts} do not fit the parameters in {' or '.join(self._orders)} order")
        for fit in fits:
            if fit.is_vague and fit.order in disturbed and any(place in self.changes for place, _ in fit.weights[0]):
                settings = ["untrained", "slots"] if len({fit.order for fit in fits}) > 1 else ["untrained"]
                raise CannotFollowError(f"{counts} fit the {fit.order} parameters in several ways", *settings)
        return [None if fit.is_vague else self._seated(groups, fit) for fit in fits]

    def _by_name(self, groups: Groups) -> Iterator[Binding]:
        first = next(str(slot.name) for group in groups for slot in group)
        for place, network in self.anatomy.leaders.items():
            alike = (key for key in network.tensors if key.rpartition(".")[2] == first.rpartition(".")[2])
            spellings = sorted((Spelling.between(key, first) for key in alike), key=lambda it: len(it.ours + it.theirs))
            for spelling in spellings:
                keys = {spelling.of(key): key for key in network.tensors if key.startswith(spelling.ours)}
                named = [[keys.get(str(slot.name), "") for slot in group] for group in groups]
                pairs = zip(chain(*groups), chain(*named), strict=True)
                if all(key and slot.fits(network.tensors[key].shape) for slot, key in pairs):
                    ranks = {key: rank for rank, key in enumerate(network.tensors)}
                    runs = {"declared": [sorted(run, key=ranks.__getitem__) for run in named]}
                    runs["sorted"] = list(map(sorted, named))
                    kept = (order for order in self._orders if runs[order] == named)
                    yield Binding([[(place, key) for key in run] for run in named], next(kept, None), spelling)
                    break

    def _seated(self, groups: Groups, binding: Binding) -> Plan | None:
        slot_of = dict(zip(chain(*binding.weights), chain(*groups), strict=True))
        group_of = {slot: number for number, group in enumerate(groups) for slot in group}
        trained = {place for place, _ in slot_of}
        seats: list[list[Seat]] = [[] for _ in groups]
        for place in (place for place in self.anatomy.leaders if place in trained):
            for seat, like in self._seats(place, slot_of):
                if len(numbers := {group_of[slot] for slot in like} or self._groups_for(seat, binding)) > 1:
                    why = "joins parameters of several groups" if like else "is new, and no one group is for its rank"
                    raise CannotFollowError(f"{seat.weight[1]} {why}", *(() if like else ["untrained"]))
                for number in numbers:
                    seats[number].append(seat)
        ranks = {slot: rank for rank, slot in enumerate(group_of)}
        for group in seats:
            if binding.order == "sorted":
                group.sort(key=lambda seat: (list(self.anatomy.leaders).index(seat.weight[0]), seat.weight[1]))
            elif binding.order is None:
                group.sort(key=lambda seat: ranks[seat.slots[0]] if seat.slots else len(ranks))
        names = {}
        if spelling := binding.spelling:
            spellings = {place: spelling.after(change) for place, change in self.changes.items()}
            names = {at: spellings.get(at[0], spelling).of(at[1]) for at in (seat.weight for seat in chain(*seats))}
        plan = Plan(seats, names, "by name" if spelling else f"in {binding.order} order")
        as_it_was = [[Seat(weight, (slot_of[weight],)) for weight in group] for group in binding.weights]
        old_names = {weight: slot.name for weight, slot in slot_of.items() if slot.name}
        return None if plan.outcome == Plan(as_it_was, old_names, "").outcome else plan

    def _seats(self, place: Place, slot_of: Mapping[Weight, Slot]) -> Iterator[tuple[Seat, tuple[Slot, ...]]]:
        """Each parameter of a network after the change, with the old slots whose group it belongs in."""
        old = self.anatomy.networks[place]
        change = self.changes.get(place) or Change.moving(old.state, {key: key for key in old.state})
        own = {key: slot for (at, key), slot in slot_of.items() if at == place}
        by_data = {old.tensors[key].data: slot for key, slot in own.items()}
        known = {key: by_data[tensor.data] for key, tensor in old.tensors.items() if tensor.data in by_data} | own
        users: dict[tuple[Slot, ...], tuple[str, ...]] = {}
        seen = set()
        for key, tensor in change.state.items():
            if not isinstance(tensor, Tensor):
                continue
            sources, is_tied = change.sources.get(key, ()), tensor.data in seen
            slots = tuple(known[source] for source in sources if source in known)
            seen.add(tensor.data)
            if not sources and not is_tied:
                if key in known:
                    yield Seat((place, key), ()), (known[key],)
                elif key not in old.state and may_be_trained(key, tensor) and not self.untrained(key):
                    yield Seat((place, key), ()), ()
            elif 0 < len(slots) < len(sources):
                raise CannotFollowError(f"{key} joins weights of which it trains only some: {some(sources)}")
            elif slots and not (is_tied and slots in users) and users.setdefault(slots, sources) == sources:
                yield Seat((place, key), slots, change.is_remade(key, old.state)), slots

    def _groups_for(self, seat: Seat, binding: Binding) -> set[int]:
        """The groups that a new parameter may belong in. If another optimizer shares the network, that may be none."""
        place, key = seat.weight
        rank = len(self.changes[place].state[key].shape)
        alike = {n for n, group in enumerate(binding.weights) if any(len(self.shape(it)) == rank for it in group)}
        fits = (fit for other in self.anatomy.optimizers for fit in self.bindings(other.groups) if not fit.is_vague)
        ours = set(chain(*binding.weights))
        theirs = [it for fit in fits if ours.isdisjoint(chain(*fit.weights)) for it in chain(*fit.weights)]
        if any(weight[0] == place and len(self.shape(weight)) == rank for weight in theirs):
            if alike:
                raise CannotFollowError(f"{key} is new, and may belong to another optimizer", "untrained")
            return set()
        return alike or set(range(len(binding.weights)))


def _out_of_order(keys: Iterable[str]) -> str | None:
    """The first key of a numbered layer that comes after a later layer of the same list."""
    highest: dict[str, int] = {}
    for key in keys:
        for found in _NUMBER.finditer(key):
            if int(found[0]) < highest.get(start := key[: found.start()], 0):
                return key
            highest[start] = int(found[0])
    return None
