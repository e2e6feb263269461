"""`modelops lineage`: where a version came from, and what has been made from it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from modelops.core.ancestry import Ancestry
from modelops.core.arguments import checked_arguments
from modelops.core.record import Ancestor
from modelops.core.text import without_credentials
from modelops.pipeline.resolve import RefLike, resolve
from modelops.pipeline.source import open_source
from modelops.registry.lineage import Relative, descendants, find_ancestor
from modelops.registry.store import Store
from modelops.registry.versions import Version


@dataclass(frozen=True, kw_only=True)
class Lineage:
    ref: str
    layout: str | None
    made_by: str | None
    ancestors: Sequence[Relative]
    """Nearest first, the base before the other parents, back to the files or objects that were first imported."""
    other_parents: Sequence[str] = ()
    """The version's own parents besides its base, which is the first of the `ancestors`."""
    descendants: Sequence[Relative]
    """Children, then grandchildren. Each names its `parent`."""
    warnings: Sequence[str]


@checked_arguments
def lineage(ref: RefLike, *, tracking_uri: str | None = None) -> Lineage:
    """The ancestors and descendants of a version, across model names. For a file, the versions made from it."""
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
            if relative.flag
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
    found = {ancestor.key: find_ancestor(store, ancestor) for ancestor in recorded}
    found[ancestry.top.key] = version, None
    relatives, places = [], []
    for ancestor in (ancestry.top, *recorded):
        today, flag = found[ancestor.key]
        parents = [(found[parent.key][0] or parent).ref for parent in ancestry.parents_of(ancestor)]
        if not parents and today is not None and today.source:
            # Someone else registered it, so all that is known of its past is where its files are.
            parents = [str(today.copied_from or without_credentials(today.source))]
            places.append(Relative(parents[0]))
        relative = Relative((today or ancestor).ref, ancestor.layout, ancestor.digest, ancestor.made_by, flag=flag)
        relatives.append(replace(relative, parent=next(iter(parents), None), other_parents=tuple(parents[1:])))
    return relatives + places
