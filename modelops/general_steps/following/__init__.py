"""Making the averages and the optimizers follow a change of a network's keys."""

from modelops.general_steps.following.change import Change
from modelops.general_steps.following.follow import followed, plain_networks, with_following

__all__ = ["Change", "followed", "plain_networks", "with_following"]
