"""`modelops lineage`: where a version came from, and what has been made from it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from modelops.base.arguments import checked_arguments
from modelops.base.text import without_credentials
from modelops.jobs.source.resolve import RefLike, resolve
from modelops.jobs.source.source import open_source
from modelops.records.ancestry import Ancestry
from modelops.records.lineage import Ancestor
from modelops.registry.client.store import Store
from modelops.registry.client.versions import Version
from modelops.registry.relatives import Relative, descendants, trace_ancestor


@dataclass(frozen=True, kw_only=True)
class Lineage:
    """The result of `lineage`: what a version was made from, and what has been made from it."""

    ref: str
    layout: str | None
    made_by: str | None
    ancestors: Sequence[Relative]
    """Every ancestor back to the imported files, nearest first, with a base before the other parents."""
    other_parents: Sequence[str] = ()
    """The version's own parents besides its base, which is the first of the `ancestors`."""
    descendants: Sequence[Relative]
    """The children, then the grandchildren, and so on. Each names its `parent`."""
    warnings: Sequence[str]


@checked_arguments
def lineage(ref: RefLike, *, tracking_uri: str | None = None) -> Lineage:
    """List the ancestors and descendants of a version, across model names.

    Args:
        ref: A version, such as `jasper@v2`. For a path or a URI, the versions made from that file are listed.
        tracking_uri: The MLflow store. By default, `MLFLOW_TRACKING_URI` or else `./mlflow.db`.

    Raises:
        InputError: There is no such store or version.
        CheckError: The version's lineage record is damaged.
        StoreError: The registry or the storage failed.
    """
    store = Store.at(tracking_uri)
    origin = resolve(store, ref)
    version = origin.version
    ancestry = Ancestry(Ancestor(origin.ref), {}) if version is None else _recorded(store, version)
    own, *ancestors = _with_ancestors(store, ancestry, version)
    return Lineage(
        ref=own.ref,
        layout=own.layout,
        made_by=own.made_by,
        ancestors=ancestors,
        other_parents=own.other_parents,
        descendants=descendants(store, own.ref, version),
        warnings=[
            f"The ancestor {relative.ref} has been deleted"
            + ("." if relative.flag == "deleted" else ", and its number now belongs to an unrelated version.")
            for relative in ancestors
            if relative.flag and not relative.registry
        ],
    )


def _recorded(store: Store, version: Version) -> Ancestry:
    if not version.has_our_tags:
        return Ancestry(Ancestor(version.ref), {})
    with open_source(store, version, drop_unknown=True) as source:
        return Ancestry.of(source.ancestors(), source.lines())


def _with_ancestors(store: Store, ancestry: Ancestry, version: Version | None) -> list[Relative]:
    """The version itself, and then its ancestors, each under the name that it has today."""
    recorded = ancestry.nearest_first()
    found = {ancestor.key: trace_ancestor(store, ancestor) for ancestor in recorded}
    found[ancestry.top.key] = version, None
    registries = {ancestor.key: ancestor.registry for ancestor in recorded if found[ancestor.key][1]}
    relatives, places = [], []
    for ancestor in (ancestry.top, *recorded):
        today, flag = found[ancestor.key]
        parents = [(found[parent.key][0] or parent).ref for parent in ancestry.parents_of(ancestor)]
        if not parents and today is not None and today.source:
            # modelops did not register this version, so its only known origin is the location of its files.
            parents = [str(today.copied_from or without_credentials(today.source))]
            places.append(Relative(parents[0]))
        relative = Relative((today or ancestor).ref, ancestor.layout, ancestor.digest, ancestor.made_by, flag=flag)
        base = next((parent.key for parent in ancestry.parents_of(ancestor)), "")
        relative = replace(relative, registry=registries.get(ancestor.key), parent_registry=registries.get(base))
        relatives.append(replace(relative, parent=next(iter(parents), None), other_parents=tuple(parents[1:])))
    return relatives + places
