"""The step that folds weight normalisation into plain weights."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from modelops.base.errors import InputError, NoMatchError
from modelops.base.text import counted
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.findings import Headline
from modelops.checkpoint.network import Network
from modelops.checkpoint.places import name_of, pattern_for
from modelops.engine.step import Effects, Params, step
from modelops.general_steps.following import Change, followed, plain_networks, with_following
from modelops.tensors.dtypes import Array
from modelops.tensors.tensor import Tensor

_MAGNITUDE = re.compile(r"(?P<module>(.*\.)?)((?P<old>weight\w*)_g|parametrizations\.(?P<new>[^.]+)\.original0)")


def _effects(checkpoint: Checkpoint, params: Params) -> Effects:
    pairs = [(place, key, pair) for place, net in plain_networks(checkpoint).items() for key, pair in _pairs(net)]
    directions = tuple(pattern_for((*place, direction)) for place, _, (direction, _) in pairs)
    magnitudes = tuple(pattern_for((*place, magnitude)) for place, _, (_, magnitude) in pairs)
    return with_following(checkpoint, Effects(renames=directions, changes=directions, drops=magnitudes))


@step("fold-weight-norm", revision=1, effects=_effects)
def fold_weight_norm(checkpoint: Checkpoint) -> Checkpoint:
    """Replace each pair of weight_g and weight_v, or of original0 and original1, by the weight that it stands for.

    The result is for inference, so a checkpoint with an optimizer is refused.
    """
    pairs = {place: dict(_pairs(network)) for place, network in plain_networks(checkpoint).items()}
    if not (count := sum(map(len, pairs.values()))):
        raise NoMatchError("the checkpoint has no weight_g or parametrizations.weight.original0.")
    if optimizers := checkpoint.anatomy.optimizers:
        raise InputError(
            f"the optimizer in '{name_of(optimizers[0].entry)}' could not go on with folded weights.",
            "put --apply strip-training-state before this step.",
        )
    changes = {place: _change(checkpoint.anatomy.networks[place], found) for place, found in pairs.items() if found}
    return followed(checkpoint, changes).with_findings(Headline(f"Folded {counted(count, 'weight norm')}"))


def _pairs(network: Network) -> Iterator[tuple[str, tuple[str, str]]]:
    """Each folded weight's key, with the keys of its direction and its magnitude."""
    for found in filter(None, map(_MAGNITUDE.fullmatch, network.tensors)):
        magnitude, key = found[0], found["module"] + (found["old"] or found["new"])
        direction = magnitude[:-1] + ("v" if found["old"] else "1")
        if direction not in network.tensors:
            raise InputError(f"{magnitude} has no {direction} beside it.")
        if key in network.state:
            raise InputError(f"{key} is there already, beside {magnitude}.", "drop one of them with drop-keys.")
        yield key, (direction, magnitude)


def _change(network: Network, pairs: Mapping[str, tuple[str, str]]) -> Change:
    def remake(key: str, tensors: Mapping[str, Tensor], zero_fill: bool) -> Tensor:
        first, *rest = (tensors[name] for name in sources[key])
        return _folded(key, first, *rest) if rest else first

    folded = {name: key for key, pair in pairs.items() for name in pair}
    sources = {folded.get(key, key): pairs[folded[key]] if key in folded else (key,) for key in network.state}
    state, made = {}, dict[object, Tensor]()
    for key, names in sources.items():
        if key in pairs:
            tensor = remake(key, network.tensors, False)
            # Tied pairs give tied weights.
            first = made.setdefault(tuple(network.tensors[name].data for name in names), tensor)
            state[key] = replace(tensor, data=first.data)
        else:
            state[key] = network.state[key]
    return Change(state, sources, remake)


def _folded(key: str, direction: Tensor, magnitude: Tensor) -> Tensor:
    lengths = magnitude.shape or (1,) * len(direction.shape)
    if len(lengths) != len(direction.shape) or any(
        a not in (1, b) for a, b in zip(lengths, direction.shape, strict=True)
    ):
        raise InputError(f"{key} is no weight norm: its magnitude is {magnitude!r} and its direction {direction!r}.")
    axes = tuple(axis for axis, length in enumerate(lengths) if length == 1)

    def fold(v: Array, g: Array) -> Array:
        v = v.astype(np.float64)
        with np.errstate(all="ignore"):  # a direction of zeros gives NaN, as in torch, which then fails the job
            return np.asarray(v * (g / np.sqrt(np.square(v).sum(axes, keepdims=True))))

    return direction.map(fold, magnitude)
