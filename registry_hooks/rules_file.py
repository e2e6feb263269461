"""Reading the rules file. Every problem is reported at once, with its line."""

import os
import re
from pathlib import Path
from typing import Any

from modelops.base.errors import InputError
from modelops.jobs.for_hooks import (
    MAX_SIDECAR_BYTES,
    OWN_PREFIX,
    UNKNOWN,
    LocalLocation,
    Recipe,
    YamlMap,
    catalogue,
    check_alias,
    load_yaml,
    raise_all,
    suggest,
)
from registry_hooks.events import KINDS, Kind
from registry_hooks.exports import export_of
from registry_hooks.rules import ExportAction, Rule, Rules
from registry_hooks.rules_reader import EVENT_HINT, Reader
from registry_hooks.rules_transform import TRANSFORM_KEYS, with_transform

FORMAT = 1
_EXAMPLE = 'write it as `rules: [{name: migrate, model: "jasper*", layout: "jasper:v1", to: v2}]`.'
_SHARED_KEYS = ("name", "model", "layout", "tags", "event", "file")
_EXPORT_KEYS = ("export", "with")
_TEXT_SETTINGS = ("reference", "keep_classes")


def read_rules(path: str | os.PathLike[str]) -> Rules:
    location = LocalLocation(Path(path))
    if not os.path.lexists(location.path):
        raise InputError(f"the rules file {location} does not exist.", "name it with --rules FILE.")
    document = load_yaml(location.read_bytes(MAX_SIDECAR_BYTES), str(location), as_typed=True)
    if not isinstance(document, YamlMap):
        raise InputError(f"{location}, line 1: this is not a rules file: it has no `rules:` key.", _EXAMPLE)
    folder, problems = location.path.absolute().parent, list[InputError]()
    body = Reader.of(document, ("format", "rules", "allow_sources"), folder, problems)
    if body.values.parsed("format", FORMAT) != FORMAT:
        raise InputError(f"{body.values.where('format')}: this modelops reads rules of format {FORMAT}.", "upgrade it.")
    items = body.values.get("rules")
    if not isinstance(items, list) or not items or not all(isinstance(item, YamlMap) for item in items):
        body.complain("rules", "`rules` must be a list of one or more rules.", _EXAMPLE)
        items = []
    rules: dict[str, Rule] = {}
    for item in items:
        entry = Reader.of(item, (*_SHARED_KEYS, *_EXPORT_KEYS, *TRANSFORM_KEYS), folder, problems)
        rule = _rule(entry)
        if rule.name and rule.name.lower() in map(str.lower, rules):
            entry.complain("name", f"two rules are named '{rule.name}'.", "rename one of them.")
        rules[rule.name] = rule
    allowed = _allowed_sources(body)
    raise_all(f"{location} is not a valid rules file", problems)
    return Rules(rules, allowed)


def _rule(entry: Reader) -> Rule:
    for key in ("name", "model"):
        if key not in entry.values:
            entry.complain(None, f"this rule has no `{key}`.", _EXAMPLE)
    layout = entry.get("layout", str, _check_layout)
    layout = layout and layout.strip().lower()
    event, subject = _event(entry)
    rule = Rule(
        name=entry.get("name", str, _check_name) or "",
        model=entry.get("model", str) or "",
        layout=layout,
        tags=_tags(entry),
        event=event,
        subject=subject,
        action=_export(entry) if "export" in entry.values else Recipe(),
        file=entry.get("file", str),
        folder=entry.folder,
    )
    return rule if "export" in entry.values else with_transform(rule, entry)


def _check_name(name: str) -> None:
    if not re.fullmatch(r"\w[\w.\-]{0,99}", name, re.ASCII):
        raise InputError(f"'{name}' cannot be a rule's name.", "use up to 100 letters, digits, dots, _ and -.")


def _check_layout(layout: str) -> None:
    if layout.strip().lower() not in (known := [*catalogue().layouts, UNKNOWN.name]):
        raise InputError(f"there is no layout '{layout}'.", suggest(layout, known))


def _event(entry: Reader) -> tuple[Kind, str | None]:
    value, subject = entry.values.get("event", "version"), None
    if isinstance(value, YamlMap) and len(value) == 1:
        [(value, subject)] = value.items()
        subject = subject or ""  # an empty name must not come to mean any
    word = str(value).strip().lower()
    kind = next((kind for name, kind in KINDS.items() if word in (name, kind)), None)
    if kind is None or not (subject is None or (kind != "version" and isinstance(subject, str) and subject)):
        entry.complain("event", "this is not an event.", EVENT_HINT)
    elif subject is not None:
        with entry.about("event"):
            if kind == "alias":
                check_alias(subject)
            elif subject.startswith(OWN_PREFIX):
                raise InputError("events for modelops' own tags are ignored, so this rule would never run.")
    return kind or "version", subject


def _tags(entry: Reader) -> dict[str, str | bool]:
    found: dict[str, str | bool] = {}
    tags = entry.get("tags", YamlMap) or YamlMap()
    for key, value in tags.items():
        if isinstance(key, str) and isinstance(value, str):
            found[str(key)] = meant if isinstance(meant := tags.parsed(key), bool) else str(value)
        else:
            where = tags.where(key)
            entry.problems.append(InputError(f"{where}: a tag's key and value are text.", "put them in quotes."))
    return found


def _export(entry: Reader) -> ExportAction:
    for key in [key for key in entry.values if key in TRANSFORM_KEYS]:
        entry.complain(key, f"an export makes no version, so `{key}` cannot go with it.", "write two rules.")
    kind, params = entry.get("export", str), entry.get("with", YamlMap)
    if params is not None:
        for key, value in params.items():
            if str(key).lower().replace("-", "_") not in _TEXT_SETTINGS:
                params[key] = params.parsed(key)
            elif isinstance(value, str):
                params[key] = str(value)
    with entry.about("export"):
        if kind is not None:
            return export_of(kind, params, entry.problems)
    return ExportAction("", {})


def _allowed_sources(body: Reader) -> tuple[str, ...]:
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
