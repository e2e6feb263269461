"""`modelops lineage`: where a version came from, and what has been made from it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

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
    """The parent first, and last the file or object that was first imported."""
    descendants: Sequence[Relative]
    """Children, then grandchildren. Each names its `parent`."""
    warnings: Sequence[str]


def lineage(ref: RefLike, *, tracking_uri: str | None = None) -> Lineage:
    """The ancestors and descendants of a version, across model names. For a file, the versions made from it."""
    store = Store.at(tracking_uri)
    origin = resolve(store, ref)
    version = origin.version
    own, *recorded = [Ancestor(origin.ref)] if version is None else _recorded(store, version)
    ancestors: list[Relative] = []
    oldest = version
    for ancestor in recorded:
        oldest, flag = find_ancestor(store, ancestor)
        current = ancestor.ref if oldest is None else oldest.ref
        ancestors.append(Relative(current, ancestor.layout, ancestor.digest, ancestor.made_by, flag=flag))
    if oldest is not None and oldest.source:
        # Someone else registered it, so all that is known of its past is where its files are.
        ancestors.append(Relative(str(oldest.copied_from or without_credentials(oldest.source))))
    parents = [*(relative.ref for relative in ancestors[1:]), None]
    ancestors = [replace(relative, parent=parent) for relative, parent in zip(ancestors, parents, strict=False)]
    return Lineage(
        ref=own.ref,
        layout=own.layout,
        made_by=own.made_by,
        ancestors=ancestors,
        descendants=descendants(store, own.ref, version),
        warnings=[
            f"The ancestor {relative.ref} has been deleted"
            + ("." if relative.flag == "deleted" else ", and its number now belongs to an unrelated version.")
            for relative in ancestors
            if relative.flag
        ],
    )


def _recorded(store: Store, version: Version) -> Sequence[Ancestor]:
    if not version.has_our_tags:
        return [Ancestor(version.ref)]
    with open_source(store, version, drop_unknown=True) as source:
        return source.ancestors()
