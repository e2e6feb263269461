"""`modelops status`: the versions that have an outdated layout, and whether they have been migrated."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from modelops.base.arguments import checked_arguments
from modelops.base.errors import ModelopsError
from modelops.base.progress import track
from modelops.jobs.plugins.installed import catalogue
from modelops.jobs.source.source import open_source
from modelops.registry.client import tags
from modelops.registry.client.hook_tags import outcomes
from modelops.registry.client.store import Store
from modelops.registry.client.versions import Version, get_model, search_versions, versions_of


@dataclass(frozen=True, kw_only=True)
class Behind:
    """A version whose layout is older than the newest one that it can be converted to."""

    ref: str
    name: str
    version: int
    layout: str
    newest: str
    migrated: bool
    migrated_to: Sequence[str]
    """Its nearest descendants that have the newest layout."""
    errors: Mapping[str, str]
    """The reason for each hook that failed on this version, by rule name."""


@dataclass(frozen=True, kw_only=True)
class Unreadable:
    ref: str
    error: str
    exit_code: int


@dataclass(frozen=True, kw_only=True)
class RegistryStatus:
    """The result of `status`: how many versions were examined, and which are outdated or unreadable."""

    versions: int
    pending: int
    """How many of `behind` have not been migrated."""
    behind: Sequence[Behind]
    unreadable: Sequence[Unreadable]


@checked_arguments
def status(name: str | None = None, *, tracking_uri: str | None = None) -> RegistryStatus:
    """Find the versions that have an outdated layout, and say whether each has been migrated.

    Only versions that modelops did not make are opened. One that cannot be read is listed in the result.

    Args:
        name: The model to examine. By default, the whole registry.
        tracking_uri: The MLflow store. By default, `MLFLOW_TRACKING_URI` or else `./mlflow.db`.

    Raises:
        InputError: There is no such store or model.
        StoreError: The registry failed.
    """
    store = Store.at(tracking_uri)
    if name is None:
        versions = everything = search_versions(store)
    else:
        get_model(store, name)
        versions, everything = versions_of(store, name), search_versions(store, f"tags.`{tags.PARENT_ID}` != ''")
    children: defaultdict[str, list[Version]] = defaultdict(list)
    for version in everything:
        if version.is_ours and tags.PARENT_ID in version.tags:
            children[version.tags[tags.PARENT_ID]].append(version)
    behind, unreadable = [], []
    with track("Reading layouts", len(versions), "items") as advance:
        for version in versions:
            try:
                layout = _layout(store, version)
                if catalogue().newest(layout) != layout:
                    behind.append(_behind(version, layout, children))
            except ModelopsError as error:
                unreadable.append(Unreadable(ref=version.ref, error=error.message, exit_code=error.exit_code))
            advance(1)
    pending = sum(not item.migrated for item in behind)
    return RegistryStatus(versions=len(versions), pending=pending, behind=behind, unreadable=unreadable)


def _layout(store: Store, version: Version) -> str:
    if version.tags.get(tags.LAYOUT) in catalogue().layouts:
        return version.tags[tags.LAYOUT]
    with open_source(store, version, drop_unknown=True) as source:
        return source.layout


def _behind(version: Version, layout: str, children: Mapping[str, Sequence[Version]]) -> Behind:
    newest, migrated, line = catalogue().newest(layout), [], [version]
    for ancestor in line:
        for child in children.get(ancestor.id, ()):
            if child.tags.get(tags.LAYOUT) == newest:
                migrated.append(child.ref)
            elif child not in line:
                line.append(child)
    return Behind(
        ref=version.ref,
        name=version.name,
        version=version.number,
        layout=layout,
        newest=newest,
        migrated=bool(migrated),
        migrated_to=migrated,
        errors={rule: str(found.reason) for rule, found in outcomes(version).items() if found.status == "failed"},
    )
