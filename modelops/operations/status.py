"""`modelops status`: the versions that have an outdated layout, and whether they have been migrated."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from modelops.base.arguments import checked_arguments
from modelops.base.errors import CheckError, ModelopsError
from modelops.base.progress import track
from modelops.checkpoint.checkpoint import UNKNOWN
from modelops.engine.catalogue import Catalogue
from modelops.jobs.plugins.own_steps import OwnSteps, PluginLike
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
    layouts: Mapping[str, Mapping[str, Sequence[int]]]
    """The numbers of each model's versions, by layout."""
    downgraded: Sequence[str]
    """The versions that were converted to an older layout on purpose, and their descendants. They are not `behind`."""


@checked_arguments
def status(
    name: str | None = None, *, plugins: PluginLike | Iterable[PluginLike] = (), tracking_uri: str | None = None
) -> RegistryStatus:
    """Find the versions that have an outdated layout, and say whether each has been migrated.

    Only versions whose layout is not on record are opened. One that cannot be read is listed in the result.

    Args:
        name: The model to examine. By default, the whole registry.
        plugins: YAML files that declare a team's own families.
        tracking_uri: The MLflow store. By default, `MLFLOW_TRACKING_URI` or else `./mlflow.db`.

    Raises:
        InputError: There is no such store or model.
        StoreError: The registry failed.
    """
    store, known = Store.at(tracking_uri), OwnSteps.load(plugins).catalogue
    if name is None:
        versions = everything = search_versions(store)
    else:
        get_model(store, name)
        versions, everything = versions_of(store, name), search_versions(store, f"tags.`{tags.PARENT_ID}` != ''")
    children: defaultdict[str, list[Version]] = defaultdict(list)
    for version in everything:
        if version.is_ours and tags.PARENT_ID in version.tags:
            children[version.tags[tags.PARENT_ID]].append(version)
    survey = _Survey(store, known, children)
    with track("Reading layouts", len(versions), "items") as advance:
        for version in versions:
            survey.add(version)
            advance(1)
    return RegistryStatus(
        versions=len(versions),
        pending=sum(not item.migrated for item in survey.behind),
        behind=survey.behind,
        unreadable=survey.unreadable,
        layouts=survey.by_model,
        downgraded=survey.downgraded,
    )


@dataclass
class _Survey:
    store: Store
    known: Catalogue
    children: Mapping[str, Sequence[Version]]
    behind: list[Behind] = field(default_factory=list)
    unreadable: list[Unreadable] = field(default_factory=list)
    downgraded: list[str] = field(default_factory=list)
    by_model: dict[str, dict[str, list[int]]] = field(default_factory=dict)
    _layouts: dict[str, list[str]] = field(default_factory=dict)

    def add(self, version: Version) -> None:
        try:
            layouts = self._layouts_of(version)
            newest = self.known.newest(layouts[-1])
            layout = layouts[0] if len(layouts) == 1 else UNKNOWN.name
            self.by_model.setdefault(version.name, {}).setdefault(layout, []).append(version.number)
            if layouts != [newest]:
                self._add_behind(version, layouts, newest)
        except ModelopsError as error:
            self.unreadable.append(Unreadable(ref=version.ref, error=error.message, exit_code=error.exit_code))

    def _add_behind(self, version: Version, layouts: Sequence[str], newest: str) -> None:
        migrated = self._migrated(version, newest)
        if len(layouts) > 1:
            if not migrated:
                raise CheckError(f"it could be {' or '.join(layouts)}. Say which with its tag {tags.LAYOUT}.")
        elif self._is_downgrade(version, layouts[0]):
            self.downgraded.append(version.ref)
        else:
            failed = {rule: str(found.reason) for rule, found in outcomes(version).items() if found.status == "failed"}
            self.behind.append(
                Behind(
                    ref=version.ref,
                    name=version.name,
                    version=version.number,
                    layout=layouts[0],
                    newest=newest,
                    migrated=bool(migrated),
                    migrated_to=migrated,
                    errors=failed,
                )
            )

    def _layouts_of(self, version: Version) -> list[str]:
        """The version's layout or, if it is not tagged and its keys fit several, all of those."""
        if (tagged := version.tags.get(tags.LAYOUT, "")) in self.known.layouts:
            return [tagged]
        if version.id not in self._layouts:
            with open_source(self.store, version, drop_unknown=True) as opened:
                source = opened.knowing(self.known)
                fitting = self.known.declared_for(source.checkpoint) if source.layout == UNKNOWN.name else []
                self._layouts[version.id] = [layout.name for layout in fitting] or [source.layout]
        return self._layouts[version.id]

    def _migrated(self, version: Version, newest: str) -> list[str]:
        migrated, line = [], [version]
        for ancestor in line:
            for child in self.children.get(ancestor.id, ()):
                with suppress(ModelopsError):  # one that cannot be read is listed in its own right
                    if self._layouts_of(child) == [newest]:
                        migrated.append(child.ref)
                        continue
                if child not in line:
                    line.append(child)
        return migrated

    def _is_downgrade(self, version: Version, layout: str) -> bool:
        if (family := self.known.family_of(layout)) is None or not version.is_ours:
            return False
        later = family.layouts[family.layouts.index(layout) + 1 :]
        with open_source(self.store, version, drop_unknown=True) as source:
            record = source.origin.stored.record if source.origin.stored else None
        return record is not None and any(ancestor.layout in later for ancestor in record.ancestors)
