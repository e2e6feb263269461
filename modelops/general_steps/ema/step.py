"""The step that puts the averaged weights in the place of the plain ones."""

from collections.abc import Iterator
from typing import Any

from pydantic import Field, SerializerFunctionWrapHandler, model_serializer

from modelops.base.errors import InputError, NothingToDoError
from modelops.base.text import counted, some
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.findings import Headline, warning
from modelops.checkpoint.places import keys_of, opened, patterns_for, updated
from modelops.checkpoint.tree import like
from modelops.engine.step import Effects, Params, step
from modelops.general_steps.ema.finding import RAW, find_pair
from modelops.general_steps.ema.matching import Pair
from modelops.general_steps.reach import optimizer_warnings, require_weights
from modelops.tensors.tensor import Tensor


class UseEma(Params):
    ema_entry: str | None = Field(None, description="The path of the EMA weights, if their name does not say so.")
    keep_original: bool = Field(False, description="Keep the plain weights under 'raw_state_dict'.")
    plain_entry: str | None = Field(None, description="The path of the weights to replace, if several could be meant.")

    @model_serializer(mode="wrap")
    def _without_unset_plain_entry(self, serialize: SerializerFunctionWrapHandler) -> Any:
        """Leave out `plain_entry` when it is unset, so that jobs are recorded as they were before it was added."""
        return {name: value for name, value in serialize(self).items() if (name, value) != ("plain_entry", None)}


def _effects(checkpoint: Checkpoint, params: UseEma) -> Effects:
    pair, _ = find_pair(checkpoint, params.ema_entry, params.plain_entry)
    plain = patterns_for(pair.plain.place)
    if params.keep_original:
        top, _ = opened(checkpoint.tree)
        return Effects(renames=plain, changes=plain, adds=(*plain, *patterns_for((*top, RAW))))
    return Effects(changes=plain)


@step("use-ema", revision=2, effects=_effects)
def use_ema(checkpoint: Checkpoint, params: UseEma) -> Checkpoint:
    """Make the EMA weights the model's weights.

    The EMA weights stay, for loaders that ask for them. Both then share their tensors, which are stored once.
    """
    pair, unfit = find_pair(checkpoint, params.ema_entry, params.plain_entry)
    plain, ema, twins = pair.plain, pair.ema, pair.twins
    if all(twin.data is plain.state[key].data for key, twin in twins.items()):
        raise NothingToDoError(f"it matched nothing: {plain.name} already shares its weights with {ema.name}.")

    averaged = {plain.prefix + key: twin for key, twin in twins.items()}
    result = updated(checkpoint, plain.place, lambda state: like(state, {**state, **averaged}))
    if params.keep_original:
        _require_room(checkpoint, pair)
        original, (top, _) = require_weights(checkpoint)[plain.place], opened(checkpoint.tree)
        result = updated(result, top, lambda tree: like(tree, {**tree, RAW: original}))
    if unfit:
        result = result.with_warning(f"use-ema took {ema.name}, and skipped what fits no weights: {some(unfit)}.")
    return result.with_findings(
        Headline("Took the EMA weights"),
        *map(warning, _mismatches(pair)),
        *optimizer_warnings(result, "belongs to the plain weights, not to the averaged ones."),
    )


def _require_room(checkpoint: Checkpoint, pair: Pair) -> None:
    _, tree = opened(checkpoint.tree)
    if not keys_of(pair.plain.place) or not isinstance(tree, dict):
        kind = "bare state dict" if isinstance(tree, dict) else "list"
        raise InputError(f"a {kind} has no room for a {RAW}.", "leave --keep-original out.")
    if RAW in tree:
        raise InputError(f"the checkpoint already has a {RAW}.", "leave --keep-original out, and that one stays.")


def _mismatches(pair: Pair) -> Iterator[str]:
    plain, ema, twins = pair.plain, pair.ema, pair.twins
    if missing := [key for key, item in plain.state.items() if isinstance(item, Tensor) and key not in twins]:
        yield f"{ema.name} lacks {counted(len(missing), 'key')}, whose plain values stay: {some(missing)}."
    if pair.unused:
        yield f"{ema.name} has {counted(len(pair.unused), 'key')} that {plain.name} lacks: {some(pair.unused)}."
    retyped = [f"{key} is now {twin.dtype}" for key, twin in twins.items() if twin.dtype != plain.state[key].dtype]
    if retyped:
        yield f"The weights of {plain.name} take the types of {ema.name}: {some(retyped, 3)}."
