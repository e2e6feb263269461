"""Finding the optimizers and listed averages that a job's steps have left behind, even steps that ignore them."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.network import Network
from modelops.checkpoint.places import Place
from modelops.checkpoint.slots import Slot
from modelops.checkpoint.tree import path_of
from modelops.checkpoint.weights import is_array
from modelops.engine.runner import Stage
from modelops.general_steps.following.change import Change
from modelops.general_steps.following.positional import Holder, Verdict, holders_in
from modelops.general_steps.following.seating import CannotFollowError, Seating
from modelops.tensors.tensor import Tensor


class LeftBehind(NamedTuple):
    holder: Holder
    problem: CannotFollowError
    is_by_hand: bool
    """Whether the step changed the weights without `followed`, and so has no parameters that could help."""


def left_behind(stages: Sequence[Stage], result: Checkpoint) -> list[LeftBehind]:
    """Trace each holder of slots through the steps, and return those in `result` that no longer line up."""
    behind: dict[str, LeftBehind] = {}
    for stage in stages:
        olds, earlier, behind = holders_in(stage.before), behind, {}
        verdicts = {note.holder: note.problem for note in stage.after.findings if isinstance(note, Verdict)}
        news = holders_in(stage.after) if olds else []
        seating = Seating(stage.before.anatomy, _changes(stage) if news and not verdicts else {})
        for new in news:
            if (old := _forerunner(new, olds, len(news))) is None:
                continue
            is_by_hand = old.name not in verdicts
            if is_by_hand and _is_rearranged(old, new):
                problem = _misfit(stage, old, new, was_behind=old.name in earlier)
                problem = problem or _orphaned(stage, old, new, seating)
            elif old.name in earlier:
                _, problem, is_by_hand = earlier[old.name]
            else:
                problem = _ignored(stage, old, seating) if is_by_hand else verdicts[old.name]
            if problem:
                behind[new.name] = LeftBehind(new, problem, is_by_hand)
    # `--into` puts the weights among another model's training state.
    final = {(holder.name, holder.contents) for holder in holders_in(result)} if behind else set()
    return [found for found in behind.values() if (found.holder.name, found.holder.contents) in final]


def _forerunner(new: Holder, olds: Sequence[Holder], count: int) -> Holder | None:
    """The holder that `new` was before the step: the one in its place, or else the one that it has moved from."""
    found = [old for old in olds if old.name == new.name]
    found = found or [old for old in olds if not set(old.contents).isdisjoint(new.contents)]
    return found[0] if found else olds[0] if len(olds) == count == 1 and olds[0].optimizer and new.optimizer else None


def _is_rearranged(old: Holder, new: Holder) -> bool:
    """Whether a step has seen to the slots itself. Casting or zeroing moments where they are does not count."""

    def outline(holder: Holder) -> object:
        def tensors(state: Mapping[str, Any]) -> object:
            return [(name, it.shape, it.origins[:1]) for name, it in state.items() if isinstance(it, Tensor)]

        return [[(slot.id, slot.name, tensors(slot.state)) for slot in group] for group in holder.groups]

    return outline(old) != outline(new)


def _misfit(stage: Stage, old: Holder, new: Holder, *, was_behind: bool) -> CannotFollowError | None:
    if Seating(stage.after.anatomy, {}).fits(new.groups):
        return None
    if was_behind or Seating(stage.before.anatomy, {}).fits(old.groups):
        return CannotFollowError(f"after {stage.step}, its slots do not fit the parameters")
    return None


def _orphaned(stage: Stage, old: Holder, new: Holder, seating: Seating) -> CannotFollowError | None:
    """Whether a step has kept the slot of a weight that it dropped, which may fit another of the same shape."""
    with suppress(CannotFollowError):
        if seating.changes and (plan := seating.plan(old.groups)):
            gone = set(chain(*old.groups)).difference(*(seat.slots for seat in chain(*plan.groups)))
            if _origins(gone) & _origins(chain(*new.groups)):
                return CannotFollowError(f"after {stage.step}, it has the slot of a weight that is gone")
    return None


def _origins(slots: Iterable[Slot]) -> set[str]:
    arrays = (item for slot in slots for item in slot.state.values() if is_array(item))
    return {origin for array in arrays for origin in array.origins}


def _ignored(stage: Stage, holder: Holder, seating: Seating) -> CannotFollowError | None:
    try:
        if not seating.changes or holder.after(seating) is None:
            return None
    except CannotFollowError as problem:
        if _drops_only_buffers(stage, holder, seating):
            return None
        return CannotFollowError(f"{stage.step} changed the weights' keys, shapes or order, and {problem}")
    return CannotFollowError(f"{stage.step} changed the parameters, and left their slots as they were")


def _drops_only_buffers(stage: Stage, holder: Holder, seating: Seating) -> bool:
    """Whether a family's conversion, which knows its buffers, has left one weight for each slot, in their old order."""
    old, new = stage.before.layout, stage.after.layout
    kept = {source for change in seating.changes.values() for sources in change.sources.values() for source in sources}
    count = sum(len(network.trainable) for network in stage.after.anatomy.leaders.values())
    if old.family != new.family or old.name == new.name or count != sum(map(len, holder.groups)):
        return False
    try:
        return holder.after(replace(seating, untrained=lambda key: key not in kept)) is None
    except CannotFollowError:
        return False


def _changes(stage: Stage) -> dict[Place, Change]:
    """What a step did to each network's keys and shapes, as far as its tensors' origins show."""
    changes, networks = {}, stage.after.anatomy.networks
    for place, old in stage.before.anatomy.leaders.items():
        keys = {path_of(*place, key): key for key in old.tensors}
        heirs = (net for net in networks.values() if any(keys.keys() & it.origins for it in net.tensors.values()))
        if new := networks.get(place) or next(heirs, None):
            change = _change(old, new, keys)
            if list(change.state.items()) != list(old.tensors.items()):
                changes[place] = change
    return changes


def _change(old: Network, new: Network, keys: Mapping[str, str]) -> Change:
    state, sources = dict(new.tensors), {}
    for key, tensor in new.tensors.items():
        found = tuple(keys[origin] for origin in tensor.origins if origin in keys)
        is_in_place = key in old.tensors and old.tensors[key].shape == tensor.shape
        # New values alone leave a slot where it is. So does taking those of a tied twin.
        if is_in_place and (not found or any(old.tensors[it].data is old.tensors[key].data for it in found)):
            found = (key,)
        if len(found) == 1 and old.tensors[found[0]].shape == tensor.shape:
            state[key] = old.tensors[found[0]]
        sources[key] = found
    return Change(state, sources, lambda key, tensors, zero_fill: state[key])
