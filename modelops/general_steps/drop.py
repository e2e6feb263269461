"""The step that removes weights, or whole entries."""

import re
import shlex
from collections.abc import Iterator
from functools import partial
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from modelops.base.errors import InputError
from modelops.base.text import counted, some, suggest
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.findings import Headline
from modelops.checkpoint.places import (
    Place,
    children,
    entry_at,
    name_of,
    opened,
    pattern_for,
    patterns_for,
    spellings,
)
from modelops.checkpoint.state_dicts import without_keys
from modelops.checkpoint.tree import holds_tensor
from modelops.engine.step import Effects, Params, step
from modelops.general_steps.patterns import Patterns, matches_nothing, matching_keys, require_matches, texts
from modelops.general_steps.reach import optimizer_warnings, require_networks, skipped_warnings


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
    entries = _entries(checkpoint, params)
    weights = patterns_for(*checkpoint.anatomy.networks) if params.pattern else ()
    # A container that loses its last entry or tensor becomes one value, and a list holds None for what it lost.
    around = tuple(pattern_for(place[:length]) for place in map(entry_at, entries) for length in range(len(place) + 1))
    return Effects(drops=(*weights, *patterns_for(*entries)), changes=around, adds=around)


@step("drop-keys", revision=3, effects=_effects)
def drop_keys(checkpoint: Checkpoint, params: DropKeys) -> Checkpoint:
    """Remove weights by regular expression from every state dict, or whole entries by path.

    A pattern or a path that matches nothing is an error, and so is leaving no weights.
    """
    result = checkpoint
    # Deepest first, since one entry may lie within another.
    for place in sorted(_entries(checkpoint, params), key=len, reverse=True):
        result = result.without_place(place)
    if params.pattern:
        skipped = skipped_warnings(result, "drop-keys", params.matches)
        result = _without_matches(result, params).with_findings(*skipped)

    before, after = checkpoint.anatomy.stored, result.anatomy.stored
    if before and not after:
        raise InputError("drop-keys would leave no weights.", "see what the checkpoint holds with `modelops inspect`.")
    gone = len(checkpoint.tensors()) - len(result.tensors())
    result = result.with_findings(
        Headline(f"Dropped {counted(gone, 'tensor') if params.pattern else some(params.entry)}")
    )
    if any(len(state) < len(before.get(place, ())) for place, state in after.items()):
        text = "goes by position, so it is misaligned if any dropped key was a parameter, and cannot then be resumed."
        return result.with_findings(*optimizer_warnings(result, text))
    return result


def _without_matches(checkpoint: Checkpoint, params: DropKeys) -> Checkpoint:
    networks = require_networks(checkpoint)
    matches = {pattern: matching_keys(pattern, networks) for pattern in params.pattern}
    gone = set[tuple[Place, str]]().union(*matches.values())
    emptied = [place for place, network in networks.items() if all((place, key) in gone for key in network.state)]
    problems = [
        InputError(
            f"--pattern matches every key of {name_of(place)}.",
            _as_entry(place) if len(emptied) < len(networks) else "narrow it, since no weights would be left.",
        )
        for place in emptied
    ]
    top, tree = opened(checkpoint.tree)
    for pattern in params.pattern:
        if not matches[pattern]:
            error = matches_nothing("--pattern", pattern, (key for net in networks.values() for key in net.state))
            entries = (place for _, place, _ in children(tree, top) if re.search(pattern, name_of(place)))
            entry = next((place for place in entries if [place] != list(networks)), None)
            problems.append(InputError(error.message, _as_entry(entry)) if entry else error)
    require_matches("the patterns do not fit the checkpoint", problems, has_any=bool(params.entry or gone))
    for place in networks:
        checkpoint = checkpoint.with_change(place, partial(without_keys, keys={key for at, key in gone if at == place}))
    return checkpoint


def _as_entry(place: Place) -> str:
    return f"for the entry '{name_of(place)}', use --entry {shlex.quote(name_of(place))} in that pattern's place."


def _entries(checkpoint: Checkpoint, params: DropKeys) -> list[Place]:
    places, problems = [], []
    for path in params.entry:
        try:
            places.append(_place_of(checkpoint, path))
        except InputError as error:
            problems.append(error)
    has_any = bool(places) or any(matching_keys(pattern, checkpoint.anatomy.networks) for pattern in params.pattern)
    require_matches("the entries do not fit the checkpoint", problems, has_any=has_any)
    return list(dict.fromkeys(places))


def _place_of(checkpoint: Checkpoint, path: str) -> Place:
    top, tree = opened(checkpoint.tree)
    places, wanted = list(_places(tree, top, path.count("/"))), path.strip().rstrip("/")
    if (found := next((place for place in places if wanted in spellings(place)), None)) is None:
        raise InputError(f"the checkpoint has no entry '{path}'.", suggest(path, map(name_of, places)))
    return found


def _places(node: Any, place: Place, depth: int) -> Iterator[Place]:
    # A list without tensors is a single value, whose items have no paths.
    for _, inner, value in children(node, place) if isinstance(node, dict) or holds_tensor(node) else ():
        yield inner
        if depth:
            yield from _places(value, inner, depth - 1)
