"""`--into`: a result's main weights, put in the place of another model's."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from modelops.base.errors import CheckError, InputError
from modelops.base.text import counted, some
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.findings import Check, Finding, Headline, Note, warning
from modelops.checkpoint.places import Place, keys_of, name_of, updated
from modelops.checkpoint.tree import like, path_of
from modelops.checkpoint.weights import State
from modelops.engine.fitting import main_weights, misfits, shapes_of
from modelops.formats.containers.folders.configs import is_training_file, with_dtype
from modelops.tensors.dtypes import FLOATS
from modelops.tensors.tensor import Tensor

_USUALLY_TIED = re.compile(r"(.*\.)?(lm_head|proj_out|output\w*|decoder|shared|\w*embed\w*|wte)\.(weight|bias)")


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
    fillings = _choose(main_weights(result), main_weights(target), label)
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
    new = {id(item.data) for filling in fillings for item in filling.state.values() if isinstance(item, Tensor)}
    if others := [path.partition("/")[0] for path, item in target.tensors().items() if id(item.data) not in new]:
        findings.append(warning(f"These are still as they were in {label}: {some(dict.fromkeys(others))}."))
    return target.with_findings(*findings)


def check_name(label: str) -> str:
    return f"the weights fit into {label}"


def _choose(given: Mapping[Place, State], wanted: Mapping[Place, State], label: str) -> list[_Filling]:
    if not given or not wanted:
        raise CheckError(f"{label if given else 'the result'} has no state dict.")
    fillings = [_fill(origin, given[origin], place, wanted[place]) for origin in given for place in wanted]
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


def _fill(origin: Place, given: State, place: Place, wanted: State) -> _Filling:
    state, untied = dict(given), []
    ties: dict[object, list[str]] = {}
    for key, item in wanted.items():
        if isinstance(item, Tensor) and item.numel:
            ties.setdefault((item.data, item.shape), []).append(key)
    for keys in ties.values():
        if present := [key for key in keys if isinstance(given.get(key), Tensor)]:
            first = given[present[0]]
            if all(given[key].equals(first) for key in present):
                state |= {key: replace(given.get(key, first), data=first.data) for key in keys if key in present}
                state |= {key: first for key in keys if key not in given}
            else:
                untied.append(f"{some(present)} are tied there, but differ here")
    omitted = {key: twin for key in given if key not in wanted and (twin := _twin(key, given, wanted))}
    problems = misfits(shapes_of({key: item for key, item in state.items() if key not in omitted}), shapes_of(wanted))
    return _Filling(origin, place, {key: state[key] for key in wanted if key in state}, omitted, problems + untied)


def _twin(key: str, given: State, wanted: State) -> str | None:
    """The wanted key that `key` is tied to."""
    tensor = given[key]
    if not isinstance(tensor, Tensor):
        return None
    others = {name: item for name, item in given.items() if name in wanted and isinstance(item, Tensor)}
    if shared := [name for name, item in others.items() if item.data is tensor.data]:
        return shared[0]
    # Shards and distributed checkpoints store a tie as a copy. Equal values alone may be chance, as of two zero biases.
    is_tie = _USUALLY_TIED.fullmatch(key)
    return next((name for name, item in others.items() if is_tie and item.equals(tensor)), None)


def _with_state(target: Checkpoint, filling: _Filling) -> Checkpoint:
    def as_stored(new: Any, old: Any) -> Any:
        return replace(new, form=old.form) if isinstance(new, Tensor) else new

    target = updated(
        target, filling.place, lambda old: like(old, {key: as_stored(filling.state[key], old[key]) for key in old})
    )
    values: Counter[str] = Counter()
    for item in filling.state.values():
        if isinstance(item, Tensor) and item.dtype.name in FLOATS:
            values[item.dtype.name] += item.numel
    return with_dtype(target, values.most_common(1)[0][0], {path_of(*filling.place)}) if values else target
