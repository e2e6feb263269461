"""Planning: turning a request into the steps that will run, and reporting all of its problems at once."""

import json
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from contextlib import suppress
from dataclasses import dataclass, replace
from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

from pydantic import RootModel, ValidationError

from modelops.base.bounds import check_bounds, load_json
from modelops.base.errors import InputError, NoMatchError, listed
from modelops.base.forms import noting, raise_all
from modelops.base.text import command, suggest
from modelops.checkpoint.checkpoint import UNKNOWN
from modelops.engine.calls import Call
from modelops.engine.catalogue import Catalogue
from modelops.engine.family import is_called
from modelops.engine.step import Params, Step

_LIKE, _NEEDS_LIKE = "like", "needs_like"
"""`--like` gives the order of the job's result. It goes to the last step that takes it, and earlier ones need none."""


@dataclass(frozen=True)
class Planned:
    step: Step
    params: Params
    optional: bool = False
    """Whether it is skipped, instead of failing, when it has nothing to do."""
    to: str | None = None
    """The layout of a declared family that its hop leads to."""

    def as_json(self) -> dict[str, Any]:
        params = _with_sets_sorted(self.params, self.params.model_dump(mode="json"))
        return {"step": self.step.name, "revision": self.step.revision, "params": params}


def _with_sets_sorted(value: Any, dumped: Any) -> Any:
    """Return `dumped`, the JSON form of `value`, with every set sorted.

    A set's order differs from process to process, and the job key must not.
    """
    value = value.root if isinstance(value, RootModel) else value
    if isinstance(dumped, dict) and isinstance(value, Mapping) and len(value) == len(dumped):
        return dict(zip(dumped, map(_with_sets_sorted, value.values(), dumped.values()), strict=True))
    if isinstance(dumped, dict):
        return {name: _with_sets_sorted(getattr(value, name, None), item) for name, item in dumped.items()}
    if not (isinstance(dumped, list) and isinstance(value, Collection) and len(value) == len(dumped)):
        return dumped
    items = list(map(_with_sets_sorted, value, dumped))
    if isinstance(value, Set):
        items.sort(key=lambda item: (item if isinstance(item, int) else 0, json.dumps(item, sort_keys=True)))
    return items


def flag_for(param: str) -> str:
    return "--" + param.replace("_", "-")


def param_for(word: str) -> str:
    return word.strip().removeprefix("--").replace("-", "_").lower()


def make_plan(
    catalogue: Catalogue,
    source: str,
    layout: str,
    to: str | None,
    calls: Sequence[Call],
    settings: Mapping[str, Any],
) -> tuple[Planned, ...]:
    """Plan the steps that convert `layout` to `to`, followed by the steps in `calls`.

    `settings` override parameters. A key is `step.param`, or `param` for the one step that has it.
    """
    route: Sequence[Step] = ()
    if to is not None or not calls:
        goal = _goal(catalogue, source, layout, to)
        if family := catalogue.family_of(layout):
            calls = (*family.route(layout, goal), *calls)
        else:
            route = catalogue.routes(layout)[goal]
    problems: list[InputError] = []
    chosen: list[tuple[Step, dict[str, Any], Call]] = [(step, {}, Call(step.name)) for step in route]
    current = route[-1].to if route else layout
    for call in calls:
        with noting(problems, call.where):
            step = catalogue.step(call.step)
            if current is not None and not (call.optional or step.works_on(current)):
                raise not_for_layout(step, source, current)
            # An edit such as rename-keys can turn an unknown checkpoint into anything, so the runner decides then.
            current = step.to or call.to or (None if current == UNKNOWN.name else current)
            current = None if call.optional and step.to else current
            chosen.append((step, {param_for(key): value for key, value in call.params.items()}, call))
    # If a step could not be found, its settings would only cause a second error about the same mistake.
    like: tuple[dict[str, Any], Any] | None = None
    for key, value in settings.items() if not problems else ():
        with noting(problems):
            owners, name = _owners(catalogue, key, chosen), param_for(key.rpartition(".")[2])
            if name == _LIKE:
                like = owners[-1], value
            else:
                for params in owners:
                    params[name] = value
    plan = []
    for step, params, call in chosen:
        late: dict[str, Any] = {}
        if like and like[0] is params:
            late, like = {_LIKE: like[1]}, None
        elif like and call.reverse and _NEEDS_LIKE in step.params.model_fields:
            late = {_NEEDS_LIKE: None}
        with noting(problems, call.where):
            plan.append(Planned(step, params_of(step, replace(call, params=params), late), call.optional, call.to))
    raise_all("the job cannot run", problems)
    return tuple(plan)


def params_of(step: Step, call: Call, late: Mapping[str, Any] | None = None) -> Params:
    """The parameters that a call runs with. The `late` ones hold in either direction, so they are not reversed."""
    if not call.reverse:
        return parse_params(step, {**call.params, **(late or {})})
    if step.reverse is None:
        raise InputError(f"{step.name} has no reverse.", "leave it out, or write a recipe for the way back.")
    params = step.reverse(parse_params(step, call.params))
    return parse_params(step, {**dict(params), **late}) if late else params


def not_for_layout(step: Step, source: str, layout: str) -> InputError:
    return NoMatchError(
        f"{step.name} works on {' or '.join(step.accepts)}, but {source} is {_layout_text(layout)}.",
        f"see what it holds with {command('inspect', source)}.",
    )


def parse_params(step: Step, values: Mapping[str, Any]) -> Params:
    fields = step.params.model_fields
    typed = dict(values)
    for key, value in values.items():
        check_bounds(value, name := f"{step.name}: {flag_for(key)}")
        if key in fields:
            typed[key] = _from_text(value, fields[key].annotation, name)
    try:
        params = step.params.model_validate(typed)
    except ValidationError as error:
        problems = [_param_problem(step, detail) for detail in error.errors()]
        raise InputError(listed(step.name, problems), f"see its flags with `modelops steps {step.name}`.") from None
    for key, value in params:
        check_bounds(value, f"{step.name}: {flag_for(key)}")
    return params


def _from_text(value: Any, annotation: Any, name: str) -> Any:
    """Parse a flag's text for a parameter that holds several values: either JSON, or a single value."""
    options = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)
    kinds = {get_origin(option) or option for option in options} - {NoneType}
    if not isinstance(value, str) or not kinds <= {list, tuple, set, frozenset, dict, Sequence, Mapping}:
        return value
    if value.lstrip().startswith(("[", "{")):
        with suppress(json.JSONDecodeError):
            return load_json(value, name)
    return [value]


def _param_problem(step: Step, detail: Mapping[str, Any]) -> str:
    reason = detail["msg"].removeprefix("Value error, ").rstrip(".")
    if not detail["loc"]:
        return f"{reason}."
    name = str(detail["loc"][0])
    if detail["type"] == "extra_forbidden" and len(detail["loc"]) == 1:
        return f"there is no parameter '{name}'; {suggest(name, step.params.model_fields)}"
    if detail["type"] == "missing":
        return f"{flag_for(name)} is required."
    return f"{flag_for(name)} {detail['input']!r:.200}: {reason[0].lower()}{reason[1:]}."


def _goal(catalogue: Catalogue, source: str, layout: str, to: str | None) -> str:
    routes = family.layouts if (family := catalogue.family_of(layout)) else catalogue.routes(layout)
    if layout not in (UNKNOWN.name, *catalogue.layouts):
        raise InputError(
            f"{source} is {layout}, which no loaded family has.", "give its family's latest file with --plugin."
        )
    if layout == UNKNOWN.name and len(routes) == 1:
        families = ", ".join(dict.fromkeys(known.family for known in catalogue.layouts.values()))
        raise InputError(
            f"{source} is not a checkpoint of a known family ({families}), so it has no layout to convert to.",
            f"see what it holds with {command('inspect', source)}; general steps work through --apply, "
            "and --plugin FILE.yaml loads a family of your own.",
        )
    if to is None:
        return catalogue.newest(layout)
    if goal := next((name for name in routes if is_called(name, to)), None):
        return goal
    choices = ", ".join(f"{name.partition(':')[2]} ({name})" for name in routes)
    raise InputError(
        f"{source} is {layout}, which cannot be converted to '{to}'.",
        f"the valid values of --to are {choices}.",
    )


def _owners(
    catalogue: Catalogue, key: str, chosen: Iterable[tuple[Step, dict[str, Any], Call]]
) -> list[dict[str, Any]]:
    """The parameters of each chosen step that the setting `key` is for."""
    step_name, _, word = key.rpartition(".")
    param, running = param_for(word), [(step, params) for step, params, _ in chosen]
    if step_name:
        wanted = catalogue.step(step_name)
        if owners := [params for step, params in running if step is wanted]:
            return owners
        raise InputError(f"'{key}' is for the step {wanted.name}, which will not run.", _how_to_choose(wanted))
    matching = [(step, params) for step, params in running if param in step.params.model_fields]
    if len(names := {step.name for step, _ in matching}) > 1:
        raise InputError(
            f"{flag_for(param)} could be for {' or '.join(sorted(names))}.", f"say which with --set STEP.{param}=VALUE."
        )
    if matching:
        return [params for _, params in matching]
    if (namesake := catalogue.steps.get(flag_for(param)[2:])) and namesake.to is None:
        raise InputError(
            f"no step that will run takes {flag_for(param)}.", f"for the step, use --apply {namesake.name}."
        )
    for step in catalogue.steps.values():
        if param in step.params.model_fields:
            raise InputError(
                f"{flag_for(param)} is for the step {step.name}, which will not run.", _how_to_choose(step)
            )
    flags = [flag_for(name) for step, _ in running for name in step.params.model_fields]
    hint = suggest(flag_for(param), flags) if flags else "see `modelops transform --help`."
    raise InputError(f"there is no option {flag_for(param)}.", hint)


def _how_to_choose(step: Step) -> str:
    if step.to is None:
        return f"add --apply {step.name}, or leave the setting out."
    return f"it runs only when {' or '.join(step.accepts)} is converted to {step.to}."


def _layout_text(layout: str) -> str:
    return "of no known layout" if layout == UNKNOWN.name else layout
