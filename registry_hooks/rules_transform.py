"""Reading what a rule says about its transform: the steps, their code, the other parents and the checks."""

import os
import re
from dataclasses import replace
from pathlib import Path

from modelops.base.errors import InputError
from modelops.jobs.for_hooks import (
    FUNCTION_FORM,
    UNKNOWN,
    Catalogue,
    OutputFormat,
    OwnSteps,
    Recipe,
    Request,
    Validation,
    check_alias,
    check_model_name,
    class_patterns,
    make_plan,
    output_format_of,
    parents_in,
    parse_params,
    read_recipe,
    recipe_in,
)
from registry_hooks.rules import VERSION, Rule
from registry_hooks.rules_reader import Reader

TRANSFORM_KEYS = (
    *("to", "steps", "recipe", "plugins", "base", "into", "destination", "alias", "drop_unknown", "keep_classes"),
    *("as", "max_shard_size", "require", "fits", "eval", "eval_part", "drift", "samples"),
)


def with_transform(rule: Rule, entry: Reader) -> Rule:
    base, into, own_steps = entry.get("base", str), entry.get("into", str), _own_steps(entry)
    # A rule's `layout` describes the version that triggers it, so it says nothing about another base.
    layout = rule.layout if base is None else None
    recipe = Recipe() if own_steps is None else _recipe(entry, layout, own_steps.catalogue)
    rule = replace(
        rule,
        action=recipe,
        base=base,
        into=into,
        fits=entry.get("fits", str),
        own_steps=own_steps or OwnSteps(),
        drop_unknown=bool(entry.get("drop_unknown", bool)),
        keep_classes=_keep_classes(entry),
        output_format=_repack(entry),
        destination=entry.get("destination", str, _check_destination) or "{model}",
        alias=entry.get("alias", str, check_alias),
        validation=_validation(entry, recipe, layout),
    )
    if not entry.problems:
        _check_parents(entry, rule, recipe)
    return rule


def _check_parents(entry: Reader, rule: Rule, recipe: Recipe) -> None:
    params = [parse_params(rule.own_steps.catalogue.step(call.step), call.params) for call in recipe.calls]
    refs = [*(parent.ref for parent in parents_in(params)), *filter(None, [rule.into])]
    if rule.base in (None, VERSION):
        if VERSION in refs:
            entry.complain(None, f"{VERSION} is this rule's base already.", "name what it is to transform with `base`.")
    elif VERSION not in refs:
        hint = f'give it to a step or to `into` as "{VERSION}", in quotes.'
        entry.complain("base", "with this base, the rule does not use the version that wakes it.", hint)
    elif "destination" not in entry.values:
        entry.complain("base", "a rule with a base must say which model gets its results.", "add `destination`.")


def _own_steps(entry: Reader) -> OwnSteps | None:
    given = entry.values.get("plugins", [])
    with entry.about("plugins"):
        return OwnSteps.load([_code_path(entry, file) for file in (given if isinstance(given, list) else [given])])
    return None


def _code_path(entry: Reader, file: object) -> Path:
    if not isinstance(file, str):
        raise InputError(f"{file!r} is not the name of a file.")
    if not (path := Path(os.path.normpath(entry.folder / os.path.expanduser(file)))).is_relative_to(
        os.path.normpath(entry.folder)
    ):
        raise InputError(f"a rule runs only code from the rules file's folder, not {file}.", "copy it there.")
    return path


def _keep_classes(entry: Reader) -> tuple[str, ...]:
    given = entry.values.get("keep_classes", [])
    with entry.about("keep_classes"):
        return class_patterns(given if isinstance(given, list) else [given])
    return ()


def _check_destination(name: str) -> None:
    check_model_name(name)
    if re.search("[{}]", name.replace("{model}", "")):
        raise InputError(f"'{name}' has an unknown placeholder.", "the only one is {model}, the source's name.")


def _recipe(entry: Reader, layout: str | None, steps: Catalogue) -> Recipe:
    known = len(entry.problems)
    recipe = recipe_in(entry.values, entry.problems, None, steps)
    if "with" in entry.values:
        entry.complain("with", "here `with` is for an export.", "a step's `with` goes beside its `step`, in `steps`.")
    if (file := entry.get("recipe", str)) is not None:
        with entry.about("recipe"):
            stored = read_recipe(entry.folder / os.path.expanduser(file), steps)
            if recipe.calls or (recipe.to and stored.to):
                raise InputError("both the rule and its recipe say what to do.", "keep the steps in one place.")
            requirements = (*stored.requirements, *recipe.requirements)
            recipe = replace(stored, to=recipe.to or stored.to, requirements=requirements)
    has_other_work = any(key in entry.values for key in ("as", "max_shard_size", "into", "fits")) or _names_a_function(
        entry
    )
    if len(entry.problems) == known and (recipe.to or recipe.calls or not has_other_work):
        with entry.about(next((key for key in ("to", "steps", "recipe") if key in entry.values), None)):
            _check_plan(recipe, layout, steps)
    return recipe


def _repack(entry: Reader) -> OutputFormat:
    size = entry.values.parsed("max_shard_size")
    size = size if type(size) is int else entry.get("max_shard_size", str)
    with entry.about("as" if size is None else "max_shard_size"):
        return Request(output_format=output_format_of(entry.get("as", str), size)).output_format
    return OutputFormat()


def _names_a_function(entry: Reader) -> bool:
    return FUNCTION_FORM.fullmatch(str(entry.values.get("eval")).strip()) is not None


def _check_plan(recipe: Recipe, layout: str | None, steps: Catalogue) -> None:
    if recipe.to is None and not recipe.calls:
        raise InputError("this rule does nothing.", "give it `to`, `steps`, `recipe`, `as`, `eval` or `export`.")
    if layout is not None:
        make_plan(steps, "the rule's source", layout, recipe.to, recipe.calls, {})
        return
    for call in recipe.calls:
        try:
            parse_params(steps.step(call.step), call.params)
        except InputError as error:
            raise InputError(f"{call.where}: {error.message}", error.hint) from None


def _validation(entry: Reader, recipe: Recipe, layout: str | None) -> Validation:
    manifest, part = entry.get("eval", str), entry.get("eval_part", str)
    drift, samples = bool(entry.get("drift", bool)), entry.get("samples", int)
    with entry.about(next((key for key in ("eval", "eval_part", "samples") if key in entry.values), None)):
        path = None if manifest is None else entry.folder / os.path.expanduser(manifest)
        validation = Validation.of(
            _code_path(entry, manifest) if _names_a_function(entry) else path, part, drift, samples, recipe.requirements
        )
        if layout not in (None, UNKNOWN.name):
            validation.require_possible(str(layout))
        return validation
    return Validation()
