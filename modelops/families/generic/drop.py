"""The step that removes weights, or whole entries."""

import re
from collections.abc import Iterator, Mapping
from glob import escape
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from modelops.core.checkpoint import Checkpoint
from modelops.core.errors import InputError
from modelops.core.plan import raise_all
from modelops.core.state_dicts import rename_keys
from modelops.core.step import Effects, Params, step
from modelops.core.text import suggest
from modelops.core.tree import key_text, path_of
from modelops.families.generic.patterns import Patterns, matches_nothing, texts
from modelops.families.generic.weights import (
    Place,
    find_weights,
    name_of,
    optimizer_warnings,
    patterns_for,
    require_weights,
    with_values,
    without_place,
)


class DropKeys(Params):
    pattern: Patterns = Field(
        (), description="Drop the weights whose keys contain this regular expression. Repeatable."
    )
    entry: Annotated[tuple[str, ...], BeforeValidator(texts)] = Field(
        (), description="Drop the entry at this path, such as ema_state_dict or extra/cache. Repeatable."
    )

    @model_validator(mode="after")
    def _names_something(self) -> Self:
        if not self.pattern and not self.entry:
            raise ValueError("give --pattern or --entry")
        return self

    def matches(self, key: str) -> bool:
        return any(re.search(pattern, key) for pattern in self.pattern)


def _effects(checkpoint: Checkpoint, params: DropKeys) -> Effects:
    entries = [_place_of(checkpoint, path) for path in params.entry]
    weights = patterns_for(*find_weights(checkpoint)) if params.pattern else ()
    # A dict that loses its last entry becomes a value of its own.
    emptied = tuple(escape(path_of(*place[:-1])) for place in entries)
    return Effects(drops=(*weights, *patterns_for(*entries)), adds=emptied)


@step("drop-keys", revision=1, effects=_effects)
def drop_keys(checkpoint: Checkpoint, params: DropKeys) -> Checkpoint:
    """Remove weights by regular expression from every state dict, or whole entries by path.

    A pattern or a path that matches nothing is an error, and so is leaving no weights.
    """
    result = checkpoint
    # Deepest first, since one entry may lie within another.
    for place in sorted(dict.fromkeys(_place_of(checkpoint, path) for path in params.entry), key=len, reverse=True):
        result = without_place(result, place)
    if params.pattern:
        result = _without_matches(result, params)

    before, after = find_weights(checkpoint), find_weights(result)
    if before and not after:
        raise InputError("drop-keys would leave no weights.", "see what the checkpoint holds with `modelops inspect`.")
    if any(len(state) < len(before.get(place, ())) for place, state in after.items()):
        text = "goes by position, so it is misaligned if any dropped key was a parameter, and cannot then be resumed."
        return result.with_findings(*optimizer_warnings(result, text))
    return result


def _without_matches(checkpoint: Checkpoint, params: DropKeys) -> Checkpoint:
    weights = require_weights(checkpoint)
    keys = [key for state in weights.values() for key in state]
    kept = {
        place: rename_keys(state, lambda key: None if params.matches(key) else key) for place, state in weights.items()
    }
    problems = [
        InputError(f"--pattern matches every key of {name_of(place)}.", "to drop a whole entry, name it with --entry.")
        for place, state in kept.items()
        if not state
    ]
    for pattern in params.pattern:
        if not any(re.search(pattern, key) for key in keys):
            error = matches_nothing("--pattern", pattern, keys)
            entry = next((key for key in map(key_text, checkpoint.tree) if re.search(pattern, key)), None)
            problems.append(InputError(error.message, f"for the entry '{entry}', use --entry.") if entry else error)
    raise_all("the patterns do not fit the checkpoint", problems)
    return with_values(checkpoint, kept)


def _place_of(checkpoint: Checkpoint, path: str) -> Place:
    places = {path_of(*place): place for place in _places(checkpoint.tree, (), path.count("/"))}
    if (found := places.get(path.strip().rstrip("/"))) is None:
        raise InputError(f"the checkpoint has no entry '{path}'.", suggest(path, places))
    return found


def _places(node: Any, place: Place, depth: int) -> Iterator[Place]:
    for key, value in node.items() if isinstance(node, Mapping) else ():
        yield (*place, key)
        if depth:
            yield from _places(value, (*place, key), depth - 1)
