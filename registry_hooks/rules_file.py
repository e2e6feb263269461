"""Reading the rules file. Every problem is reported at once, with its line."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

from modelops.core.errors import InputError
from modelops.pipeline.for_hooks import (
    MAX_SIDECAR_BYTES,
    OWN_PREFIX,
    UNKNOWN,
    LocalLocation,
    Recipe,
    Repack,
    Request,
    Validation,
    YamlMap,
    catalogue,
    check_alias,
    check_model_name,
    class_patterns,
    load_yaml,
    make_plan,
    parse_params,
    raise_all,
    read_recipe,
    recipe_in,
    repack_of,
    suggest,
)
from registry_hooks.events import KINDS, Kind
from registry_hooks.exports import export_of
from registry_hooks.rules import ExportAction, Rule, Rules

FORMAT = 1
_EXAMPLE = 'write it as `rules: [{name: migrate, model: "jasper*", layout: "jasper:v1", to: v2}]`.'
_EVENT_HINT = "write `event: version`, `event: {alias: champion}` or `event: {tag: reviewed}`."
_SHARED_KEYS = ("name", "model", "layout", "tags", "event", "file")
_EXPORT_KEYS = ("export", "with")
_TRANSFORM_KEYS = (
    "to",
    "steps",
    "recipe",
    "destination",
    "alias",
    "drop_unknown",
    "keep_classes",
    "as",
    "max_shard_size",
)
_CHECK_KEYS = ("require", "eval", "eval_part", "drift", "samples")
_TYPE_NAMES = {str: "text", bool: "true or false", int: "a whole number", YamlMap: "a mapping"}

T = TypeVar("T")


def read_rules(path: str | os.PathLike[str]) -> Rules:
    location = LocalLocation(Path(path))
    if not os.path.lexists(location.path):
        raise InputError(f"the rules file {location} does not exist.", "name it with --rules FILE.")
    document = load_yaml(location.read_bytes(MAX_SIDECAR_BYTES), str(location))
    if not isinstance(document, YamlMap):
        raise InputError(f"{location}, line 1: this is not a rules file: it has no `rules:` key.", _EXAMPLE)
    folder, problems = location.path.absolute().parent, list[InputError]()
    body = _Reader.of(document, ("format", "rules", "allow_sources"), folder, problems)
    if body.values.get("format", FORMAT) != FORMAT:
        raise InputError(f"{body.values.where('format')}: this modelops reads rules of format {FORMAT}.", "upgrade it.")
    items = body.values.get("rules")
    if not isinstance(items, list) or not items or not all(isinstance(item, YamlMap) for item in items):
        body.complain("rules", "`rules` must be a list of one or more rules.", _EXAMPLE)
        items = []
    rules: dict[str, Rule] = {}
    for item in items:
        entry = _Reader.of(item, (*_SHARED_KEYS, *_EXPORT_KEYS, *_TRANSFORM_KEYS, *_CHECK_KEYS), folder, problems)
        rule = _rule(entry)
        if rule.name and rule.name.lower() in map(str.lower, rules):
            entry.complain("name", f"two rules are named '{rule.name}'.", "rename one of them.")
        rules[rule.name] = rule
    allowed = _allowed_sources(body)
    raise_all(f"{location} is not a valid rules file", problems)
    return Rules(rules, allowed)


@dataclass(frozen=True)
class _Reader:
    """One mapping of the file. A faulty value is added to `problems`, and read as None."""

    values: YamlMap
    folder: Path
    problems: list[InputError]

    @classmethod
    def of(cls, values: YamlMap, known: tuple[str, ...], folder: Path, problems: list[InputError]) -> "_Reader":
        for key in [key for key in values if key is True or key == "on"]:
            message = "there is no key `on`, which YAML reads as true when it is bare. A rule's trigger is `event`."
            problems.append(InputError(f"{values.where(key)}: {message}", _EVENT_HINT))
            del values[key]
        return cls(values.with_known_keys(known, problems), folder, problems)

    def complain(self, key: str | None, message: str, hint: str | None = None) -> None:
        self.problems.append(InputError(f"{self.values.where(key)}: {message}", hint))

    @contextmanager
    def about(self, key: str | None) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            if error.message.startswith(f"{self.values.file}, line"):
                self.problems.append(error)
            else:
                self.complain(key, error.message, error.hint)

    def get(self, key: str, kind: type[T], check: Callable[[T], object] = lambda value: None) -> T | None:
        if key not in self.values:
            return None
        with self.about(key):
            value = self.values[key]
            if value in (None, ""):
                raise InputError(f"`{key}` is empty.", "give it a value, or leave it out.")
            if type(value) is not kind:
                raise InputError(f"`{key}` must be {_TYPE_NAMES[kind]}.", "put it in quotes." if kind is str else None)
            check(value)
            return value
        return None


def _rule(entry: _Reader) -> Rule:
    for key in ("name", "model"):
        if key not in entry.values:
            entry.complain(None, f"this rule has no `{key}`.", _EXAMPLE)
    layout = entry.get("layout", str, _check_layout)
    layout = layout and layout.strip().lower()
    event, subject = _event(entry)
    action = _export(entry) if "export" in entry.values else _recipe(entry, layout)
    return Rule(
        name=entry.get("name", str, _check_name) or "",
        model=entry.get("model", str) or "",
        layout=layout,
        tags=_tags(entry),
        event=event,
        subject=subject,
        action=action,
        file=entry.get("file", str),
        drop_unknown=bool(entry.get("drop_unknown", bool)),
        keep_classes=_keep_classes(entry),
        repack=_repack(entry),
        destination=entry.get("destination", str, _check_destination) or "{model}",
        alias=entry.get("alias", str, check_alias),
        validation=_validation(entry, action, layout) if isinstance(action, Recipe) else Validation(),
    )


def _keep_classes(entry: _Reader) -> tuple[str, ...]:
    given = entry.values.get("keep_classes", [])
    with entry.about("keep_classes"):
        return class_patterns(given if isinstance(given, list) else [given])
    return ()


def _check_name(name: str) -> None:
    if not re.fullmatch(r"\w[\w.\-]{0,99}", name, re.ASCII):
        raise InputError(f"'{name}' cannot be a rule's name.", "use up to 100 letters, digits, dots, _ and -.")


def _check_layout(layout: str) -> None:
    if layout.strip().lower() not in (known := [*catalogue().layouts, UNKNOWN.name]):
        raise InputError(f"there is no layout '{layout}'.", suggest(layout, known))


def _check_destination(name: str) -> None:
    check_model_name(name)
    if re.search("[{}]", name.replace("{model}", "")):
        raise InputError(f"'{name}' has an unknown placeholder.", "the only one is {model}, the source's name.")


def _event(entry: _Reader) -> tuple[Kind, str | None]:
    value, subject = entry.values.get("event", "version"), None
    if isinstance(value, YamlMap) and len(value) == 1:
        [(value, subject)] = value.items()
        subject = subject or ""  # an empty name must not come to mean any
    word = str(value).strip().lower()
    kind = next((kind for name, kind in KINDS.items() if word in (name, kind)), None)
    if kind is None or not (subject is None or (kind != "version" and isinstance(subject, str) and subject)):
        entry.complain("event", "this is not an event.", _EVENT_HINT)
    elif subject is not None:
        with entry.about("event"):
            if kind == "alias":
                check_alias(subject)
            elif subject.startswith(OWN_PREFIX):
                raise InputError("events for modelops' own tags are ignored, so this rule would never run.")
    return kind or "version", subject


def _tags(entry: _Reader) -> dict[str, str | bool]:
    found: dict[str, str | bool] = {}
    for key, value in (entry.get("tags", YamlMap) or {}).items():
        if isinstance(key, str) and isinstance(value, str | int):
            found[key] = value if isinstance(value, bool) else str(value)
        else:
            where = entry.values["tags"].where(key)
            entry.problems.append(InputError(f"{where}: a tag's key and value are text.", "put them in quotes."))
    return found


def _export(entry: _Reader) -> ExportAction:
    for key in [key for key in entry.values if key in (*_TRANSFORM_KEYS, *_CHECK_KEYS)]:
        entry.complain(key, f"an export makes no version, so `{key}` cannot go with it.", "write two rules.")
    kind, params = entry.get("export", str), entry.get("with", YamlMap)
    with entry.about("export"):
        if kind is not None:
            return export_of(kind, params, entry.problems)
    return ExportAction("", {})


def _recipe(entry: _Reader, layout: str | None) -> Recipe:
    known = len(entry.problems)
    recipe = recipe_in(entry.values, entry.problems)
    if "with" in entry.values:
        entry.complain("with", "here `with` is for an export.", "a step's `with` goes beside its `step`, in `steps`.")
    if (file := entry.get("recipe", str)) is not None:
        with entry.about("recipe"):
            stored = read_recipe(entry.folder / os.path.expanduser(file))
            if recipe.calls or (recipe.to and stored.to):
                raise InputError("both the rule and its recipe say what to do.", "keep the steps in one place.")
            requirements = (*stored.requirements, *recipe.requirements)
            recipe = replace(stored, to=recipe.to or stored.to, requirements=requirements)
    only_repacks = recipe.to is None and not recipe.calls and ("as" in entry.values or "max_shard_size" in entry.values)
    if len(entry.problems) == known and not only_repacks:
        with entry.about(next((key for key in ("to", "steps", "recipe") if key in entry.values), None)):
            _check_plan(recipe, layout)
    return recipe


def _repack(entry: _Reader) -> Repack:
    size = entry.values.get("max_shard_size")
    size = size if type(size) is int else entry.get("max_shard_size", str)
    with entry.about("as" if size is None else "max_shard_size"):
        return Request(repack=repack_of(entry.get("as", str), size)).repack
    return Repack()


def _check_plan(recipe: Recipe, layout: str | None) -> None:
    if recipe.to is None and not recipe.calls:
        raise InputError("this rule does nothing.", "give it `to`, `steps`, `recipe`, `as` or `export`.")
    if layout is not None:
        make_plan(catalogue(), "the rule's source", layout, recipe.to, recipe.calls, {})
        return
    for call in recipe.calls:
        try:
            parse_params(catalogue().step(call.step), call.params)
        except InputError as error:
            raise InputError(f"{call.where}: {error.message}", error.hint) from None


def _validation(entry: _Reader, recipe: Recipe, layout: str | None) -> Validation:
    manifest, part = entry.get("eval", str), entry.get("eval_part", str)
    drift, samples = bool(entry.get("drift", bool)), entry.get("samples", int)
    with entry.about(next((key for key in ("eval", "eval_part", "samples") if key in entry.values), None)):
        path = None if manifest is None else entry.folder / os.path.expanduser(manifest)
        validation = Validation(path, part, drift, samples, recipe.requirements)
        if layout not in (None, UNKNOWN.name):
            validation.require_possible(str(layout))
        return validation
    return Validation()


def _allowed_sources(body: _Reader) -> tuple[str, ...]:
    value: Any = body.values.get("allow_sources") or []
    found = []
    for place in value if isinstance(value, list) else [value]:
        if not isinstance(place, str) or not place.strip() or re.search(r"[*\x00]", place):
            hint = "each is a folder or the start of a URI, such as s3://checkpoints/speech, without wildcards."
            body.complain("allow_sources", f"{place!r} is not a place.", hint)
        elif re.match(r"[A-Za-z][\w+.\-]+:", place):
            found.append(place)
        else:
            found.append(str(body.folder / os.path.expanduser(place)))
    return tuple(found)
