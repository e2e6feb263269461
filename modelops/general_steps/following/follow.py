"""Putting changed networks into a checkpoint, with all that follows them."""

from collections.abc import Callable, Mapping
from functools import partial
from glob import escape
from typing import Any

from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.network import Copy, Network
from modelops.checkpoint.places import Place, keys_of, pattern_for, patterns_for
from modelops.checkpoint.slots import Order
from modelops.checkpoint.weights import State
from modelops.engine.step import Effects
from modelops.general_steps.following.change import Change
from modelops.general_steps.following.copies import repeated, spliced
from modelops.general_steps.following.positional import Holder, holders_in
from modelops.general_steps.following.seating import CannotFollowError, Seating
from modelops.general_steps.reach import require_networks


def plain_networks(checkpoint: Checkpoint) -> dict[Place, Network]:
    """The networks to which a step applies its rules itself, since they follow no other."""
    require_networks(checkpoint)
    return checkpoint.anatomy.leaders


def followed(
    checkpoint: Checkpoint,
    changes: Mapping[Place, Change],
    untrained: Callable[[str], bool] = lambda key: False,
    slots: Order | None = None,
) -> Checkpoint:
    """Return the checkpoint with the `changes` made to its plain networks, their averages and their optimizers.

    An optimizer that cannot follow stays as it is, with a note for the check on the job's result, since a later step
    may remove it. A copy that has a change of its own gets that one.

    Args:
        checkpoint: The step's input.
        changes: The change of each network that has one, by its place.
        untrained: Whether an old key, or a new one, is a buffer or frozen, and so has no slot.
        slots: The order in which each group lists its parameters, if the user has said.
    """
    anatomy, result = checkpoint.anatomy, checkpoint
    old = {place: network.state for place, network in (anatomy.others | anatomy.networks).items()}
    for place, change in changes.items():
        result = result.with_change(place, partial(spliced, change=change, replaced=old[place]))
    for pair in anatomy.followers:
        place = pair.plain.place
        if place in changes and not _has_own_change(pair, changes, old[pair.ema.place]):
            change, replaced = repeated(changes[place], old[place], pair, untrained)
            result = result.with_change(pair.ema.place, partial(spliced, change=change, replaced=replaced))
    seating = Seating(anatomy, changes, untrained, slots)
    for holder in holders_in(checkpoint):
        result = _with_holder(result, holder, seating)
    return result


def with_following(checkpoint: Checkpoint, effects: Effects) -> Effects:
    """Add to a step's `effects` on the plain networks what `followed` may do to their averages and optimizers."""
    places = [pair.ema.place for pair in checkpoint.anatomy.followers if pair.ema.place != pair.plain.place]
    places += [it.place for it in holders_in(checkpoint) if it.place is not None and not it.obstacle]
    # An EasyDict keeps each item twice, and both get the same new tensors.
    places += [place for place in checkpoint.anatomy.leaders if keys_of(place) != place]
    more = patterns_for(*places)
    more += tuple(
        f"{pattern_for(pair.ema.place)}/{escape(pair.ema.prefix)}*".lstrip("/")
        for pair in checkpoint.anatomy.followers
        if pair.ema.place == pair.plain.place
    )
    return Effects(**{action: (*patterns, *more) for action, patterns in vars(effects).items()})


def _has_own_change(pair: Copy, changes: Mapping[Place, Change], old: State) -> bool:
    """Whether the step has seen to a copy itself, as its rules may have to one among the network's own keys."""
    if (change := changes.get(pair.ema.place)) is None:
        return False
    prefix = pair.ema.prefix
    return (
        pair.ema.place != pair.plain.place
        or [key for key in change.state if key.startswith(prefix)] != [key for key in old if key.startswith(prefix)]
        or any(change.sources.get(key) != (key,) or change.is_remade(key, old) for key in pair.whole_keys.values())
    )


def _with_holder(result: Checkpoint, holder: Holder, seating: Seating) -> Checkpoint:
    try:
        found = holder.after(seating)
    except CannotFollowError as problem:
        return result.with_findings(holder.verdict(f"cannot follow: {problem}", problem))
    if found is None or holder.place is None:
        by_name = holder.by_name or (holder.optimizer and not holder.optimizer.goes_by_position)
        order = "" if by_name else ". It goes by position, so the model must keep the order of its parameters"
        return result.with_findings(holder.verdict(f"needed no change{order}"))
    new, how = found

    def put(old: Any) -> Any:
        return type(old)(new) if holder.is_average else new

    return result.with_change(holder.place, put).with_findings(holder.verdict(f"follows, with its slots bound {how}"))
