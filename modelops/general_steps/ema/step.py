"""The step that puts the averaged weights in the place of the plain ones."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from pydantic import Field

from modelops.base.errors import InputError, NothingToDoError
from modelops.base.text import counted, some
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.findings import Check, Headline, warning
from modelops.checkpoint.network import LIVE_COPY, Copy, Network, may_be_trained
from modelops.checkpoint.places import Place, keys_of, opened, patterns_for
from modelops.checkpoint.weights import is_named_average
from modelops.engine.step import Effects, Params, step
from modelops.general_steps.ema.finding import RAW, find_pair
from modelops.general_steps.reach import optimizer_warnings
from modelops.tensors.tensor import Tensor


class UseEma(Params):
    ema_entry: str | None = Field(None, description="The path of the EMA weights, if their name does not say so.")
    keep_original: bool = Field(False, description="Keep the plain weights under 'raw_state_dict'.")
    plain_entry: str | None = Field(None, description="The path of the weights to replace, if several could be meant.")


def _effects(checkpoint: Checkpoint, params: UseEma) -> Effects:
    pair, _ = find_pair(checkpoint, params.ema_entry, params.plain_entry)
    has_live_copy = any(key.startswith(LIVE_COPY) for key in pair.ema.state)
    plain = patterns_for(pair.plain.place, *([pair.ema.place] if has_live_copy else []))
    if params.keep_original:
        top, _ = opened(checkpoint.tree)
        return Effects(renames=plain, changes=plain, adds=(*plain, *patterns_for((*top, RAW))))
    return Effects(changes=plain)


@step("use-ema", revision=3, effects=_effects)
def use_ema(checkpoint: Checkpoint, params: UseEma) -> Checkpoint:
    """Make the EMA weights the model's weights.

    The EMA weights stay, for loaders that ask for them. Both then share their tensors, which are stored once.
    """
    pair, unfit = find_pair(checkpoint, params.ema_entry, params.plain_entry)
    plain, ema, untrained = pair.plain, pair.ema, _untrained_statistics(pair)
    twins = {key: twin for key, twin in pair.twins.items() if key not in untrained}
    if not (replacements := _replacements(checkpoint, pair, twins)):
        raise NothingToDoError(f"it matched nothing: {plain.name} already shares its weights with {ema.name}.")

    result = checkpoint
    for place, items in replacements.items():
        result = result.with_items(place, items)
    if params.keep_original:
        _require_room(checkpoint, pair)
        result = result.with_items(opened(checkpoint.tree)[0], {RAW: checkpoint.anatomy.stored[plain.place]})
    if untrained:
        text = f"The batch norms of {ema.name} have seen no data, so the plain statistics stay: {some(untrained, 3)}."
        result = result.with_warning(f"{text} Measuring them anew on data is usually more accurate.")
    if unfit:
        result = result.with_warning(f"use-ema took {ema.name}, and skipped what fits no weights: {some(unfit)}.")
    if parts := list(_taken_in_part(checkpoint, pair, unfit)):
        hint = "Make the keys agree with a rename-keys rule that runs first."
        result = result.with_findings(Check.of("the EMA is taken whole", parts, id="ema", hint=hint))
    return result.with_findings(
        Headline("Took the EMA weights"),
        *map(warning, _mismatches(pair)),
        *optimizer_warnings(result, "belongs to the plain weights, not to the averaged ones."),
    )


def _replacements(checkpoint: Checkpoint, pair: Copy, twins: Mapping[str, Tensor]) -> dict[Place, dict[str, Tensor]]:
    """The averaged tensor for every name of each weight, by place. A loader writes them all, and the last one wins."""
    plain, ema = pair.plain, pair.ema
    whole, by_data = checkpoint.anatomy.networks[plain.place], {plain.tensors[key].data: twins[key] for key in twins}
    # An earlier use-ema may have left another average sharing its tensors with the plain weights.
    averages = tuple(module.prefix for module in whole.modules if is_named_average(module.prefix))
    changes = [
        (plain.place, key, tensor, by_data[tensor.data])
        for key, tensor in whole.tensors.items()
        if tensor.data in by_data and not key.startswith(averages)
    ]
    changes += [(plain.place, plain.prefix + key, plain.tensors[key], twin) for key, twin in twins.items()]
    live = {key.removeprefix(LIVE_COPY): item for key, item in ema.tensors.items() if key.startswith(LIVE_COPY)}
    for key, name in plain.twins_in(Network(ema.place, live)).items():
        if key in twins and live[name].shape == twins[key].shape:
            changes.append((ema.place, ema.prefix + LIVE_COPY + name, live[name], twins[key]))
    found: dict[Place, dict[str, Tensor]] = {}
    for place, key, old, new in changes:
        if new.data is not old.data:
            found.setdefault(place, {})[key] = replace(new, shape=old.shape)
    return found


def _untrained_statistics(pair: Copy) -> dict[str, None]:
    """The keys of each batch norm whose copy still has its initial statistics, as when only parameters are averaged.

    Its counter is no guide, since code that does average the statistics often skips integers.
    """
    found: dict[str, None] = {}
    for module in (key.removesuffix("running_mean") for key in pair.twins if key.endswith("running_mean")):
        keys = [module + name for name in ("running_mean", "running_var", "num_batches_tracked")]
        mean, variance = pair.twins[keys[0]], pair.twins.get(keys[1])
        is_initial = variance and not mean.numpy().any() and (variance.numpy() == 1).all()
        if is_initial and not all(pair.twins[key].equals(pair.plain.tensors[key]) for key in keys[:2]):
            found |= dict.fromkeys(key for key in keys if key in pair.twins)
    return found


def _require_room(checkpoint: Checkpoint, pair: Copy) -> None:
    _, tree = opened(checkpoint.tree)
    if not keys_of(pair.plain.place) or not isinstance(tree, dict):
        kind = "bare state dict" if isinstance(tree, dict) else "list"
        raise InputError(f"a {kind} has no room for a {RAW}.", "leave --keep-original out.")
    if RAW in tree:
        raise InputError(f"the checkpoint already has a {RAW}.", "leave --keep-original out, and that one stays.")


def _taken_in_part(checkpoint: Checkpoint, pair: Copy, unfit: Sequence[str]) -> Iterator[str]:
    """Averages that are left over while weights stay plain are likely to be theirs, under other keys."""
    averaged = {tensor.data for tensor in pair.twins.values()}
    left = {key: pair.ema.tensors[key] for key in pair.unused}
    unused = [key for key, tensor in left.items() if may_be_trained(key, tensor) and tensor.data not in averaged]
    if unused and pair.lacking:
        yield f"{pair.ema.name} has {some(unused, 3)}, which would not be used, and lacks {some(pair.lacking, 3)}"
    plain = (network for network in checkpoint.anatomy.leaders.values() if not network.is_named_ema)
    others = [network.name for network in plain if network.place != pair.plain.place]
    if unfit and others:
        yield f"{some(unfit)} fits no weights, and {some(others)} would stay plain"


def _mismatches(pair: Copy) -> Iterator[str]:
    plain, ema, twins = pair.plain, pair.ema, pair.twins
    if missing := [key for key, item in plain.state.items() if isinstance(item, Tensor) and key not in twins]:
        yield f"{ema.name} lacks {counted(len(missing), 'key')}, whose plain values stay: {some(missing)}."
    if pair.unused:
        yield f"{ema.name} has {counted(len(pair.unused), 'key')} that {plain.name} lacks: {some(pair.unused)}."
    retyped = [f"{key} is now {twin.dtype}" for key, twin in twins.items() if twin.dtype != plain.state[key].dtype]
    if retyped:
        yield f"The weights of {plain.name} take the types of {ema.name}: {some(retyped, 3)}."
