"""`modelops suggest`: the recipe that takes one checkpoint's keys to another's."""

import os
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from modelops.base.arguments import checked_arguments
from modelops.base.errors import InputError
from modelops.base.text import command, counted, some
from modelops.checkpoint.findings import Check, checks_in, notes_in, require_passed
from modelops.checkpoint.places import keys_of, name_of
from modelops.jobs.source.resolve import RefLike
from modelops.jobs.source.source import Source, open_source
from modelops.jobs.suggested_recipe import SuggestedRule, prove, recipe_text, rules_for
from modelops.jobs.write.output import local_output
from modelops.jobs.write.replacing import require_replaceable_files
from modelops.pairing.keys import Doubt, Pair
from modelops.pairing.migration import Comparison, Migration, States, find_migration
from modelops.registry.client.store import Store
from modelops.storage.local import LocalLocation
from modelops.storage.publish import staged_for
from modelops.tensors.tensor import Tensor


@dataclass(frozen=True, kw_only=True)
class Suggestion:
    """The result of `suggest`: the recipe, the evidence for its rules, and the keys that remain in doubt."""

    status: Literal["complete", "incomplete", "unchanged"]
    """Whether the recipe gives all the new keys, leaves some in doubt, or is not needed."""
    old: str
    new: str
    recipe: str | None
    """The recipe's YAML text, or None if there is no rule to write."""
    output: Path | None
    """The file that the recipe was written to, or None."""
    rules: Sequence[SuggestedRule]
    kept: int
    """How many keys keep their names."""
    renamed: Sequence[Pair]
    dropped: Sequence[str]
    doubts: Sequence[Doubt]
    checks: Sequence[Check]
    warnings: Sequence[str]


@checked_arguments
def suggest(
    old: RefLike,
    new: RefLike,
    *,
    output: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    file: str | None = None,
    new_file: str | None = None,
    tracking_uri: str | None = None,
) -> Suggestion:
    """Work out the `drop-keys` and `rename-keys` rules that give `old` the keys of `new`, and try them in memory.

    Only what is certain becomes a rule. The rest is returned as `doubts`, with the status `incomplete`.

    Args:
        old: The checkpoint to migrate, such as `net@v4` or a path.
        new: A checkpoint of the new code, with the same values or freshly initialised.
        output: Where to write the recipe. Nothing is written if there is no rule.
        overwrite: Replace `output` if it exists.
        file: Which checkpoint to take, if `old` is a folder of several.
        new_file: Which checkpoint to take, if `new` is a folder of several.
        tracking_uri: The MLflow store, for refs that name a version or a run.

    Raises:
        InputError: A checkpoint cannot be read or has no state dict, or `output` exists.
        CheckError: A file is damaged, or `transform` would refuse the recipe's result.
        StoreError: The registry or the storage failed.
    """
    path, store = None if output is None else local_output(output), Store.at(tracking_uri)
    with (
        open_source(store, old, file, drop_unknown=True, purpose="use") as source,
        open_source(store, new, new_file, drop_unknown=True, purpose="use") as target,
    ):
        if path is not None:
            require_replaceable_files([path], overwrite, [source, target])
        before, after = _weights_of(source), _weights_of(target)
        may_be_ordered = not any("safetensors" in side.container.format for side in (source, target))
        migration = find_migration(before, after, may_be_ordered)
        rules = rules_for(migration, before)
        warnings = list(_warnings(source, migration, before, after))
        text = recipe_text(source.label, target.label, rules, migration.doubts, warnings) if rules else None
        checks = checks_in(findings := prove(text, source, migration, after))
        require_passed(checks, f"the rules found for {source.label} do not pass", "nothing was written.")
        warnings = [*notes_in(findings, warnings=True), *warnings]

    if path is not None and text is not None:
        _write(path, text, overwrite)
    elif path is not None and path.exists():
        warnings.append(f"There is no rule to write, so {path} still holds what it held before.")
    renamed = [pair for pair in migration.pairs.values() if pair.old != pair.new]
    return Suggestion(
        status="incomplete" if migration.doubts else "complete" if rules else "unchanged",
        old=source.label,
        new=target.label,
        recipe=text,
        output=path if text else None,
        rules=rules,
        kept=len(migration.pairs) - len(renamed),
        renamed=renamed,
        dropped=migration.dropped,
        doubts=migration.doubts,
        checks=checks,
        warnings=warnings,
    )


def _weights_of(source: Source) -> States:
    if networks := source.checkpoint.anatomy.networks:
        return {place: network.state for place, network in networks.items()}
    if not source.checkpoint.layout.weights:
        raise InputError(f"{source.label} is {source.layout}, which has no state dict.", "convert it first, with --to.")
    raise InputError(
        f"{source.label} has no state dict.", f"see what it holds with {command('inspect', source.label)}."
    )


def _write(path: Path, text: str, overwrite: bool) -> None:
    with staged_for(path.parent, inside=True) as staged:
        LocalLocation(staged.path / path.name).write_bytes(text.encode())
        staged.add_to_target([path.name], lambda: [path.name] if overwrite else [])


def _warnings(source: Source, migration: Migration, old: States, new: States) -> Iterator[str]:
    if by_shape := [pair for pair in migration.pairs.values() if pair.evidence == "shape"]:
        examples = some((f"{pair.old} -> {pair.new}" for pair in by_shape), 3)
        yield f"Only their shapes pair {counted(len(by_shape), 'key')}. Check that no layer was replaced: {examples}."
    for item in migration.comparisons:
        yield from _comparison_warnings(item, old, new)
        if keys_of(item.old) != keys_of(item.new) and min(len(old), len(new)) > 1:
            yield f"{name_of(item.old)} was compared with {name_of(item.new)}. A recipe does not rename entries."
        if _is_reordered(item, new) and source.checkpoint.anatomy.optimizers:
            yield (
                "The new model declares its weights in another order, so the optimizer state would be misaligned. "
                "To make it follow, add --apply remap --like with the new checkpoint."
            )
    if migration.untouched:
        yield f"These state dicts have no counterpart, and stay as they are: {some(map(name_of, migration.untouched))}."


def _comparison_warnings(item: Comparison, old: States, new: States) -> Iterator[str]:
    ours, theirs, pairs = old[item.old], new[item.new], item.pairing.pairs
    if overruled := [pair for pair in pairs if pair.evidence == "values" and pair.old != pair.new and pair.new in ours]:
        examples = some((f"{pair.old} -> {pair.new}" for pair in overruled), 3)
        yield (
            f"Equal values give {counted(len(overruled), 'key')} a name that another had: {examples}. "
            "That is wrong if both models are untrained and have one seed."
        )
    if item.pairing.unequal:
        yield f"The new model has the old values, apart from {some(item.pairing.unequal, 3)}."
    tensors = [(ours[pair.old], theirs[pair.new]) for pair in pairs]
    types = Counter(
        f"{first.dtype} for {second.dtype}"
        for first, second in tensors
        if isinstance(first, Tensor) and isinstance(second, Tensor) and first.dtype != second.dtype
    )
    if types:
        listed = some(f"{change} in {counted(count, 'key')}" for change, count in types.items())
        yield f"The recipe changes no types, so its result has {listed}. For floats, add --apply cast."


def _is_reordered(item: Comparison, new: States) -> bool:
    targets = [pair.new for pair in item.pairing.pairs]
    paired = set(targets)
    return item.pairing.is_ordered and targets != [key for key in new[item.new] if key in paired]
