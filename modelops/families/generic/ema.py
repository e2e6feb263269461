"""The step that puts the averaged weights in the place of the plain ones."""

from pydantic import Field

from modelops.core.checkpoint import Checkpoint
from modelops.core.errors import CheckError, InputError
from modelops.core.step import Effects, Params, step
from modelops.core.tensor import Tensor
from modelops.core.text import counted, some
from modelops.core.tree import like
from modelops.families.generic.averages import RAW, find_pair
from modelops.families.generic.weights import optimizer_warnings, patterns_for, require_weights, with_values


class UseEma(Params):
    ema_entry: str | None = Field(None, description="The path of the EMA weights, if their name does not say so.")
    keep_original: bool = Field(False, description="Keep the plain weights under 'raw_state_dict'.")


def _effects(checkpoint: Checkpoint, params: UseEma) -> Effects:
    plain = patterns_for(find_pair(checkpoint, params.ema_entry).plain.place)
    if params.keep_original:
        return Effects(renames=plain, changes=plain, adds=(*plain, *patterns_for(RAW)))
    return Effects(changes=plain)


@step("use-ema", revision=1, effects=_effects)
def use_ema(checkpoint: Checkpoint, params: UseEma) -> Checkpoint:
    """Make the EMA weights the model's weights.

    The EMA weights stay, for loaders that ask for them. Both then share their tensors, which are stored once.
    """
    pair = find_pair(checkpoint, params.ema_entry)
    plain, ema, twins = pair.plain, pair.ema, pair.twins
    if all(twin.data is plain.state[key].data for key, twin in twins.items()):
        raise CheckError(f"it matched nothing: {plain.name} already shares its weights with {ema.name}.")
    if params.keep_original and not plain.place:
        raise InputError(f"a bare state dict has no room for a {RAW[0]}.", "leave --keep-original out.")
    if params.keep_original and RAW[0] in checkpoint.tree:
        raise InputError(f"the checkpoint already has a {RAW[0]}.", "remove it first with drop-keys.")

    old = require_weights(checkpoint)[plain.place]
    new = like(old, {**old, **{plain.prefix + key: twin for key, twin in twins.items()}})
    result = with_values(checkpoint, {plain.place: new, RAW: old} if params.keep_original else {plain.place: new})
    if missing := [key for key, item in plain.state.items() if isinstance(item, Tensor) and key not in twins]:
        result = result.with_warning(
            f"{ema.name} lacks {counted(len(missing), 'key')}, whose plain values stay: {some(missing)}."
        )
    return result.with_findings(*optimizer_warnings(result, "belongs to the plain weights, not to the averaged ones."))
