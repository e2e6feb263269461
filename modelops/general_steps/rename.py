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
from modelops.checkpoint.places import Place, patterns_for
from modelops.checkpoint.weights import State
from modelops.engine.step import Effects, Params, step
from modelops.general_steps.patterns import Rule, compiled, matches_nothing, require_matches, scoped, texts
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
    networks, problems = require_networks(checkpoint), []
    rules: dict[Place, list[Rule]] = {place: [] for place in networks}
    names = {place: list(network.state) for place, network in networks.items()}
    for pattern, replacement in map(parse_rule, params.rule):
        searches = scoped(pattern.pattern, networks)
        if not any(any(map(regex.search, names[place])) for place, regex in searches.items()):
            problems.append(matches_nothing("--rule", pattern.pattern, chain(*names.values())))
        for place, regex in searches.items():
            # A rule that names its network may do so on both sides.
            new = replacement if regex == pattern else replacement.removeprefix(f"{networks[place].name}/")
            rules[place].append((regex, new))
            names[place] = [regex.sub(new, name) for name in names[place]]
    moves = {place: dict(zip(network.state, names[place], strict=True)) for place, network in networks.items()}
    changed = [(key, name) for moved in moves.values() for key, name in moved.items() if key != name]
    if emptied := [key for key, name in changed if not name]:
        problems.append(InputError(f"the rules leave '{emptied[0]}' without a name.", "to remove it, use drop-keys."))
    require_matches("the rules do not fit the checkpoint", problems, has_any=bool(changed))

    result = checkpoint
    for place in networks:
        result = result.with_change(place, partial(_renamed_state, moves[place], rules[place]))
    everywhere = list(map(parse_rule, params.rule))
    skipped = skipped_warnings(checkpoint, "rename-keys", lambda key: _renamed(everywhere, key) != key)
    renamed = Headline(f"Renamed {counted(len(changed), 'key')}")
    return result.with_findings(renamed, *skipped, *_optimizer_findings(checkpoint))


def _renamed(rules: Iterable[Rule], key: str) -> str:
    for pattern, replacement in rules:
        key = pattern.sub(replacement, key)
    return key


def _renamed_state(moves: Mapping[str, str], rules: Iterable[Rule], state: State) -> State:
    """What is saved beside the weights keeps its name. A module without tensors follows the rules."""
    return state_dicts.rename_keys(state, lambda key: moves.get(key, key) if key in state else _renamed(rules, key))


def _optimizer_findings(checkpoint: Checkpoint) -> Iterator[Finding]:
    optimizers = checkpoint.anatomy.optimizers
    for entry in dict.fromkeys(optimizer.entry for optimizer in optimizers):
        if any(optimizer.has_names for optimizer in optimizers if optimizer.entry == entry):
            yield optimizer_note(entry, "still uses the old names.")
        else:
            text = "goes by position: it is misaligned only if the new model declares its parameters in another order."
            yield optimizer_note(entry, text, warning=False)
