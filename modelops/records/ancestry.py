"""A version's ancestors as a graph."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

from modelops.records.lineage import Ancestor, Line


@dataclass(frozen=True)
class Ancestry:
    top: Ancestor
    parents: Mapping[str, Sequence[Ancestor]]
    """Each ancestor's parents, the base first, by that ancestor's key."""

    @classmethod
    def of(cls, chain: Sequence[Ancestor], lines: Sequence[Line]) -> "Ancestry":
        """Build the graph from `chain`, which is a version followed by its bases, and the other parents in `lines`.

        A line that names no child is a parent of that version.
        """
        parents: dict[str, dict[str, Ancestor]] = {}
        for child, base in (pair for bases in (chain, *(line.ancestors for line in lines)) for pair in pairwise(bases)):
            parents.setdefault(child.key, {base.key: base})
        for line in lines:
            parents.setdefault(line.child or chain[0].key, {}).setdefault(line.parent.key, line.parent)
        return cls(chain[0], {key: list(found.values()) for key, found in parents.items()})

    def parents_of(self, child: Ancestor) -> Sequence[Ancestor]:
        return self.parents.get(child.key, ())

    def nearest_first(self) -> list[Ancestor]:
        """List each ancestor once, generation by generation, with a base before the other parents."""
        found, seen = [self.top], {self.top.key}
        for child in found:
            new = [parent for parent in self.parents_of(child) if parent.key not in seen]
            found += new
            seen.update(parent.key for parent in new)
        return found[1:]
