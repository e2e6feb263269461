"""The step that renames weights."""

import re
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import chain
from typing import Annotated

from pydantic import BeforeValidator, Field

from modelops.base.errors import InputError
from modelops.base.text import counted
from modelops.checkpoint import state_dicts
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.findings import Finding, Headline
from modelops.checkpoint.places import patterns_for
from modelops.checkpoint.weights import State
from modelops.engine.step import Effects, Params, step
from modelops.general_steps.patterns import Rule, compiled, matches_nothing, require_matches, search, texts
from modelops.general_steps.reach import optimizer_note, require_networks, skipped_warnings
from modelops.tensors.tensor import Tensor

_ARROW = "->"


def parse_rule(rule: str) -> Rule:
    parts = [part.strip() for part in rule.split(_ARROW)]
    if len(parts) != 2 or not parts[0]:
        raise ValueError(rf"write a rule as 'PATTERN {_ARROW} REPLACEMENT', such as '^module\. {_ARROW}'")
    pattern, replacement = compiled(parts[0]), parts[1]
    if re.search(r"\$[0-9{]", replacement):
        raise ValueError(r"a group is written \1, not $1")
    try:
        pattern.sub(replacement, "")
    except (re.error, IndexError) as error:
        raise ValueError(f"the replacement is wrong ({error})") from None
    return pattern, replacement


def checked_rules(value: object) -> list[str]:
    if isinstance(value, Mapping):
        value = [f"{old} {_ARROW} {'' if new is None else new}" for old, new in value.items()]
    return [f"{pattern.pattern} {_ARROW} {new}".rstrip() for pattern, new in map(parse_rule, texts(value))]


class RenameKeys(Params):
    rule: Annotated[tuple[str, ...], BeforeValidator(checked_rules)] = Field(
        min_length=1, description=r"'PATTERN -> REPLACEMENT', such as '^enc\.(\d+) -> encoder.\1'. Repeatable."
    )


def _effects(checkpoint: Checkpoint, params: RenameKeys) -> Effects:
    weights = checkpoint.anatomy.stored
    # The ledger follows only tensors. Any other value is dropped under one name and added under another.
    mixed = [place for place, state in weights.items() if not all(isinstance(item, Tensor) for item in state.values())]
    others = patterns_for(*mixed)
    return Effects(renames=patterns_for(*weights), changes=others, drops=others, adds=others)


@step("rename-keys", revision=3, effects=_effects)
def rename_keys(checkpoint: Checkpoint, params: RenameKeys) -> Checkpoint:
    """Rename weights by regular expression, in every state dict.

    The rules run in order, each on the result of the one before, as Python's re.sub. Order and values are kept.
    A rule that matches nothing is an error, and so are two keys that get one name.
    """
    networks, rules, problems = require_networks(checkpoint), list(map(parse_rule, params.rule)), []
    moves = {network.name: {key: key for key in network.state} for network in networks.values()}
    for rule in rules:
        if not any(search(rule[0], name, key) for name, moved in moves.items() for key in moved.values()):
            problems.append(matches_nothing("--rule", rule[0].pattern, chain(*map(dict.values, moves.values()))))
        moves = {name: {old: _renamed([rule], name, key) for old, key in moves[name].items()} for name in moves}
    changed = [(key, name) for moved in moves.values() for key, name in moved.items() if key != name]
    if emptied := [key for key, name in changed if not name]:
        problems.append(InputError(f"the rules leave '{emptied[0]}' without a name.", "to remove it, use drop-keys."))
    require_matches("the rules do not fit the checkpoint", problems, has_any=bool(changed))

    result = checkpoint
    for place, network in networks.items():
        result = result.with_change(place, partial(_renamed_state, moves[network.name], rules, network.name))
    skipped = skipped_warnings(checkpoint, "rename-keys", lambda key: _renamed(rules, "", key) != key)
    renamed = Headline(f"Renamed {counted(len(changed), 'key')}")
    return result.with_findings(renamed, *skipped, *_optimizer_findings(checkpoint))


def _renamed(rules: Iterable[Rule], network: str, key: str) -> str:
    for pattern, replacement in rules:
        if found := search(pattern, network, key):
            is_path = found.string != key  # a rule that names the network may do so on both sides
            new = pattern.sub(replacement, found.string, count=int(is_path))
            key = new.removeprefix(f"{network}/") if is_path else new
    return key


def _renamed_state(moves: Mapping[str, str], rules: Iterable[Rule], network: str, state: State) -> State:
    """What is saved beside the weights keeps its name. A module without tensors follows the rules."""
    return state_dicts.rename_keys(
        state, lambda key: moves.get(key, key) if key in state else _renamed(rules, network, key)
    )


def _optimizer_findings(checkpoint: Checkpoint) -> Iterator[Finding]:
    optimizers = checkpoint.anatomy.optimizers
    for entry in dict.fromkeys(optimizer.entry for optimizer in optimizers):
        if any(optimizer.has_names for optimizer in optimizers if optimizer.entry == entry):
            yield optimizer_note(entry, "still uses the old names.")
        else:
            text = "goes by position: it is misaligned only if the new model declares its parameters in another order."
            yield optimizer_note(entry, text, warning=False)
