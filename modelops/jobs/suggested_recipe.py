"""A migration as the text of a recipe, and the proof that this text does what was meant."""

import math
import re
import textwrap
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import yaml

from modelops.base.path_patterns import grouped
from modelops.base.text import counted, some
from modelops.checkpoint.findings import Check, Finding, failures_in
from modelops.checkpoint.places import Place, name_of
from modelops.checkpoint.tree import require_distinct_paths
from modelops.engine.plan import make_plan
from modelops.engine.runner import apply_plan
from modelops.jobs.plugins.installed import catalogue
from modelops.jobs.plugins.recipes import parse_recipe
from modelops.jobs.source.source import Source
from modelops.pairing.keys import Doubt
from modelops.pairing.layers import Evidence
from modelops.pairing.migration import Migration, States
from modelops.pairing.rules import drop_patterns, rewrites
from modelops.pairing.weights import shape_of
from modelops.tensors.tensor import Tensor

_PARAMETERS = {"drop-keys": "pattern", "rename-keys": "rule"}
_EVIDENCE: dict[Evidence, str] = {
    "values": "equal values",
    "name": "shape and name",
    "similar name": "shape and a similar name",
    "sequence": "shape and the order of numbered layers",
    "tie": "being tied to all their rivals",
    "shape": "shape alone",
}
_PATTERNS_LISTED = 12
_INDEX = re.compile(r"(?<![^.])[0-9]+(?![^.])")


@dataclass(frozen=True)
class SuggestedRule:
    """One line of a suggested recipe."""

    step: Literal["drop-keys", "rename-keys"]
    text: str
    keys: int
    """How many keys it acts on. One that is in several state dicts counts once."""
    evidence: str


def rules_for(migration: Migration, old: States) -> list[SuggestedRule]:
    """The drops, and then the renames."""
    dropped = set(migration.dropped)
    targets = {key: migration.target(key) for state in old.values() for key in state if key not in dropped}
    rules = [
        SuggestedRule("drop-keys", pattern, len(keys), "with no place in the new model")
        for pattern, keys in drop_patterns(migration.dropped, targets).items()
    ]
    for rewrite in rewrites(targets):
        tally = Counter(_EVIDENCE[migration.pairs[key].evidence] for key in rewrite.keys).most_common()
        evidence = ", ".join(f"by {kind} ({count:,})" if len(tally) > 1 else f"by {kind}" for kind, count in tally)
        text = f"{rewrite.pattern} -> {rewrite.replacement}".rstrip()
        rules.append(SuggestedRule("rename-keys", text, len(rewrite.keys), f"paired {evidence}"))
    return rules


def recipe_text(
    old: str, new: str, rules: Sequence[SuggestedRule], doubts: Sequence[Doubt], warnings: Sequence[str]
) -> str:
    """The recipe, headed by its doubts and warnings. `old` and `new` name the two checkpoints."""
    lines = [_comment(f"Suggested by modelops, to give {old} the keys of {new}.")]
    if doubts:
        heading = "INCOMPLETE: these keys have no rule, and keep their old names."
        lines += map(_comment, ["", heading, *doubt_lines(doubts)])
    for text in warnings:
        lines += map(_comment, ["", *textwrap.wrap(f"WARNING: {text}", 116, break_long_words=False)])
    lines.append("steps:")
    for step, own in grouped(rules, lambda rule: rule.step).items():
        lines += [f"  - step: {step}", "    with:", f"      {_PARAMETERS[step]}:"]
        for rule in own:
            quoted = yaml.safe_dump(rule.text, default_style="'", width=math.inf).strip()
            lines += [f"        # {counted(rule.keys, 'key')} {rule.evidence}", f"        - {quoted}"]
    return "\n".join(lines) + "\n"


def doubt_lines(doubts: Sequence[Doubt]) -> Iterator[str]:
    """Lines that list each doubt and its keys. Keys that differ only in their numbers share a line."""
    for doubt in doubts:
        yield f"  {doubt.kind}: {doubt.reason}"
        for side, keys in (("old", doubt.old), ("new", doubt.new)):
            series = list(grouped(keys, lambda key: _INDEX.sub("#", key.rpartition(".")[0] or key)).values())
            yield from (f"    {side}  {_summary(same)}" for same in series[:_PATTERNS_LISTED])
            if rest := sum(map(len, series[_PATTERNS_LISTED:])):
                yield f"    {side}  and {rest:,} more, which --json lists"
    if any(doubt.kind in ("reshaped", "no source") for doubt in doubts):
        yield "  If these keys were fused, split or reshaped, write `remap` rules for them: see `modelops steps remap`."


def _summary(keys: Sequence[str]) -> str:
    """Summarise keys in one line, such as `layers.#.attn.q.{weight, bias} (24 keys)`."""
    if len(keys) <= 2:
        return ", ".join(keys)
    modules, _, leaves = (
        list(dict.fromkeys(column)) for column in zip(*(key.rpartition(".") for key in keys), strict=True)
    )
    module = modules[0] if len(modules) == 1 else _INDEX.sub("#", modules[0])
    leaf = leaves[0] if len(leaves) == 1 else f"{{{some(leaves)}}}"
    return f"{module}.{leaf} ({len(keys):,} keys)".lstrip(".")


def _comment(text: str) -> str:
    """A one-line YAML comment. Unprintable characters are escaped, so that a line break in a name cannot end it."""
    return f"# {''.join(char if char.isprintable() else ascii(char)[1:-1] for char in text)}".rstrip()


def prove(text: str | None, source: Source, migration: Migration, new: States) -> list[Finding]:
    """Parse and apply a recipe as `transform` does, and judge the result. None stands for a recipe with no steps."""
    result, findings = source.checkpoint, list[Finding]()
    old = {place: network.state for place, network in result.anatomy.networks.items()}
    if text is not None:
        recipe = parse_recipe(text.encode(), "the suggested recipe")
        require_distinct_paths(result.tree, source.label)
        plan = make_plan(catalogue(), source.label, source.layout, None, recipe.calls, {})
        outcome = apply_plan(catalogue(), source.label, result, plan)
        result, findings = outcome.result, list(outcome.findings)
    states = {place: network.state for place, network in (result.anatomy.others | result.anatomy.networks).items()}
    if text is not None:
        findings.append(Check.of("every tensor goes where it was paired", list(_misplaced(old, states, migration))))
    name = "the result has the new keys and shapes"
    if migration.doubts or failures_in(findings):
        return [*findings, Check(name, "not run", "the recipe is incomplete")]
    expected = [_shapes(item.new, new) for item in migration.comparisons]
    found = [_shapes(item.old, states) for item in migration.comparisons]
    differences = [key for ours, theirs in zip(found, expected, strict=True) for key, _ in ours ^ theirs]
    return [*findings, Check.of(name, sorted(set(differences)))]


def _shapes(place: Place, states: States) -> set[tuple[str, object]]:
    return {(key, shape_of(value)) for key, value in states[place].items()}


def _misplaced(old: States, result: States, migration: Migration) -> Iterator[str]:
    def contents(value: object) -> object:
        return value.data if isinstance(value, Tensor) else type(value)

    dropped = set(migration.dropped)
    for place, state in old.items():
        expected = {migration.target(key): contents(value) for key, value in state.items() if key not in dropped}
        found = {key: contents(value) for key, value in result.get(place, {}).items()}
        wrong = (key for key in {**expected, **found} if expected.get(key) is not found.get(key))
        yield from (f"{key} in {name_of(place)}" for key in wrong)
