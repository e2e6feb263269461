"""Moving a rule's alias so that it ends on the newest source's result, in whatever order the jobs finish."""

from modelops.core.refs import VersionRef
from modelops.registry import tags
from modelops.registry.aliases import move_alias
from modelops.registry.hook_tags import source_time
from modelops.registry.store import NotFoundError, Store
from modelops.registry.versions import Version, aliases, get_version
from registry_hooks.database import Database


def offer_alias(store: Store, database: Database, version: Version, alias: str) -> Version:
    """Point `alias` at `version`, unless its holder comes from a newer source. Returns the holder afterwards."""
    # MLflow cannot move an alias conditionally, so workers take turns.
    with database.lock(f"alias {version.name}@{alias}"):
        number = aliases(store, version.name).get(alias)
        holder = None if number is None else get_version(store, VersionRef(version.name, number))
        if holder is not None and _recency(store, holder) > _recency(store, version):
            return holder
        move_alias(store, version, alias)
        return version


def _recency(store: Store, version: Version) -> tuple[int, int]:
    """When its source was registered. In a chain that is the first source, as later ones can overtake each other."""
    time = source_time(version)
    if time is None and (parent := _parent(store, version)) is not None:
        time = source_time(parent) or parent.created
    return time or version.created, version.number


def _parent(store: Store, version: Version) -> Version | None:
    name, _, number = version.tags.get(tags.PARENT, "").rpartition("@v")
    if not (version.is_ours and tags.PARENT_ID in version.tags and number.isdecimal()):
        return None
    try:
        parent = get_version(store, VersionRef(name, int(number)))
    except NotFoundError:
        return None
    return parent if parent.id == version.tags[tags.PARENT_ID] else None
