"""Taking the order of keys from a checkpoint of the new code, and refusing where it would be a harmful guess."""

from collections.abc import Mapping

from modelops.base.errors import InputError, listed
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.places import Place, name_of
from modelops.checkpoint.tree import holds_tensor
from modelops.engine.fitting import Fit, misfits, shapes_of
from modelops.engine.parent_parameters import Parent
from modelops.general_steps.following import plain_networks
from modelops.general_steps.following.positional import holders_in
from modelops.general_steps.remap.applying import Work

_WAY_OUT = "add --like with a torch checkpoint of the code that will load the result, or --apply strip-training-state."


def take_order(checkpoint: Checkpoint, works: Mapping[Place, Work], like: Parent) -> None:
    models = {network.name: network for network in plain_networks(like.checkpoint).values()}
    if not Fit.of(like.checkpoint, like.ref).is_ordered:
        refuse_to_guess(checkpoint, f"{like} has its keys sorted, not in the order that its code declares")
    for work in works.values():
        name = work.network.name
        model = next(iter(models.values())) if len(models) == 1 == len(works) else models.get(name)
        if model is None:
            raise InputError(f"{like} has no network named '{name}'.", "give a checkpoint with the same entries.")
        wanted = dict(shapes_of(model.state))
        for twins in model.ties(wanted.keys() - work.state.keys()) if checkpoint.configs else ():
            if any(twin in work.state for twin in twins):  # a folder omits all but one of them
                wanted = {key: shape for key, shape in wanted.items() if key in work.state or key not in twins}
        found = {key: draft.shape if draft.dtype else None for key, draft in work.state.items()}
        if problems := misfits(found, wanted):
            raise InputError(listed(f"the result is not like {like}", problems), "add or mend a rule.")
        work.state = {key: work.state[key] for key in wanted}


def keep_order_of_traded_names(checkpoint: Checkpoint, works: Mapping[Place, Work]) -> None:
    """Weights that only trade names are for the same code, whose optimizer lists those names in their old order."""
    for work in works.values():
        if work.state.keys() == work.network.state.keys() and holders_in(checkpoint):
            work.state = {key: work.state[key] for key in work.network.state}


def refuse_to_guess(checkpoint: Checkpoint, why: str) -> None:
    """Refuse a checkpoint with an optimizer that depends on the order of keys, which is unknown for this reason."""
    for each in checkpoint.anatomy.optimizers:
        if each.goes_by_position and holds_tensor(each.saved):
            name = name_of(each.place)
            raise InputError(f"the optimizer in '{name}' goes by position, and could be misaligned: {why}.", _WAY_OUT)
