"""What installed packages, such as the hooks, keep outside the store and let `gc` prune."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from importlib.metadata import entry_points

from modelops.base.errors import ModelopsError
from modelops.registry.client.store import Store

GROUP = "modelops.pruners"
"""Each entry point is a function with the arguments and the result of `prune_all`."""


@dataclass(frozen=True)
class Pruned:
    counts: Mapping[str, int] = field(default_factory=dict)
    """How many items of each kind were pruned, keyed by a singular noun such as `hook job`."""
    warnings: Sequence[str] = ()


def prune_all(store: Store, before: int, delete: bool) -> Pruned:
    """Count, or delete, what has not been needed since `before`, in milliseconds since 1970."""
    counts, warnings = Counter[str](), list[str]()
    for point in entry_points(group=GROUP):
        try:
            pruned: Pruned = point.load()(store, before, delete)
        except ModelopsError as error:  # the report of what gc did to the store must not be lost over this
            pruned = Pruned(warnings=[f"Pruning the {point.name} failed: {error.message}"])
        counts.update(pruned.counts)
        warnings += pruned.warnings
    return Pruned(dict(counts), warnings)
