"""Refusing to merge an adapter into weights that have it already, as a retried job would."""

from collections.abc import Iterator
from contextlib import closing, suppress

from modelops.base.errors import CheckError, InputError, PermanentError
from modelops.engine.ledger import Contents
from modelops.engine.parent_parameters import parents_in
from modelops.jobs.source.other_parents import Locate
from modelops.jobs.source.resolve import resolve
from modelops.jobs.source.source import Source
from modelops.jobs.write.derivation import Derivation
from modelops.records.ancestry import Ancestry
from modelops.records.lineage import Ancestor
from modelops.records.manifest import Manifest
from modelops.registry.client.store import Store
from modelops.registry.relatives import find_ancestor

_STEP = "merge-adapter"


def refuse_second_merge(store: Store, derivation: Derivation, locate: Locate) -> None:
    """Raise `InputError` if the base's lineage shows that an adapter of this job has been merged into it."""
    base = derivation.source
    refs = {parent.ref for item in derivation.plan if item.step.name == _STEP for parent in parents_in(item.params)}
    merges = list(_merges(base)) if refs else []
    for adapter in (other for other in derivation.others if merges and other.origin.ref in refs):
        stored = None if adapter.is_part else adapter.origin.stored
        manifest = stored.manifest if stored else Manifest.of(Contents.of(adapter.checkpoint))
        for result, merged in merges:
            if merged.digest == manifest.digest or _has_weights(store, merged, manifest, locate):
                raise InputError(
                    f"{adapter.label} is in {base.label} already: {result.ref} was made by merging {merged.ref}.",
                    "leave the step out or, to add the adapter a second time, use --force.",
                )


def _merges(base: Source) -> Iterator[tuple[Ancestor, Ancestor]]:
    """Each merge that went into `base`, through any of its parents, as the result and the adapter."""
    ancestry = Ancestry.of(base.ancestors(), base.lines())
    for result in (ancestry.top, *ancestry.nearest_first()):
        if _STEP in (result.made_by or "").split(", "):
            # Of a job's other parents, only an adapter can match an adapter.
            yield from ((result, parent) for parent in ancestry.parents_of(result)[1:])


def _has_weights(store: Store, merged: Ancestor, adapter: Manifest, locate: Locate) -> bool:
    """Whether a version that was merged has the adapter's tensors. The digests differ if even a README does."""
    with suppress(InputError, CheckError, PermanentError):
        if version := find_ancestor(store, merged)[0]:
            with closing(resolve(*locate(version.ref))) as origin:
                return origin.stored is not None and origin.stored.manifest.tensors == adapter.tensors
    return False
