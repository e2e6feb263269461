"""The step that renames weights."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import chain
from typing import Annotated

from pydantic import BeforeValidator, Field

from modelops.base.errors import InputError
from modelops.base.text import counted
from modelops.checkpoint import state_dicts
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.findings import Headline
from modelops.checkpoint.network import Network
from modelops.checkpoint.places import Place, patterns_for
from modelops.checkpoint.tree import like
from modelops.engine.step import Effects, step
from modelops.general_steps.following import Change, followed, with_following
from modelops.general_steps.following.positional import holders_in
from modelops.general_steps.following.settings import SlotSettings
from modelops.general_steps.patterns import Rule, compiled, matches_nothing, require_matches, search, texts
from modelops.general_steps.reach import reachable, skipped_warnings
from modelops.tensors.tensor import Tensor

_ARROW = "->"
_PLAIN = re.compile(r"(?P<start>\^?)(?P<text>(\w|\\\.)+)(?P<end>\$?)")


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


class RenameKeys(SlotSettings):
    rule: Annotated[tuple[str, ...], BeforeValidator(checked_rules)] = Field(
        min_length=1, description=r"'PATTERN -> REPLACEMENT', such as '^enc\.(\d+) -> encoder.\1'. Repeatable."
    )


def _effects(checkpoint: Checkpoint, params: RenameKeys) -> Effects:
    states = {place: checkpoint.anatomy.stored.get(place, net.state) for place, net in reachable(checkpoint).items()}
    # The ledger follows only tensors. Any other value is dropped under one name and added under another.
    mixed = [place for place, state in states.items() if not all(isinstance(item, Tensor) for item in state.values())]
    others = patterns_for(*mixed)
    return with_following(checkpoint, Effects(renames=patterns_for(*states), changes=others, drops=others, adds=others))


@step("rename-keys", revision=4, effects=_effects)
def rename_keys(checkpoint: Checkpoint, params: RenameKeys) -> Checkpoint:
    """Rename weights by regular expression, in every state dict. Averages and optimizers follow.

    The rules run in order, each on the result of the one before, as Python's re.sub. Order and values are kept.
    A rule that matches nothing is an error, and so are two keys that get one name.
    """
    networks, rules, problems = reachable(checkpoint), list(map(parse_rule, params.rule)), []
    names, leaders = {place: network.name for place, network in networks.items()}, checkpoint.anatomy.leaders
    moves = {place: {key: key for key in network.state} for place, network in networks.items()}
    # A copy follows its network, unless it has keys of its own or a rule is meant for copies alone.
    following = {pair.ema.place for pair in checkpoint.anatomy.followers if not pair.unused} - leaders.keys()
    # A suggested recipe may have a rule for each key, so a rule is tried only on the names that it could match.
    by_part: defaultdict[str, set[tuple[Place, str]]] = defaultdict(set)
    for place, key in ((place, key) for place, moved in moves.items() for key in moved):
        _index(by_part, place, key, key)
    for rule in rules:
        candidates = min((by_part[part] for part in ("", *_parts_in(rule[0]))), key=len)
        found = [(place, key) for place, key in candidates if search(rule[0], names[place], moves[place][key])]
        matched = {place for place, _ in found}
        if not matched:
            problems.append(matches_nothing("--rule", rule[0].pattern, chain(*map(dict.values, moves.values()))))
        following -= matched if matched.isdisjoint(leaders) else set()
        for place, key in found:
            moves[place][key] = _renamed([rule], names[place], moves[place][key])
            _index(by_part, place, key, moves[place][key])
    moves = {at: moved for at, moved in moves.items() if at not in following and list(moved) != list(moved.values())}
    if emptied := [key for moved in moves.values() for key, name in moved.items() if not name]:
        problems.append(InputError(f"the rules leave '{emptied[0]}' without a name.", "to remove it, use drop-keys."))
    require_matches("the rules do not fit the checkpoint", problems, has_any=bool(moves))

    has_slots = bool(holders_in(checkpoint))
    changes = {place: _change(networks[place], moved, rules, has_slots=has_slots) for place, moved in moves.items()}
    result = followed(checkpoint, changes, params.is_untrained, params.slots)
    count = sum(key != name for moved in moves.values() for key, name in moved.items())
    count += sum(
        moves.get(pair.plain.place, {}).get(key, key) != key
        for pair in checkpoint.anatomy.followers
        if pair.ema.place in following
        for key in pair.whole_keys
    )
    skipped = skipped_warnings(checkpoint, "rename-keys", lambda key: _renamed(rules, "", key) != key)
    return result.with_findings(Headline(f"Renamed {counted(count, 'key')}"), *skipped)


def _index(by_part: Mapping[str, set[tuple[Place, str]]], place: Place, key: str, name: str) -> None:
    for part in ("", *name.split(".")):
        by_part[part].add((place, key))


def _parts_in(pattern: re.Pattern[str]) -> list[str]:
    """The parts, between dots, that a name must have to match a pattern that is plain text."""
    if not (plain := _PLAIN.fullmatch(pattern.pattern)):
        return []
    return plain["text"].split(r"\.")[0 if plain["start"] else 1 : None if plain["end"] else -1]


def _renamed(rules: Iterable[Rule], network: str, key: str) -> str:
    for pattern, replacement in rules:
        if found := search(pattern, network, key):
            is_path = found.string != key  # a rule that names the network may do so on both sides
            new = pattern.sub(replacement, found.string, count=int(is_path))
            key = new.removeprefix(f"{network}/") if is_path else new
    return key


def _change(network: Network, moves: Mapping[str, str], rules: Iterable[Rule], *, has_slots: bool) -> Change:
    # A module without tensors follows the rules too.
    state = state_dicts.rename_keys(network.state, lambda key: moves.get(key) or _renamed(rules, network.name, key))
    if has_slots and state.keys() == network.state.keys():
        # Weights that only trade names are for the same code, which declares those names in the order that they had.
        state = like(state, {key: state[key] for key in network.state})
    return Change.moving(state, moves)
