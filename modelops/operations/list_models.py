"""`modelops list`: the registry's models, or one model's versions."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from itertools import groupby

from modelops.base.arguments import checked_arguments
from modelops.base.errors import ModelopsError
from modelops.base.progress import track
from modelops.base.text import some
from modelops.jobs.source.resolve import resolve
from modelops.jobs.source.source import Source
from modelops.registry.client import tags
from modelops.registry.client.store import Store
from modelops.registry.client.versions import Version, aliases, aliases_by_model, search_versions, versions_of


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    name: str
    versions: int
    latest: int | None
    aliases: Mapping[str, int]


@dataclass(frozen=True, kw_only=True)
class VersionInfo:
    ref: str
    version: int
    created: str
    """When the version was created, in ISO 8601 and UTC."""
    aliases: Sequence[str]
    layout: str | None = None
    made_by: str | None = None
    """The steps that made the version, or `import` or `copy`. None if modelops did not make it."""
    parent: str | None = None
    bytes: int | None = None
    """The total size of the version's stored files, or None if they could not be listed."""


@dataclass(frozen=True, kw_only=True)
class Listing:
    """The result of `list_models`: the registered models, or one model and its versions."""

    models: Sequence[ModelInfo]
    versions: Sequence[VersionInfo]
    """The named model's versions, oldest first. Empty if no model was named."""
    warnings: Sequence[str] = ()


@checked_arguments
def list_models(name: str | None = None, *, tracking_uri: str | None = None) -> Listing:
    """List the registered models, or the versions of one.

    Args:
        name: The model whose versions to list, each with its layout, aliases, origin and size.
        tracking_uri: The MLflow store.

    Raises:
        InputError: There is no such store or model.
        StoreError: The registry failed.
    """
    store = Store.at(tracking_uri)
    if name is None:
        found = {model: list(own) for model, own in groupby(search_versions(store), lambda version: version.name)}
        models = [_model(model, found.get(model, ()), held) for model, held in aliases_by_model(store).items()]
        return Listing(models=models, versions=())
    held, versions = aliases(store, name), versions_of(store, name)
    described, problems = [], list[str]()
    with ThreadPoolExecutor(4) as pool, track("Reading versions", len(versions), "items") as advance:
        for info, problem in pool.map(lambda version: _version(store, version, held), versions):
            described.append(info)
            problems += filter(None, [problem])
            advance(1)
    warnings = [f"Some versions could not be read. {some(problems)}"] if problems else []
    return Listing(models=[_model(name, versions, held)], versions=described, warnings=warnings)


def _model(name: str, versions: Sequence[Version], held: Mapping[str, int]) -> ModelInfo:
    latest = max((version.number for version in versions), default=None)
    return ModelInfo(name=name, versions=len(versions), latest=latest, aliases=held)


def _version(store: Store, version: Version, held: Mapping[str, int]) -> tuple[VersionInfo, str | None]:
    """Describe as much of a version as can be read, and return the error that hid the rest, if any."""
    info = VersionInfo(
        ref=version.ref,
        version=version.number,
        created=datetime.fromtimestamp(version.created // 1000, UTC).isoformat(),
        aliases=sorted(alias for alias, number in held.items() if number == version.number),
        layout=version.tags.get(tags.LAYOUT),
    )
    try:
        with closing(resolve(store, version)) as origin:
            files = origin.files
            info = replace(
                info, bytes=sum(files.sizes.values()) if files.is_folder else files.open(files.paths[0]).size
            )
            own, *ancestors = Source.pick(origin, None, drop_unknown=True).ancestors()
    except ModelopsError as error:
        return info, f"{version.ref}: {error.message}"
    parent = next((item.ref + " in another registry" * bool(item.registry) for item in ancestors), None)
    return replace(info, layout=own.layout, made_by=own.made_by, parent=parent), None
