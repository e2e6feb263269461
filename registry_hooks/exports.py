"""Rules that export one of a version's files."""

import inspect
from collections.abc import Callable
from dataclasses import fields
from typing import Any

from pydantic import TypeAdapter, ValidationError

from modelops.core.errors import InputError
from modelops.core.text import suggest
from modelops.exports.features.batches import Batching
from modelops.exports.poses.chunks import Chunking
from modelops.formats.yaml_text import YamlMap
from modelops.operations.export_features import export_features
from modelops.operations.export_poses import export_poses
from modelops.pipeline.export import Exported
from modelops.registry.hook_tags import HookOutcome
from modelops.registry.store import Store
from modelops.registry.versions import Version
from registry_hooks.rules import ExportAction

# Each export with the class of its settings. Only those can be given, so a rule cannot name a place to write to.
_KINDS: dict[str, tuple[Callable[..., Exported], type[Any]]] = {
    "features": (export_features, Batching),
    "poses": (export_poses, Chunking),
}


def export_of(kind: str, given: YamlMap | None, problems: list[InputError]) -> ExportAction:
    """What a rule's `export` and `with` ask for. Faults of single settings are added to `problems`."""
    kind = kind.strip().lower()
    if kind not in _KINDS:
        raise InputError(f"there is no export named '{kind}'.", suggest(kind, _KINDS))
    function, settings = _KINDS[kind]
    declared = {field.name: inspect.signature(function).parameters[field.name] for field in fields(settings)}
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
    # An explicit URI would also stand for the registry, which the environment may keep elsewhere.
    uri = None if store == Store.at() else store.tracking_uri
    done = _KINDS[export.kind][0](version, file=file, tracking_uri=uri, **export.params)
    return HookOutcome("created" if done.status == "created" else "reused", run_id=done.run_id)
