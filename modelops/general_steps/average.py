"""The step that averages several checkpoints."""

import math
import operator
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce
from glob import escape
from typing import Annotated, Any, Self

import numpy as np
from pydantic import BeforeValidator, Field, model_validator

from modelops.base.errors import InputError, NothingToDoError, listed
from modelops.base.text import counted, some
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.config import parse_json
from modelops.checkpoint.findings import Check, Finding, Headline, Metric, Note, warning
from modelops.checkpoint.network import Alignment, Network
from modelops.checkpoint.places import Place, keys_of, name_of, patterns_for, tensors_in
from modelops.checkpoint.training import is_training_file
from modelops.checkpoint.tree import path_of
from modelops.checkpoint.weights import is_named_average, is_weight
from modelops.engine.parent_parameters import Parent
from modelops.engine.step import Effects, Params, step
from modelops.formats.containers.mlmodel import MLMODEL
from modelops.general_steps.blockwise import BLOCK_VALUES, blocks, recomputed
from modelops.general_steps.reach import optimizer_warnings, require_networks
from modelops.general_steps.row_names import differing_row_names
from modelops.tensors.data import Data
from modelops.tensors.dtypes import FLOATS, Chunk
from modelops.tensors.tensor import Tensor

_AVERAGED = (*FLOATS, "complex64", "complex128")
_OF_ONE_SAVE = re.compile(r"_.*|(torch_)?dtype|.*_version|use_cache|transformers_weights")
"""Config keys that describe one save and not what the weights mean, so differences in them are ignored."""
_FACTOR = re.compile(r"lora[._](embedding_)?(a|b|up|down)\b|\b(hada|lokr)_w[12]", re.I)
_MASK = re.compile(r"(weight|bias)\w*_mask$|\bparametrizations\..*\.mask$")


def _numbers(value: object) -> object:
    items = value if isinstance(value, list | tuple) else [value]
    return [
        part for item in items for part in (re.split(r"\s*,\s*|\s+", item.strip()) if isinstance(item, str) else [item])
    ]


class Average(Params):
    other: tuple[Parent, ...] = Field(min_length=1, description="A checkpoint to average with the model. Repeatable.")
    weights: Annotated[tuple[Annotated[float, Field(ge=0, allow_inf_nan=False)], ...], BeforeValidator(_numbers)] = (
        Field((), description="How much each counts, the model first, such as 2,1,1. All alike by default.")
    )

    @model_validator(mode="after")
    def _has_a_weight_for_each(self) -> Self:
        if self.weights and len(self.weights) != 1 + len(self.other):
            raise ValueError(
                f"--weights has {counted(len(self.weights), 'number')} for {1 + len(self.other)} checkpoints; "
                "give one for --model, then one for each --other"
            )
        if self.weights and not any(self.weights):
            raise ValueError("--weights are all zero")
        return self

    @property
    def shares(self) -> list[float]:
        weights = [weight / max(self.weights) for weight in self.weights] or [1.0] * (1 + len(self.other))
        return [weight / math.fsum(weights) for weight in weights]


def _effects(checkpoint: Checkpoint, _: Average) -> Effects:
    return Effects(changes=(*patterns_for(*checkpoint.anatomy.networks), *map(escape, _loose_emas(checkpoint))))


@step("average", revision=3, effects=_effects)
def average(checkpoint: Checkpoint, params: Average) -> Checkpoint:
    """Replace the weights by their mean over this checkpoint and others with the same keys and shapes.

    The sum is taken in float64, and rounded to the type that the model has. Integer buffers, optimizer state and
    all other files are the model's own.
    """
    networks, shares = require_networks(checkpoint), params.shares
    _require_plain_floats(checkpoint, "the model")
    others = [_pair_up(checkpoint, parent) for parent in params.other]
    if problems := [problem for other in others for problem in other.problems]:
        raise InputError(
            listed("the checkpoints do not have the same weights", problems, limit=len(problems)),
            "compare them with `modelops diff`; rename-keys and drop-keys can make them alike.",
        )
    if not any(shares[1:]):
        raise NothingToDoError("every --other has the weight 0, so the average is the model as it is.")

    terms = {
        path_of(*place, key): [tensor, *(other.states[place][key] for other in others)]
        for place, network in networks.items()
        if all(place in other.states for other in others)
        for key, tensor in network.tensors.items()
    }
    alone = [name_of(place) for place in networks if not all(place in other.states for other in others)]
    loose = [_loose_emas(parent.checkpoint) for parent in params.other]
    for path, tensor in _loose_emas(checkpoint).items():
        if all(path in theirs and _kind(theirs[path]) == _kind(tensor) for theirs in loose):
            terms[path] = [tensor, *(theirs[path] for theirs in loose)]
        else:
            alone.append(path)

    averaged, means = dict[str, Tensor](), dict[tuple[Data, ...], Data]()
    for path, tensors in terms.items():
        if tensors[0].dtype.name in _AVERAGED:
            mean = _mean(tensors, shares)
            # Names that are tied in every parent stay tied.
            averaged[path] = replace(mean, data=means.setdefault(tuple(term.data for term in tensors), mean.data))
    if not averaged:
        raise NothingToDoError("it matched nothing: the checkpoint has no floating-point weights.")
    return checkpoint.map_tensors(lambda path, tensor: averaged.get(path, tensor)).with_findings(
        Headline(f"Averaged {len(shares)} checkpoints"),
        Metric("average.checkpoints", len(shares)),
        Metric("average.tensors", len(averaged)),
        *(check for check in _checks(checkpoint, params, terms, alone) if check.outcome == "failed"),
        *(warning(text) for other in others for text in other.warnings),
        *_about_the_rest(checkpoint, set(averaged)),
    )


def _loose_emas(checkpoint: Checkpoint) -> dict[str, Tensor]:
    """The tensors, by path, of the EMAs that are not among the networks, as in a callback or a list."""
    anatomy = checkpoint.anatomy
    return {
        path: tensor
        for place, node in anatomy.loose_averages.items()
        if is_named_average(*place)
        for path, tensor in tensors_in(node, place).items()
        if path not in anatomy.weights and tensor.shape
    }


def _checks(
    checkpoint: Checkpoint, params: Average, terms: Mapping[str, Sequence[Tensor]], alone: Sequence[str]
) -> Iterator[Check]:
    """Check that the mean of the tensors is the mean of the models. `alone` names the EMAs that a parent lacks."""
    counting = [number for number, share in enumerate(params.shares) if number and share]

    def differs(path: str) -> bool:
        return not all(terms[path][0].equals(terms[path][number]) for number in counting)

    yield Check.of(
        "the parents have the same labels, tokens and speakers",
        [
            f"{name} differs in {parent}"
            for parent in (params.other[number - 1] for number in counting)
            for name in differing_row_names(checkpoint, parent.checkpoint)
        ],
        id="parents",
        hint="Average checkpoints whose rows mean the same, such as those of one run.",
    )
    yield Check.of(
        "no LoRA factor or pruning mask is blended",
        [path for path in terms if (_FACTOR.search(path) or _MASK.search(path)) and differs(path)],
        id="average",
        hint="Merge each adapter, or make each pruning permanent, and average the results.",
    )
    yield Check.of(
        "no quantised weight is taken from one parent",
        [path for path, (own, *_) in terms.items() if _may_be_quantised(path, own) and differs(path)],
        id="quantised",
        hint="Average the checkpoints that they were made from, and quantise the result.",
    )
    yield Check.of(
        "every EMA is averaged too",
        [f"{name} is not in every parent" for name in alone],
        id="ema",
        hint="Loaders that prefer an EMA would serve --model alone. Remove it first, with --apply drop-keys --entry.",
    )


def _may_be_quantised(path: str, tensor: Tensor) -> bool:
    is_narrow_integer = tensor.dtype.name not in (*_AVERAGED, "int64", "bool")
    return path.endswith("zero_point") or (is_narrow_integer and len(tensor.shape) > 1)


def _mean(terms: Sequence[Tensor], shares: Sequence[float]) -> Tensor:
    dtype = terms[0].dtype
    # A share of zero must not turn an infinite mask into NaN.
    counting = [(term, share) for term, share in zip(terms, shares, strict=True) if share]
    wide = np.float64 if dtype.is_floating else np.complex128

    def make() -> Iterator[Chunk]:
        # `strict` also reads each tensor to its end, where its checksum is checked.
        for parts in zip(*(blocks(term, BLOCK_VALUES) for term, _ in counting), strict=True):
            with np.errstate(all="ignore"):  # the runner reports a new NaN or infinity
                scaled = (
                    np.multiply(part, share, dtype=wide) for part, (_, share) in zip(parts, counting, strict=True)
                )
                total = reduce(operator.iadd, scaled)
                # torch, too, reaches the 16-bit types by way of float32.
                narrow = total.astype(np.float32) if dtype.size == 2 else total
            yield dtype.encode(narrow)

    return recomputed(terms[0], make, terms[1:])


@dataclass
class _Other:
    """Another checkpoint's tensors, by the places and keys that they have in the model."""

    states: dict[Place, Mapping[str, Tensor]] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


def _pair_up(base: Checkpoint, parent: Parent) -> _Other:
    """Match another parent's state dicts to the base's by name. The main weights match even if their names differ."""
    other, checkpoint = _Other(), parent.checkpoint
    _require_plain_floats(checkpoint, parent.ref)
    weights, theirs = base.anatomy.networks, checkpoint.anatomy.networks
    by_keys = {keys_of(place): place for place in theirs}
    twins = {place: by_keys.get(keys_of(place)) for place in weights}
    main, spare = next(iter(weights)), [place for place in theirs if place not in twins.values()]
    if twins[main] is None and spare:
        twins[main] = spare.pop(0)
    for place, twin in twins.items():
        if twin is not None:
            other.states[place], problems = _match(weights[place], theirs[twin])
            where = f"{parent}, {name_of(twin)}" if len(weights) > 1 else parent
            other.problems += [f"{where}: {problem}" for problem in problems]
        elif place == main or not is_named_average(*place):
            other.problems.append(f"{parent} has no weights to go with those of {name_of(place)}.")
    if spare:
        other.warnings.append(f"These weights of {parent} are not in the average: {some(map(name_of, spare))}.")
    if differences := list(_differing_sidecars(base, checkpoint)):
        other.warnings.append(f"The result has the model's files, and those of {parent} differ: {some(differences)}.")
    return other


def _match(ours: Network, theirs: Network) -> tuple[dict[str, Tensor], list[str]]:
    """Return their tensor for each of our keys, and any problems."""
    aligned = Alignment.of(theirs, ours)
    found = {key: item for key, item in aligned.state.items() if isinstance(item, Tensor)}
    problems = [f"{some(names)} differ, but are tied in the model." for names in aligned.untied]
    problems += [f"{key} is not in the model." for key in found if key not in ours.tensors]
    for key, tensor in ours.tensors.items():
        if key not in found:
            problems.append(f"{key} is missing.")
        elif _kind(found[key]) != _kind(tensor):
            problems.append(f"{key} is {found[key]!r}, but {tensor!r} in the model.")
    return found, problems


def _kind(tensor: Tensor) -> object:
    return tensor.shape, tensor.dtype.is_floating, tensor.dtype.name in _AVERAGED


def _require_plain_floats(checkpoint: Checkpoint, name: str) -> None:
    """Refuse quantised or sparse weights. They would be copied like buffers, with only their scales averaged."""
    networks = checkpoint.anatomy.networks.values()
    unfit = [key for network in networks for key, item in network.state.items() if _is_packed(key, item)]
    if unfit or checkpoint.anatomy.configs.is_quantised:
        evidence = some(unfit, 3) or "its config says so"
        raise InputError(
            f"{name} has quantised or sparse weights, which cannot be averaged: {evidence}.",
            "average the checkpoints that it was made from, and quantise the result.",
        )


def _is_packed(key: str, item: Any) -> bool:
    if not isinstance(item, Tensor):
        return is_weight(item) or "_packed_params" in key
    is_weight_of_integers = key.endswith("weight") and item.dtype.name not in ("int64", "bool")
    is_buffer = item.dtype.numpy is not None and not is_weight_of_integers
    return item.dtype.name not in _AVERAGED and not is_buffer


def _differing_sidecars(base: Checkpoint, other: Checkpoint) -> Iterator[str]:
    ours, theirs = _sidecars_by_role(base), _sidecars_by_role(other)
    for role in [role for role in ours if role in theirs and role[1] != MLMODEL]:
        (path, content), (_, their_content) = ours[role], theirs[role]
        if path in base.configs and other.configs:
            if keys := list(_differing_settings(parse_json(content, path), parse_json(their_content, path))):
                yield f"{path} ({some(keys, 4)})"
        elif content != their_content:
            yield path


def _sidecars_by_role(checkpoint: Checkpoint) -> dict[tuple[str | None, str], tuple[str, bytes]]:
    return {
        (checkpoint.configs.get(path), posixpath.basename(path)): (path, content)
        for path, content in checkpoint.sidecars.items()
    }


def _differing_settings(ours: Any, theirs: Any) -> Iterator[str]:
    """Yield the keys that both configs set, to different values.

    A key in only one is ignored, since each release of a library writes out different defaults.
    """
    for key in ours if isinstance(ours, dict) and isinstance(theirs, dict) else ():
        if key not in theirs or ours[key] == theirs[key] or _OF_ONE_SAVE.fullmatch(key):
            continue
        if isinstance(ours[key], dict) and isinstance(theirs[key], dict):
            yield from (f"{key}.{inner}" for inner in _differing_settings(ours[key], theirs[key]))
        elif key != "target_modules":  # PEFT writes a set, in any order
            yield key


def _about_the_rest(checkpoint: Checkpoint, averaged: set[str]) -> Iterator[Finding]:
    yield from optimizer_warnings(checkpoint, "is that of --model, and not the average's.")
    if files := list(filter(is_training_file, checkpoint.carried)):
        yield warning(
            f"The optimizer state in {some(files)} is that of --model, and not the average's. "
            "To remove it, add --apply strip-training-state."
        )
    if rest := [path for path in checkpoint.anatomy.outside_training_state if path not in averaged]:
        yield Note(f"These tensors are those of --model, and not averages: {some(rest)}.")
    if any(path.endswith("running_var") for path in averaged):
        yield Note("Batch norm statistics were averaged too. Measuring them anew on data is usually more accurate.")
