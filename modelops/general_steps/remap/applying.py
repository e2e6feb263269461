"""Running rules on the keys and shapes of networks, and collecting everything that is wrong."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches

from modelops.base.errors import InputError, NoMatchError, listed
from modelops.base.forms import raise_all
from modelops.base.path_patterns import pattern_of
from modelops.base.text import counted, some
from modelops.checkpoint.network import Network
from modelops.checkpoint.places import Place
from modelops.general_steps.remap.drafts import Draft
from modelops.general_steps.remap.matching import Match, Setting
from modelops.general_steps.remap.moving import Mover
from modelops.general_steps.remap.rule import Rule

Claim = tuple[str, Draft, Draft]
"""A key, its draft, and another draft that it must equal."""


@dataclass
class Work:
    """One network, as the rules so far leave it."""

    network: Network
    state: dict[str, Draft]
    discarded: set[tuple[object, int]] = field(default_factory=set)
    filled: set[tuple[object, int]] = field(default_factory=set)
    """Numbers of elements, with marks that make tied tensors count once."""
    fills: list[Claim] = field(default_factory=list)
    copies: list[Claim] = field(default_factory=list)
    has_placed_keys: bool = False
    """Whether a rule split or made a tensor, or regrouped the keys of modules, and so had to choose their order."""

    @classmethod
    def of(cls, network: Network) -> "Work":
        return cls(network, {key: Draft.of(key, item) for key, item in network.state.items()})


def apply_rules(rules: Sequence[Rule], works: Mapping[Place, Work]) -> list[str]:
    """Advance the `works` by all the rules, and return an example of what each rule did."""
    problems: list[InputError] = []
    examples, is_sound = [], True
    for number, rule in enumerate(rules, 1):
        failures: dict[str, list[InputError]] = {}
        met: set[tuple[str, str]] = set()
        done = [example for work in works.values() for example in _apply(rule, work, failures, met)]
        for name, value in _listed(rule) if done else ():
            if (name, value) not in met:
                text = f"`for` lists {value} as <{name}>, which matches no key."
                failures[text] = [InputError(text, "correct it, or take it out of the list.")]
        for first, *more in failures.values():
            others = f" The same goes for {len(more):,} more." if more else ""
            problems.append(rule.locate(InputError(first.message + others, first.hint)))
        is_sound &= not failures
        if done:
            examples.append(f"Rule {number} matched {counted(len(done), 'time')}, as in {_example(*done[0])}.")
        elif is_sound:  # otherwise it may be meant for what an earlier rule failed to make
            problems.append(rule.locate(_no_match(rule, [key for work in works.values() for key in work.state])))
    heading = "the rules do not fit the checkpoint"
    if len(problems) > 1 and is_sound and not examples:
        raise NoMatchError(listed(heading, (problem.message for problem in problems)), problems[0].hint)
    if is_sound and examples:  # a step that has begun to fit must not be skipped as optional
        problems = [InputError(problem.message, problem.hint) for problem in problems]
    raise_all(heading, problems)
    return examples


_Keyed = list[tuple[str, Draft]]


def _listed(rule: Rule) -> list[tuple[str, str]]:
    """The names and values that `for` spells out. A misspelt one would leave its tensors as they were."""
    lists = {name: values for name, values in rule.loops.items() if name in rule.shared and isinstance(values, tuple)}
    return [(name, value) for name, values in lists.items() for value in values]


def _met(rule: Rule, matches: Sequence[Match], network: Network) -> set[tuple[str, str]]:
    """The values that the matches have, and those that name a tied weight which the file omits."""
    met = {pair for match in matches for pair in match.values.items()}
    for name, value in set(_listed(rule)) - met if matches and rule.sources else ():
        template = rule.sources[0].template
        values = {**matches[0].values, name: value}
        if values.keys() >= set(template.names) and network.ties([template.key(values)]):
            met.add((name, value))
    return met


def _apply(
    rule: Rule, work: Work, failures: dict[str, list[InputError]], met: set[tuple[str, str]]
) -> list[tuple[_Keyed, _Keyed]]:
    setting, state, done = Setting(rule, work.network), work.state, []
    try:
        matches = setting.matches(state)
    except InputError as error:
        failures.setdefault(error.message, []).append(error)
        return []
    met |= _met(rule, matches, work.network)
    for match in matches:
        try:
            done.append(([(key, state[key]) for key in match.keys], _results(setting, match, work)))
        except InputError as error:
            failures.setdefault(" ".join(map(pattern_of, error.message.split())), []).append(error)
    taken = {key for match in matches for key in match.keys}
    owners = {key: key for key in state if key not in taken}
    for before, after in done:
        for key, _ in after:
            source = before[0][0] if before else "a new tensor"
            if key in owners or not key:
                text = f"{owners[key]} and {source} would both be {key}." if key else f"{source} would have no name."
                failures.setdefault(f"={pattern_of(key)}", []).append(InputError(text, "each needs a key of its own."))
            owners[key] = source
        work.has_placed_keys |= len(after) > 1 or not before
    if matches:
        work.state = _ordered(state, taken, done)
        moves = [(before[0][0], key) for before, after in done for key, _ in after if before]
        work.has_placed_keys |= _regroups([*moves, *((key, key) for key in state if key not in taken)])
    return done


def _regroups(moves: Sequence[tuple[str, str]]) -> bool:
    """Whether the keys of one module part, or those of several meet."""
    pairs = {(_module(old), _module(new)) for old, new in moves}
    return any(len(set(modules)) < len(pairs) for modules in zip(*pairs, strict=True))


def _results(setting: Setting, match: Match, work: Work) -> _Keyed:
    rule, state, tensors = setting.rule, work.state, work.network.tensors
    drafts = [state[key] for key in match.keys]
    mark = tuple(tensors[draft.key].data if draft.key in tensors else draft for draft in drafts) or object()
    if rule.is_keys_only and rule.targets:
        return [(rule.targets[0].template.key(match.values), drafts[0])]
    mover = Mover(setting, match, state)
    results = mover.results()
    work.discarded.add((mark, mover.discarded if drafts and drafts[0].dtype else 0))
    fills = (fill for _, draft in results if draft not in drafts for fill in draft.tiling.fills)
    work.filled.add((mark, sum(math.prod(fill.shape) for fill in fills)))
    work.fills += [(key, state[key], draft) for key, draft in mover.as_filled()]
    work.copies += [(key, state[key], draft) for key, draft in mover.as_copied()]
    return results


def _ordered(state: Mapping[str, Draft], taken: set[str], done: Sequence[tuple[_Keyed, _Keyed]]) -> dict[str, Draft]:
    """Put each result in its first source's place, and then bring the keys of each module together."""
    heirs: dict[str | None, _Keyed] = {key: [(key, draft)] for key, draft in state.items() if key not in taken}
    for before, after in done:
        keys = {draft: key for key, draft in before}
        for key, draft in after:
            source = keys.get(draft) or next((keys[each] for each in draft.inputs), before[0][0] if before else None)
            heirs.setdefault(source, []).append((key, draft))
    placed = [(source, key, draft) for source in (*state, None) for key, draft in heirs.get(source, ())]
    # A module that moves as a whole keeps its order, even if that is a sorted file's.
    donors: dict[str, set[object]] = {}
    for source, key, _ in placed:
        donors.setdefault(_module(key), set()).add(_module(source) if source and len(heirs[source]) == 1 else key)
    groups: dict[object, _Keyed] = {}
    for number, (_, key, draft) in enumerate(placed):
        groups.setdefault(_module(key) if len(donors[_module(key)]) > 1 else number, []).append((key, draft))
    return dict(item for group in groups.values() for item in group)


def _module(key: str) -> str:
    return key.rpartition(".")[0]


def _example(*sides: _Keyed) -> str:
    return " -> ".join(some((f"{key} {list(draft.shape)}" for key, draft in side), 4) or "nothing" for side in sides)


def _no_match(rule: Rule, keys: Sequence[str]) -> NoMatchError:
    template = (*rule.sources, *rule.targets)[0].template
    kinds = {pattern_of(key): key for key in reversed(keys)}
    near = [kinds[kind] for kind in get_close_matches("".join(template.literals), list(kinds)[-2000:], 3, 0)]
    hint = f"a template matches a whole key, and only <x*> spans dots. By then the nearest keys are {some(near)}."
    return NoMatchError(f"{template.text} matches no key.", hint)
