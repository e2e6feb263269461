"""The step that removes weights, or whole entries."""

import re
import shlex
from collections.abc import Iterator, Set
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, model_validator

from modelops.base.errors import InputError
from modelops.base.forms import noting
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
from modelops.engine.step import Effects, step
from modelops.general_steps.following import Change, followed, with_following
from modelops.general_steps.following.settings import SlotSettings
from modelops.general_steps.patterns import Patterns, matches_nothing, matching_keys, require_matches, texts
from modelops.general_steps.reach import reachable, skipped_warnings


class DropKeys(SlotSettings):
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
    weights = patterns_for(*reachable(checkpoint)) if params.pattern else ()
    # A container that loses its last entry or tensor becomes one value, and a list holds None for what it lost.
    around = tuple(pattern_for(place[:length]) for place in map(entry_at, entries) for length in range(len(place) + 1))
    effects = Effects(drops=(*weights, *patterns_for(*entries)), changes=around, adds=around)
    has_weights = params.pattern or any(_is_weight(checkpoint, place) for place in entries)
    return with_following(checkpoint, effects) if has_weights else effects


@step("drop-keys", revision=4, effects=_effects)
def drop_keys(checkpoint: Checkpoint, params: DropKeys) -> Checkpoint:
    """Remove weights by regular expression from every state dict, or whole entries by path.

    Averages and optimizers lose the same weights. A pattern or a path that matches nothing is an error, and so is
    leaving no weights.
    """
    result, entries = checkpoint, _entries(checkpoint, params)
    keys = {(place[:-1], place[-1]) for place in entries if _is_weight(checkpoint, place)}
    # Deepest first, since one entry may lie within another.
    for place in sorted(entries, key=len, reverse=True):
        result = result if _is_weight(checkpoint, place) else result.without_place(place)
    if params.pattern:
        keys |= _matches(result, params)
        result = result.with_findings(*skipped_warnings(result, "drop-keys", params.matches))
    if keys and result.anatomy.networks:
        result = followed(result, _changes(result, keys), params.is_untrained, params.slots)

    before, after = checkpoint.anatomy.stored, result.anatomy.stored
    if before and not after:
        raise InputError("drop-keys would leave no weights.", "see what the checkpoint holds with `modelops inspect`.")
    gone = len(checkpoint.tensors()) - len(result.tensors())
    headline = f"Dropped {counted(gone, 'tensor') if params.pattern else some(params.entry)}"
    return result.with_findings(Headline(headline))


def _is_weight(checkpoint: Checkpoint, place: Place) -> bool:
    network = checkpoint.anatomy.leaders.get(place[:-1])
    return network is not None and place[-1] in network.tensors


def _changes(checkpoint: Checkpoint, gone: Set[tuple[Place, str]]) -> dict[Place, Change]:
    """A copy that loses keys of its own loses its network's too."""
    places, changes = {place for place, _ in gone}, {}
    for pair in checkpoint.anatomy.followers:
        if pair.ema.place in places - {pair.plain.place}:
            gone |= {(pair.ema.place, twin) for key, twin in pair.whole_keys.items() if (pair.plain.place, key) in gone}
    for place, network in reachable(checkpoint).items():
        if place in places:
            state = without_keys(network.state, {key for at, key in gone if at == place})
            changes[place] = Change.moving(state, {key: key for key in state})
    return changes


def _matches(checkpoint: Checkpoint, params: DropKeys) -> set[tuple[Place, str]]:
    networks, anatomy = reachable(checkpoint), checkpoint.anatomy
    matches = {pattern: matching_keys(pattern, networks) for pattern in params.pattern}
    # What a pattern takes from a network decides what its copies lose, however they spell their keys.
    pairs = [pair for pair in anatomy.followers if pair.ema.place not in anatomy.leaders]
    twins = {(pair.ema.place, twin) for pair in pairs for twin in pair.whole_keys.values()}
    gone = set[tuple[Place, str]]()
    for found in matches.values():
        gone |= found - twins if any(place in anatomy.leaders for place, _ in found) else found
    emptied = [place for place, network in networks.items() if all((place, key) in gone for key in network.state)]
    problems = [
        InputError(
            f"--pattern matches every key of {name_of(place)}.",
            _as_entry(place)
            if len(emptied) < len(anatomy.leaders) or place not in anatomy.leaders
            else "narrow it, since no weights would be left.",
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
    return gone


def _as_entry(place: Place) -> str:
    return f"for the entry '{name_of(place)}', use --entry {shlex.quote(name_of(place))} in that pattern's place."


def _entries(checkpoint: Checkpoint, params: DropKeys) -> list[Place]:
    places, problems = [], list[InputError]()
    for path in params.entry:
        with noting(problems):
            places.append(_place_of(checkpoint, path))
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
