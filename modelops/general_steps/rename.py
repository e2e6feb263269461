"""The step that renames weights."""

import re
from collections.abc import Iterator, Mapping
from typing import Annotated

from pydantic import BeforeValidator, Field

from modelops.base.errors import InputError
from modelops.base.text import counted
from modelops.checkpoint import state_dicts
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.findings import Finding, Headline
from modelops.checkpoint.places import patterns_for, updated
from modelops.checkpoint.weights import find_weights, optimizers_in
from modelops.engine.step import Effects, Params, step
from modelops.general_steps.patterns import Rule, apply_rules, compiled, require_matches, texts
from modelops.general_steps.reach import optimizer_note, require_weights, skipped_warnings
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
    weights = find_weights(checkpoint)
    # The ledger follows only tensors. Any other value is dropped under one name and added under another.
    mixed = [place for place, state in weights.items() if not all(isinstance(item, Tensor) for item in state.values())]
    others = patterns_for(*mixed)
    return Effects(renames=patterns_for(*weights), changes=others, drops=others, adds=others)


@step("rename-keys", revision=2, effects=_effects)
def rename_keys(checkpoint: Checkpoint, params: RenameKeys) -> Checkpoint:
    """Rename weights by regular expression, in every state dict.

    The rules run in order, each on the result of the one before, as Python's re.sub. Order and values are kept.
    A rule that matches nothing is an error, and so are two keys that get one name.
    """
    weights, rules = require_weights(checkpoint), list(map(parse_rule, params.rule))

    def rename(key: str) -> str:
        for pattern, replacement in rules:
            key = pattern.sub(replacement, key)
        return key

    keys = [key for state in weights.values() for key in state]
    names, problems = apply_rules("--rule", rules, keys)
    if emptied := [key for key, name in zip(keys, names, strict=True) if key and not name]:
        problems.append(InputError(f"the rules leave '{emptied[0]}' without a name.", "to remove it, use drop-keys."))
    require_matches("the rules do not fit the checkpoint", problems, has_any=names != keys)

    result = checkpoint
    for place in weights:
        result = updated(result, place, lambda state: state_dicts.rename_keys(state, rename))
    skipped = skipped_warnings(checkpoint, "rename-keys", lambda key: rename(key) != key)
    renamed = Headline(f"Renamed {counted(sum(map(str.__ne__, keys, names)), 'key')}")
    return result.with_findings(renamed, *skipped, *_optimizer_findings(checkpoint))


def _optimizer_findings(checkpoint: Checkpoint) -> Iterator[Finding]:
    for place, entry in optimizers_in(checkpoint.tree):
        if any(map(_uses_names, entry if isinstance(entry, list | tuple) else [entry])):
            yield optimizer_note(place, "still uses the old names.")
        else:
            text = "goes by position: it is misaligned only if the new model declares its parameters in another order."
            yield optimizer_note(place, text, warning=False)


def _uses_names(optimizer: object) -> bool:
    groups = optimizer.get("param_groups") if isinstance(optimizer, Mapping) else None
    return isinstance(groups, list | tuple) and any(
        isinstance(listed := group.get("param_names", group.get("params")), list | tuple)
        and any(isinstance(item, str) for item in listed)
        for group in groups
        if isinstance(group, Mapping)
    )
