"""Recipes: steps with their parameters, in a YAML file."""

import os
from dataclasses import dataclass
from typing import Any

from modelops.base import limits
from modelops.base.errors import InputError
from modelops.base.text import decode_text, suggest
from modelops.base.yaml_text import YamlMap, load_yaml
from modelops.engine.catalogue import Catalogue
from modelops.engine.gates import Requirement
from modelops.engine.plan import Call, param_for, raise_all
from modelops.engine.step import Step
from modelops.jobs.plugins.installed import catalogue
from modelops.jobs.plugins.recipe_values import value_for
from modelops.storage.fence import NO_FENCE
from modelops.storage.locate import locate

FORMAT = 1
_EXAMPLE = "write it as `steps: [{step: cast, with: {dtype: float16}}]`."


@dataclass(frozen=True)
class Recipe:
    to: str | None = None
    calls: tuple[Call, ...] = ()
    requirements: tuple[Requirement, ...] = ()
    text: str | None = None
    """The recipe as the user wrote it, which is stored with the version."""


def read_recipe(path: str | os.PathLike[str], known: Catalogue | None = None) -> Recipe:
    location = locate(os.fspath(path), NO_FENCE)
    name, raw = str(location), location.read_bytes(limits.MAX_SIDECAR_BYTES)
    document = load_yaml(raw, name, as_typed=True)
    if not isinstance(document, YamlMap):
        raise InputError(f"{name} is not a recipe: it has no `steps:` key.", _EXAMPLE)
    problems: list[InputError] = []
    body = document.with_known_keys(("format", "to", "steps", "require"), problems)
    if body.parsed("format", FORMAT) != FORMAT:
        raise InputError(
            f"{body.where('format')}: this modelops reads recipes of format {FORMAT}.", "upgrade modelops."
        )
    recipe = recipe_in(body, problems, decode_text(raw, name), known)
    if not problems and recipe.to is None and not recipe.calls:
        problems.append(InputError(f"{name} has no steps.", _EXAMPLE))
    raise_all(f"{name} is not a valid recipe", problems)
    return recipe


def recipe_in(
    body: YamlMap, problems: list[InputError], text: str | None = None, known: Catalogue | None = None
) -> Recipe:
    """What a mapping's `to`, `steps` and `require` ask for. Faults are added to `problems`."""
    to = body.get("to")
    if to is not None and not isinstance(to, str):
        problems.append(InputError(f"{body.where('to')}: `to` is the name of a layout, such as v2."))
    elif to is not None and to.strip().lower() not in (layouts := _layout_names()):
        problems.append(InputError(f"{body.where('to')}: there is no layout named '{to}'.", suggest(to, layouts)))
    calls, requirements = [], []
    for index, item in enumerate(_as_list(body.get("steps"))):
        try:
            if call := _call(item, body.where("steps", index), problems, known or catalogue()):
                calls.append(call)
        except InputError as error:
            problems.append(error)
    for index, item in enumerate(_as_list(body.get("require"))):
        try:
            requirements.append(Requirement.parse(str(item)))
        except InputError as error:
            problems.append(InputError(f"{body.where('require', index)}: {error.message}", error.hint))
    return Recipe(to, tuple(calls), tuple(requirements), text)


def _layout_names() -> list[str]:
    """Every layout's name, both with and without its family, since `to` accepts either."""
    return [name for layout in catalogue().layouts for name in (layout, layout.rpartition(":")[2])]


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _call(item: Any, where: str, problems: list[InputError], known: Catalogue) -> Call | None:
    params, optional = None, False
    if isinstance(item, YamlMap):
        earlier = len(problems)
        entry = item.with_known_keys(("step", "with", "optional"), problems)
        item, params, where = entry.get("step"), entry.get("with"), entry.where("step")
        if item is None and len(problems) > earlier:
            return None  # the misspelt key has been reported
        if params is not None and not isinstance(params, YamlMap):
            raise InputError(f"{entry.where('with')}: `with` maps parameters to their values.", _EXAMPLE)
        if not isinstance(optional := entry.parsed("optional", False), bool):
            raise InputError(f"{entry.where('optional')}: `optional` is true or false.")
    if not isinstance(item, str):
        raise InputError(f"{where}: each item of `steps` needs the name of a step.", _EXAMPLE)
    try:
        step = known.step(item)
    except InputError as error:
        raise InputError(f"{where}: {error.message}", error.hint) from None
    return Call(step.name, _values(step, params, problems) if params else {}, where, optional)


def _values(step: Step, params: YamlMap, problems: list[InputError]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in params.items():
        name, fields = param_for(str(key)), step.params.model_fields
        if name not in fields:
            problems.append(
                InputError(f"{params.where(key)}: {step.name} has no parameter '{key}'.", suggest(name, fields))
            )
            continue
        if name in values:
            problems.append(InputError(f"{params.where(key)}: '{name}' is given twice."))
        values[name] = value_for(fields[name].annotation, value)
    return values
