"""Walking the registry from a version to its relatives, and noticing those that are gone."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from modelops.base.errors import InputError
from modelops.base.refs import VersionRef, parse_ref
from modelops.records.lineage import Ancestor
from modelops.registry.client import tags
from modelops.registry.client.failures import DeniedError, NotFoundError
from modelops.registry.client.store import Store
from modelops.registry.client.versions import Version, get_version, made_from, other_parent_tag, tagged
from modelops.registry.runs import Run, search_runs

Flag: TypeAlias = Literal["deleted", "number reused", "in another registry"]


@dataclass(frozen=True)
class Relative:
    ref: str
    layout: str | None = None
    digest: str | None = None
    made_by: str | None = None
    parent: str | None = None
    flag: Flag | None = None
    """What became of a version that is gone. With `number reused`, its ref now names an unrelated version."""
    other_parents: tuple[str, ...] = ()
    """An ancestor's parents besides its base. A descendant names only the `parent` through which it descends."""
    registry: str | None = None
    """Where an ancestor is that stayed behind when a version was copied. Its ref means nothing in this registry."""
    parent_registry: str | None = None

    def is_base_of(self, child: "Relative") -> bool:
        return (self.ref, self.registry) == (child.parent, child.parent_registry)


def find_ancestor(store: Store, ancestor: Ancestor) -> tuple[Version | None, Flag | None]:
    """Like `trace_ancestor`, for a caller that needs its files. Raises `InputError` if it is in another registry."""
    version, flag = trace_ancestor(store, ancestor)
    if flag == "in another registry":
        raise InputError(
            f"the parent {ancestor.ref} is in another registry, from which this version was copied.",
            "run this on the original there. `modelops verify --expect` shows that the two are the same.",
        )
    return version, flag


def trace_ancestor(store: Store, ancestor: Ancestor) -> tuple[Version | None, Flag | None]:
    """The version that an ancestor is today, even if its model was renamed, or else what became of it."""
    if ancestor.registry is None:
        return _trace_here(store, ancestor)
    # A copy may have come back to where its ancestors are. Only an id can show that.
    version = _trace_here(store, ancestor)[0] if ancestor.version_id else None
    return version, None if version else "in another registry"


def _trace_here(store: Store, ancestor: Ancestor) -> tuple[Version | None, Flag | None]:
    if not isinstance(ref := parse_ref(ancestor.ref), VersionRef):
        return None, None
    try:
        holder = get_version(store, ref)
    except NotFoundError:
        holder = None
    except DeniedError:
        return None, None  # it is hidden from this user, so only what was recorded is known
    if holder is not None and ancestor.version_id in (None, holder.id):
        return holder, None
    twins = tagged(store, tags.DIGEST, ancestor.digest) if ancestor.digest else []
    if renamed := next((version for version in twins if version.id == ancestor.version_id), None):
        return renamed, None
    return None, "deleted" if holder is None else "number reused"


def descendants(store: Store, ref: str, version: Version | None) -> list[Relative]:
    """Every version derived from `ref`, nearest first. `version` is None if `ref` is a file."""
    if version is None:
        found = [_node(child, ref, Run.find(store, child.run_id)) for child in made_from(store, ref, None)]
    else:
        found = list(_children(store, _Node(Relative(ref), version.id, version)))
    seen = {node.version_id for node in found}
    for node in found:
        new = [child for child in _children(store, node) if child.version_id not in seen]
        found += new
        seen.update(child.version_id for child in new)
    return [node.relative for node in found]


@dataclass(frozen=True)
class _Node:
    relative: Relative
    version_id: str
    version: Version | None


def _children(store: Store, parent: _Node) -> Iterator[_Node]:
    ref, own_id = parent.relative.ref, parent.version_id
    conditions = (f"tags.`{tags.PARENT_ID}` = '{own_id}'", f"tags.`{other_parent_tag(ref, own_id)}` != ''")
    runs = {run.id: run for run in search_runs(store, *conditions, everywhere=True)}
    for child in made_from(store, ref, own_id):
        yield _node(child, ref, runs.pop(child.run_id or "", None))
    for run in runs.values():
        if tags.MADE in run.tags:
            version_id, _, made = run.tags[tags.MADE].partition(" ")
            flag = find_ancestor(store, Ancestor(made, version_id=version_id))[1]
            yield _Node(Relative(made, made_by=_made_by(run), parent=ref, flag=flag), version_id, None)
    if (version := parent.version) is not None and version.has_our_tags:
        for copy in tagged(store, tags.JOB, version.tags[tags.JOB]):
            if copy.copied_from == VersionRef(version.name, version.number) and copy.created > version.created:
                node = _node(copy, ref, None)
                yield replace(node, relative=replace(node.relative, made_by="copy"))


def _node(version: Version, parent: str, run: Run | None) -> _Node:
    layout, digest = version.tags.get(tags.LAYOUT), version.tags.get(tags.DIGEST)
    return _Node(Relative(version.ref, layout, digest, _made_by(run) if run else None, parent), version.id, version)


def _made_by(run: Run) -> str | None:
    return run.params.get("steps")
