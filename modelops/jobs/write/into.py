"""`--into`: a result's main weights, put in the place of another model's."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from modelops.base.errors import CheckError, InputError
from modelops.base.text import counted, some
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.findings import Check, Finding, Headline, Note, warning
from modelops.checkpoint.network import Alignment, Network
from modelops.checkpoint.places import Place, keys_of, name_of
from modelops.checkpoint.training import is_training_file
from modelops.checkpoint.tree import path_of
from modelops.checkpoint.weights import State
from modelops.engine.fitting import misfits, shapes_of
from modelops.formats.containers.stated_dtype import with_dtype
from modelops.tensors.dtypes import FLOATS
from modelops.tensors.tensor import Tensor


@dataclass(frozen=True)
class _Filling:
    """One of the result's state dicts, held against one of the target's."""

    origin: Place
    place: Place
    state: State
    """Under the target's keys, as far as it has them."""
    omitted: Mapping[str, str]
    """The keys that the target's files leave out, each with the key that it is tied to."""
    problems: list[str]


def filled(target: Checkpoint, label: str, result: Checkpoint) -> Checkpoint:
    """`target`, with the main weights of `result` for its own, and findings.

    Raises:
        CheckError: The keys or shapes differ.
        InputError: The weights fit in more than one way.
    """
    fillings = _choose(result.anatomy.main, target.anatomy.main, label)
    places = {filling.place for filling in fillings}
    averages = [pair.ema for pair in target.anatomy.followers if pair.plain.place in places - {pair.ema.place}]
    for filling in fillings:
        target = _with_state(target, filling)
    stale = [path for path in target.carried if is_training_file(path)]
    target = replace(target, carried={path: data for path, data in target.carried.items() if path not in stale})
    count = counted(sum(len(filling.state) for filling in fillings), "key")
    findings: list[Finding] = [
        Headline(f"Put into {label.rstrip('/').rpartition('/')[2]}"),
        Check(check_name(label), "passed", f"{count}, with their shapes"),
    ]
    if omitted := [f"{key} (as {twin})" for filling in fillings for key, twin in filling.omitted.items()]:
        findings.append(Note(f"These tied weights are left out, as they are in {label}: {some(omitted)}."))
    if stale:
        findings.append(warning(f"The training state of {label} is not that of these weights: left out {some(stale)}."))
    if problems := [f"{ema.name} would still be that of {label}" for ema in averages]:
        hint = "A loader that prefers it would serve the old model. Remove it from that model first, with drop-keys."
        findings.append(Check.of("the averages fit the weights", problems, id="ema", hint=hint))
    new = {id(item.data) for filling in fillings for item in filling.state.values() if isinstance(item, Tensor)}
    if others := [path.partition("/")[0] for path, item in target.tensors().items() if id(item.data) not in new]:
        findings.append(warning(f"These are still as they were in {label}: {some(dict.fromkeys(others))}."))
    return target.with_findings(*findings)


def check_name(label: str) -> str:
    return f"the weights fit into {label}"


def _choose(given: Mapping[Place, Network], wanted: Mapping[Place, Network], label: str) -> list[_Filling]:
    if not given or not wanted:
        raise CheckError(f"{label if given else 'the result'} has no state dict.")
    fillings = [_fill(ours, theirs) for ours in given.values() for theirs in wanted.values()]
    if len(given) > 1 and len(wanted) > 1:
        chosen = [filling for filling in fillings if keys_of(filling.origin) == keys_of(filling.place)]
        if len(chosen) < len(given):
            ours, theirs = (some(map(name_of, places), 10) for places in (given, wanted))
            raise CheckError(f"the result has the networks {ours}, but {label} has {theirs}.")
    else:
        chosen = [filling for filling in fillings if not filling.problems]
        if len(chosen) > 1:
            ways = some(f"{name_of(filling.origin)} into {name_of(filling.place)}" for filling in chosen)
            raise InputError(
                f"the weights fit into {label} in several ways: {ways}.",
                "give a result with one network, or one that has each network under the same name as there.",
            )
        chosen = chosen or [max(fillings, key=lambda filling: len(filling.state))]
    where = len(fillings) > 1
    if problems := [f"{name_of(each.place)} has " * where + text for each in chosen for text in each.problems]:
        raise CheckError(f"{'; '.join(problems)}.", "Keys are mended with rename-keys and drop-keys.")
    return chosen


def _fill(given: Network, wanted: Network) -> _Filling:
    aligned = Alignment.of(given, wanted)
    problems = misfits(shapes_of(aligned.state), shapes_of(wanted.state))
    problems += [f"{some(names)} are tied there, but differ here" for names in aligned.untied]
    state = {key: aligned.state[key] for key in wanted.state if key in aligned.state}
    return _Filling(given.place, wanted.place, state, aligned.omitted, problems)


def _with_state(target: Checkpoint, filling: _Filling) -> Checkpoint:
    def as_stored(new: Any, old: Any) -> Any:
        return replace(new, form=old.form) if isinstance(new, Tensor) else new

    old = target.anatomy.stored[filling.place]
    target = target.with_items(filling.place, {key: as_stored(new, old[key]) for key, new in filling.state.items()})
    values: Counter[str] = Counter()
    for item in filling.state.values():
        if isinstance(item, Tensor) and item.dtype.name in FLOATS:
            values[item.dtype.name] += item.numel
    return with_dtype(target, values.most_common(1)[0][0], {path_of(*filling.place)}) if values else target
