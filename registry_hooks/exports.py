"""Rules that export one of a version's files."""

import inspect
import logging
from collections.abc import Callable
from typing import Any

from pydantic import TypeAdapter, ValidationError

from modelops.core.errors import InputError
from modelops.pipeline.for_hooks import (
    Batching,
    Chunking,
    Destination,
    Exported,
    HookOutcome,
    Store,
    Version,
    YamlMap,
    run_feature_export,
    run_pose_export,
    suggest,
)
from registry_hooks.rules import ExportAction

# Each export with the class of its settings. Only those can be given, so a rule cannot name a place to write to.
_KINDS: dict[str, tuple[Callable[..., Exported], type[Any]]] = {
    "features": (run_feature_export, Batching),
    "poses": (run_pose_export, Chunking),
}

log = logging.getLogger(__name__)


def export_of(kind: str, given: YamlMap | None, problems: list[InputError]) -> ExportAction:
    """What a rule's `export` and `with` ask for. Faults of single settings are added to `problems`."""
    kind = kind.strip().lower()
    if kind not in _KINDS:
        raise InputError(f"there is no export named '{kind}'.", suggest(kind, _KINDS))
    settings = _KINDS[kind][1]
    declared = inspect.signature(settings).parameters
    known, params = len(problems), {}
    if given is not None:
        given = given.with_known_keys(declared, problems)
        for name, value in given.items():
            try:
                params[name] = TypeAdapter(declared[name].annotation).validate_python(value, strict=True)
            except ValidationError as error:
                problems.append(InputError(f"{given.where(name)}: {name}: {error.errors()[0]['msg'].lower()}."))
    if len(problems) == known:
        values = {name: params.get(name, parameter.default) for name, parameter in declared.items()}
        if missing := [name for name, value in values.items() if value is inspect.Parameter.empty]:
            raise InputError(f"this export needs `{missing[0]}`.", f"add `with: {{{missing[0]}: ...}}`.")
        settings(**values)
    return ExportAction(kind, params)


def run_export(store: Store, export: ExportAction, version: Version, file: str | None) -> HookOutcome:
    run, settings = _KINDS[export.kind]
    done = run(store, version, file, settings(**export.params), Destination())
    for text in done.warnings:
        log.warning("the %s export of %s: %s", export.kind, version.ref, text)
    return HookOutcome("created" if done.status == "created" else "reused", run_id=done.run_id)
