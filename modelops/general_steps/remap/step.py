"""The step `remap`."""

import glob
import re
from collections import OrderedDict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, model_validator

from modelops.base.errors import InputError
from modelops.base.forms import several
from modelops.base.text import counted, some
from modelops.checkpoint import state_dicts
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.findings import Check, Finding, Headline, Metric, Note, StreamCheck, Watcher
from modelops.checkpoint.places import Place, pattern_for
from modelops.checkpoint.tree import key_text, like
from modelops.engine.parent_parameters import Parent
from modelops.engine.step import Effects, Params, step
from modelops.general_steps.following import Change, followed, plain_networks, with_following
from modelops.general_steps.remap.applying import Work, apply_rules
from modelops.general_steps.remap.drafts import Draft, Maker
from modelops.general_steps.remap.order import keep_order_of_traded_names, refuse_to_guess, take_order
from modelops.general_steps.remap.rule import Rule
from modelops.general_steps.remap.templates import Matcher
from modelops.tensors.tensor import Tensor

_Pair = tuple[str, Tensor, Tensor]
_RESTORED = "--reverse restores the keys, shapes and order."
"""Lineage records hold this note, and later jobs look for it there."""


class Remap(Params):
    rules: Annotated[tuple[Rule, ...], BeforeValidator(several)] = Field(
        (), description="The rules: in a recipe, or here as JSON."
    )
    like: Parent | None = Field(None, description="A checkpoint whose keys, shapes and order the result must have.")
    untrained: Annotated[tuple[str, ...], BeforeValidator(several)] = Field(
        (), description="Key templates of the buffers and frozen weights, which no optimizer holds. Repeatable."
    )
    slots: Literal["declared", "sorted"] | None = Field(
        None, description="The order in which the optimizer's groups list their parameters, if both fit."
    )
    was_like: str | None = Field(None, description="A version of the old code, which is the `like` of the reverse.")
    needs_like: Literal["always", "optimizer", "never"] | None = Field(
        None, description="When to refuse to run without --like. --reverse sets this."
    )

    @model_validator(mode="after")
    def _has_work(self) -> "Remap":
        if not (self.rules or self.like or self.needs_like):
            raise ValueError("it needs `rules`, or `like` for a change of order alone")
        for text in self.untrained:
            Matcher.of(text)
        return self


def _reverse(params: Remap) -> Remap:
    rules = tuple(rule.reverse() for rule in reversed(params.rules))
    like, need = Parent(params.was_like) if params.was_like else None, "always" if params.like else "optimizer"
    return params.model_copy(update={"rules": rules, "like": like, "was_like": None, "needs_like": need})


def _worked_out(checkpoint: Checkpoint, params: Remap) -> tuple[dict[Place, Work], list[str]]:
    if params.needs_like == "always" and not params.like:
        raise InputError(
            "the recipe's `like` names the new code, so its reverse cannot know the old order.",
            "add --like with a checkpoint of the old code.",
        )
    works = {place: Work.of(network) for place, network in plain_networks(checkpoint).items()}
    examples = apply_rules(params.rules, works)
    keep_order_of_traded_names(checkpoint, works)
    if params.like:
        take_order(checkpoint, works, params.like)
    elif params.needs_like == "optimizer" and any(work.has_placed_keys for work in works.values()):
        refuse_to_guess(checkpoint, "the rules do not say in which order the old code declares what they move")
    return works, examples


def _effects(checkpoint: Checkpoint, params: Remap) -> Effects:
    found: dict[str, set[str]] = {"renames": set(), "changes": set(), "drops": set(), "adds": set()}
    for place, work in _worked_out(checkpoint, params)[0].items():
        old, new = work.network.state, work.state
        made = [key for key, draft in new.items() if draft.key is None]
        moved = {draft.key: key for key, draft in new.items() if draft.key not in (None, key)}
        used = {source for draft in new.values() for source in draft.sources}
        # The ledger follows only tensors. Any other value is dropped under one name and added under another.
        values = [key for pair in moved.items() if new[pair[1]].dtype is None for key in pair]
        remade = [source for key in made for source in new[key].sources]
        keys = {
            "renames": [*moved, *remade],
            "changes": [*made, *values],
            "drops": [*(old.keys() - used), *remade, *values],
            "adds": [*made, *values],
        }
        start = f"{pattern_for(place)}/" if place else ""
        for action, names in keys.items():
            paths = {start + re.sub(r"[0-9]+", "*", glob.escape(key_text(key))) for key in names}
            found[action] |= paths | {f"{path}/*" for path in paths if len(work.network.tensors) < len(old)}
    return with_following(checkpoint, Effects(**{action: tuple(paths) for action, paths in found.items()}))


def _remap(checkpoint: Checkpoint, params: Remap) -> Checkpoint:
    """Rename, split, join, stack, permute and resize weights by rules.

    Rules run in order, each on the result of the one before, and keys that none matches are kept. EMA copies and
    optimizer state follow. With --reverse the rules run backwards. See docs/reference/remap.md for the notation.
    """
    works, examples = _worked_out(checkpoint, params)
    maker = Maker()
    changes = {place: _change(work, maker) for place, work in works.items()}
    for work in works.values():
        _require_ties_to_hold(work)
    untrained = list(map(Matcher.of, params.untrained))
    result = followed(checkpoint, changes, lambda key: any(each.readings(key) for each in untrained), params.slots)
    verb = "Remapped back" if params.needs_like else "Remapped"
    return result.with_findings(
        Headline(f"{verb} by {counted(len(params.rules), 'rule')}" if params.rules else "Reordered the keys"),
        *map(Note, examples),
        *([] if params.needs_like else [Note(_way_back(checkpoint, works, changes, params))]),
        Metric("elements.discarded", sum(count for work in works.values() for _, count in work.discarded)),
        Metric("elements.filled", sum(count for work in works.values() for _, count in work.filled)),
        *_claims(works.values(), maker),
    )


remap = replace(step("remap", revision=1, effects=_effects)(_remap), reverse=_reverse)


def _change(work: Work, maker: Maker) -> Change:
    old, drafts = work.network.state, work.state
    state = like(old, {key: maker.make(draft, old) for key, draft in drafts.items()})
    if isinstance(getattr(old, "_metadata", None), Mapping):
        vars(state)["_metadata"] = _module_versions(old, drafts)
    sources = {key: draft.sources for key, draft in drafts.items()}
    return Change(state, sources, lambda key, tensors, zero_fill: maker.make(drafts[key], tensors, zero_fill))


def _module_versions(old: Any, drafts: Mapping[str, Draft]) -> OrderedDict[str, Any]:
    """The new `_metadata`, in which each module has the entry of the module that its first tensor came from."""
    heirs = {draft.sources[0]: key for key, draft in reversed(list(drafts.items())) if draft.sources}
    renamed: Any = state_dicts.rename_keys(old, lambda key: heirs.get(key) if key in old else key)
    versions: OrderedDict[str, Any] = renamed._metadata
    for key, draft in drafts.items():
        if draft.sources and (entry := old._metadata.get(draft.sources[0].rpartition(".")[0])) is not None:
            versions.setdefault(key.rpartition(".")[0], entry)
    return versions


def _require_ties_to_hold(work: Work) -> None:
    network, tensors = work.network, work.network.tensors
    results: dict[str, list[Draft]] = {}
    for draft in work.state.values():
        for source in draft.sources if not draft.copy else ():
            results.setdefault(source, []).append(draft)
    changed = {key for key, drafts in results.items() if any(draft.key is None for draft in drafts)}
    groups = [[key for key in twins if key in tensors and key in results] for twins in network.ties(changed)]
    merged, maker = {**tensors, **{key: tensors[twins[0]] for twins in groups for key in twins}}, Maker()
    for twins in groups:
        made = [[maker.make(draft, merged) for draft in results[key]] for key in twins]
        if len({frozenset((tensor.data, tensor.shape) for tensor in each) for each in made}) > 1:
            raise InputError(
                f"{some(twins)} are tied, but the rules do not change their axes alike.",
                "give them the same change, for example with `for`, or drop one of them first.",
            )


def _way_back(
    checkpoint: Checkpoint, works: Mapping[Place, Work], changes: Mapping[Place, Change], params: Remap
) -> str:
    """Try the reverse on the result's keys and shapes, and say how it would end."""
    back = {place: Work.of(replace(work.network, state=changes[place].state)) for place, work in works.items()}
    try:
        apply_rules([replace(rule, where="").reverse() for rule in reversed(params.rules)], back)
    except InputError as error:
        return f"--reverse would be refused: {' '.join(error.message.split()):.400}"
    keep_order_of_traded_names(checkpoint, back)
    pairs = [(Work.of(work.network).state, back[place].state) for place, work in works.items()]
    for old, new in pairs:
        if lost := [
            key for key in {**old, **new} if key not in old or key not in new or old[key].shape != new[key].shape
        ]:
            return f"--reverse would not restore the keys and shapes: it differs in {some(lost)}."
    if params.like or any(list(old) != list(new) for old, new in pairs):
        return "--reverse restores the keys and shapes, but their order only with --like."
    return _RESTORED


def promise_the_order(notes: Collection[str]) -> bool:
    """Whether a job's notes say of each of its remaps that the reverse restores the order of the keys."""
    return {note for note in notes if note.startswith("--reverse ")} == {_RESTORED}


def _claims(works: Collection[Work], maker: Maker) -> Iterator[Finding]:
    """The checks that what the rules leave out holds nothing of its own."""

    def made(work: Work, key: str, found: Draft, expected: Draft) -> _Pair:
        return key, maker.make(found, work.network.state), maker.make(expected, work.network.state)

    if fills := [made(work, *claim) for work in works for claim in work.fills]:
        hint = "Going back discards what was learnt there."
        yield _equality("what was filled has not been trained", fills, "no longer holds its fill", hint, "filled")
    if copies := [made(work, *claim) for work in works for claim in work.copies]:
        hint = "Axes of the same names are copies. If they are not meant to be, name them differently."
        yield _equality("the copies are equal", copies, "differs from its copy", hint)


def _equality(name: str, pairs: Sequence[_Pair], fault: str, hint: str, id: str | None = None) -> StreamCheck:
    def verdict() -> Check:
        return Check.of(name, [f"{key} {fault}" for key, a, b in pairs if not a.equals(b)], id=id, hint=hint)

    return StreamCheck(name, lambda tensors: Watcher(verdict))
