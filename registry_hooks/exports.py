"""Rules that export one of a version's files."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BeforeValidator, StringConstraints, ValidationInfo, create_model

from modelops.base.errors import InputError
from modelops.base.forms import Form
from modelops.base.text import suggest
from modelops.base.yaml_text import YamlMap, parsed
from modelops.exports.features.batches import Batching
from modelops.exports.poses.chunks import Chunking
from modelops.jobs.export import Destination, run_feature_export, run_pose_export
from modelops.registry.artifacts.own_places import widened_to_results
from modelops.registry.client.hook_tags import HookOutcome
from modelops.registry.client.store import Store
from modelops.registry.client.versions import Version

# Each export with the class of its settings. Only those can be given, so a rule cannot name a place to write to.
_KINDS: dict[str, type[Any]] = {"features": Batching, "poses": Chunking}
_REFERENCE = "reference"


@dataclass(frozen=True)
class ExportAction:
    kind: str
    params: Mapping[str, Any]


class _Settings(Form, strict=True):
    pass


def known_export(given: str, _: ValidationInfo) -> str:
    if (kind := given.strip().lower()) not in _KINDS:
        raise InputError(f"there is no export named '{kind}'.", suggest(kind, _KINDS))
    return kind


def export_of(kind: str, given: YamlMap) -> ExportAction:
    """What a rule's `export` and `with` ask for."""
    fields: dict[str, Any] = {}
    for name, each in inspect.signature(_KINDS[kind]).parameters.items():
        hint = each.annotation if name == "keep_classes" else Annotated[each.annotation, BeforeValidator(parsed)]
        fields[name] = (hint, ... if each.default is each.empty else each.default)
    if kind == "poses":
        fields[_REFERENCE] = (Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)], None)
    settings = create_model(kind, __base__=_Settings, **fields).read(given, "the export's settings are not valid")
    params = {name: getattr(settings, name) for name in settings._written}
    _KINDS[kind](**{name: value for name, value in params.items() if name != _REFERENCE})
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
