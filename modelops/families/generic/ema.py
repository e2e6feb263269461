"""The step that puts the averaged weights in the place of the plain ones."""

import re
from collections.abc import Mapping

from pydantic import Field

from modelops.core.checkpoint import Checkpoint
from modelops.core.errors import CheckError, InputError, listed
from modelops.core.step import Effects, Params, step
from modelops.core.tensor import Tensor
from modelops.core.text import counted, some, suggest
from modelops.core.tree import like, path_of
from modelops.families.generic.weights import (
    Place,
    State,
    name_of,
    optimizer_warnings,
    patterns_for,
    require_weights,
    with_values,
)

_RAW = ("raw_state_dict",)
_EMA = re.compile(r"(?<![a-z0-9])ema(?![a-z0-9])", re.IGNORECASE)
_WRAPPERS = re.compile(r"^((module|_orig_mod)\.)+")


class UseEma(Params):
    ema_entry: str | None = Field(None, description="The path of the EMA weights, if their name does not say so.")
    keep_original: bool = Field(False, description="Keep the plain weights under 'raw_state_dict'.")


def _effects(checkpoint: Checkpoint, params: UseEma) -> Effects:
    plain = patterns_for(_pair(require_weights(checkpoint), params)[0])
    if params.keep_original:
        return Effects(renames=plain, changes=plain, adds=(*plain, *patterns_for(_RAW)))
    return Effects(changes=plain)


@step("use-ema", revision=1, effects=_effects)
def use_ema(checkpoint: Checkpoint, params: UseEma) -> Checkpoint:
    """Make the EMA weights the model's weights.

    The EMA entry stays, for loaders that ask for it. Both entries then share their tensors, which are stored once.
    """
    weights = require_weights(checkpoint)
    target, source = _pair(weights, params)
    plain, averaged = weights[target], _by_plain_key(weights[target], weights[source], name_of(source))
    if all(tensor.data is plain[key].data for key, tensor in averaged.items()):
        raise CheckError(f"it matched nothing: {name_of(target)} already shares its weights with {name_of(source)}.")
    if params.keep_original and _RAW[0] in checkpoint.tree:
        raise InputError(f"the checkpoint already has a {_RAW[0]}.", "remove it first with drop-keys.")

    result = with_values(checkpoint, {target: like(plain, {**plain, **averaged})})
    if params.keep_original:
        result = with_values(result, {_RAW: plain})
    if missing := [key for key, item in plain.items() if isinstance(item, Tensor) and key not in averaged]:
        result = result.with_warning(
            f"{name_of(source)} lacks {counted(len(missing), 'key')}, whose plain values stay: {some(missing)}."
        )
    return result.with_findings(*optimizer_warnings(result, "belongs to the plain weights, not to the averaged ones."))


def _pair(weights: Mapping[Place, State], params: UseEma) -> tuple[Place, Place]:
    """Where the plain weights are, and where the averaged ones."""
    places = {path_of(*place): place for place in weights}
    if params.ema_entry is not None and params.ema_entry not in places:
        raise InputError(f"the checkpoint has no weights at '{params.ema_entry}'.", suggest(params.ema_entry, places))
    averaged = [path for path in places if _EMA.search(path)] if params.ema_entry is None else [params.ema_entry]
    if not averaged:
        raise InputError(
            f"the checkpoint has no EMA weights, only {some(path or 'one state dict' for path in places)}.",
            "if they go by another name, give it with --ema-entry.",
        )
    if len(averaged) > 1:
        raise InputError(f"the checkpoint has several EMA entries: {some(averaged)}.", "pick one with --ema-entry.")
    (source,) = averaged
    plain = [path for path in places if path != source and not _EMA.search(path) and places[path] != _RAW]
    if not plain:
        raise InputError(f"{source} holds the checkpoint's only weights, so there are none to replace.")
    namesake = _EMA.sub("", source).strip("_-.")
    return places[namesake if namesake in plain else plain[0]], places[source]


def _by_plain_key(plain: State, ema: State, name: str) -> dict[str, Tensor]:
    """EMA wrappers and DistributedDataParallel each add a prefix of their own to the keys."""
    unwrapped = {_WRAPPERS.sub("", key): item for key, item in ema.items()}
    found = {
        key: twin
        for key, item in plain.items()
        if isinstance(item, Tensor) and isinstance(twin := ema.get(key, unwrapped.get(_WRAPPERS.sub("", key))), Tensor)
    }
    # A few shared keys are no proof: a generator and a discriminator have those.
    if not found or 2 * len(found) < len(ema):
        raise InputError(
            f"{name} does not have the model's keys: it has {some(ema, 3)}, and the model {some(plain, 3)}.",
            "make them agree with --apply rename-keys first.",
        )
    unlike = [f"{key} is {twin!r}, not {plain[key]!r}" for key, twin in found.items() if twin.shape != plain[key].shape]
    if unlike:
        raise InputError(listed(f"{name} does not have the model's shapes", unlike, 5))
    return found
