"""Moving a rule's alias so that it ends on the newest source's result, in whatever order the jobs finish."""

from modelops.pipeline.for_hooks import Store, Version, aliases, find_version, move_alias, recency
from registry_hooks.database import Database


def offer_alias(store: Store, database: Database, version: Version, alias: str) -> Version:
    """Point `alias` at `version`, unless its holder comes from a newer source. Returns the holder afterwards."""
    # MLflow cannot move an alias conditionally, so workers take turns.
    with database.lock(f"alias {version.name}@{alias}"):
        number = aliases(store, version.name).get(alias)
        holder = None if number is None else find_version(store, version.name, number)
        if holder is not None and recency(store, holder) > recency(store, version):
            return holder
        move_alias(store, version, alias)
        return version
