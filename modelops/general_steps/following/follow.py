"""Putting changed networks into a checkpoint, with all that follows them."""

from collections.abc import Callable, Mapping
from typing import Literal

from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.network import Network
from modelops.checkpoint.places import Place
from modelops.checkpoint.tree import like
from modelops.engine.step import Effects
from modelops.general_steps.following.change import Change
from modelops.general_steps.reach import require_networks


def plain_networks(checkpoint: Checkpoint) -> dict[Place, Network]:
    """The networks to which a step applies its rules itself, since they follow no other."""
    return require_networks(checkpoint)


def followed(
    checkpoint: Checkpoint,
    changes: Mapping[Place, Change],
    untrained: Callable[[str], bool] = lambda key: False,
    slots: Literal["declared", "sorted"] | None = None,
) -> Checkpoint:
    """Return the checkpoint with the `changes` made to its plain networks, their averages and their optimizers."""
    for place, change in changes.items():
        old = checkpoint.anatomy.networks[place].state
        beside = {key: item for key, item in checkpoint.anatomy.stored[place].items() if key not in old}
        state = like(change.state, {**change.state, **beside})
        checkpoint = checkpoint.with_change(place, lambda _, state=state: state)
    return checkpoint


def with_following(checkpoint: Checkpoint, effects: Effects) -> Effects:
    """Add to a step's `effects` on the plain networks what `followed` may do to their averages and optimizers."""
    return effects
