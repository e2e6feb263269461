"""Rules that export one of a version's files."""

import inspect
from typing import Annotated, Any

from pydantic import StringConstraints, TypeAdapter, ValidationError

from modelops.base.errors import InputError
from modelops.jobs.for_hooks import (
    Batching,
    Chunking,
    Destination,
    HookOutcome,
    Store,
    Version,
    YamlMap,
    run_feature_export,
    run_pose_export,
    suggest,
    widened_to_results,
)
from registry_hooks.rules import ExportAction

# Each export with the class of its settings. Only those can be given, so a rule cannot name a place to write to.
_KINDS: dict[str, type[Any]] = {"features": Batching, "poses": Chunking}
_REFERENCE = "reference"


def export_of(kind: str, given: YamlMap | None, problems: list[InputError]) -> ExportAction:
    """What a rule's `export` and `with` ask for. Faults of single settings are added to `problems`."""
    kind = kind.strip().lower()
    if kind not in _KINDS:
        raise InputError(f"there is no export named '{kind}'.", suggest(kind, _KINDS))
    settings = _KINDS[kind]
    declared = inspect.signature(settings).parameters
    types = {name: parameter.annotation for name, parameter in declared.items()}
    if kind == "poses":
        types[_REFERENCE] = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
    known, params = len(problems), {}
    if given is not None:
        given = given.with_known_keys(types, problems)
        for name, value in given.items():
            try:
                params[name] = TypeAdapter(types[name]).validate_python(value, strict=True)
            except ValidationError as error:
                problems.append(InputError(f"{given.where(name)}: {name}: {error.errors()[0]['msg'].lower()}."))
    if len(problems) == known:
        values = {name: params.get(name, parameter.default) for name, parameter in declared.items()}
        if missing := [name for name, value in values.items() if value is inspect.Parameter.empty]:
            raise InputError(f"this export needs `{missing[0]}`.", f"add `with: {{{missing[0]}: ...}}`.")
        settings(**values)
    return ExportAction(kind, params)


def run_export(store: Store, export: ExportAction, version: Version, file: str | None) -> HookOutcome:
    """`store` is fenced to what the job may read. Only the result is given a wider fence."""
    params, writing = dict(export.params), widened_to_results(store)
    if export.kind == "poses":
        reference = params.pop(_REFERENCE, None)
        done = run_pose_export(writing, version, file, Chunking(**params), Destination(), reference, reading=store)
    else:
        done = run_feature_export(writing, version, file, Batching(**params), Destination())
    warnings = tuple(done.warnings)
    return HookOutcome("created" if done.status == "created" else "reused", run_id=done.run_id, warnings=warnings)
