"""The ledger: what a job did to every tensor, other value and sidecar. The runner builds it, not the steps."""

import hashlib
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal, TypeAlias

from modelops.base.path_patterns import LEVELS, pattern_of
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.tree import leaves, value_sha256
from modelops.engine.parent_parameters import is_foreign
from modelops.engine.step import Effects
from modelops.tensors.data import Data
from modelops.tensors.tensor import Tensor

Kind: TypeAlias = Literal["tensor", "value", "sidecar"]
Action: TypeAlias = Literal["kept", "renamed", "changed", "dropped", "added"]
ACTIONS: tuple[Action, ...] = ("kept", "renamed", "changed", "dropped", "added")


@dataclass(frozen=True)
class Contents:
    """A flat snapshot of a checkpoint: tensors by path, and the hashes of everything else."""

    tensors: Mapping[str, Tensor]
    values: Mapping[str, str]
    sidecars: Mapping[str, str]
    carried: Mapping[str, Data]
    checkpoint: Checkpoint = field(repr=False, compare=False)
    """The checkpoint that this is a snapshot of. Its nesting is needed to tell weights from other tensors."""

    def file_hashes(self) -> dict[str, str]:
        """Return the SHA-256 of each sidecar and carried file, reading any that has not been read yet."""
        return {**self.sidecars, **{path: data.facts().sha256 for path, data in self.carried.items()}}

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> "Contents":
        tensors, values = {}, {}
        for path, leaf in leaves(checkpoint.tree):
            if isinstance(leaf, Tensor):
                tensors[path] = leaf
            else:
                values[path] = value_sha256(leaf)
        return cls(tensors, values, sidecar_hashes(checkpoint.sidecars), checkpoint.carried, checkpoint)


def sidecar_hashes(sidecars: Mapping[str, bytes]) -> dict[str, str]:
    return {name: hashlib.sha256(content).hexdigest() for name, content in sidecars.items()}


@dataclass(frozen=True, slots=True)
class Entry:
    kind: Kind
    action: Action
    path: str
    """The entry's path in the result or, if it was dropped, in the source."""
    origins: tuple[str, ...] = ()
    detail: str = ""


@dataclass(frozen=True)
class Group:
    """Entries that differ only in their numbers, or in the last parts of their names."""

    kind: Kind
    action: Action
    path: str
    origin: str
    count: int


@dataclass(frozen=True)
class Ledger:
    entries: tuple[Entry, ...]

    @property
    def is_all_kept(self) -> bool:
        return all(entry.action == "kept" for entry in self.entries)

    def counts(self) -> dict[str, int]:
        tally = Counter(entry.action for entry in self.entries if entry.kind == "tensor")
        return {f"tensors.{action}": tally[action] for action in ACTIONS}

    def undeclared(self, effects: Effects) -> list[str]:
        found = []
        for entry in self.entries:
            old = entry.origins[0] if entry.origins and entry.action != "added" else entry.path
            if entry.action == "kept":
                continue
            if entry.action == "changed":
                if not (effects.allows("changed", old) or effects.allows("changed", entry.path)):
                    found.append(f"changed {entry.path}")
                if old != entry.path and not effects.allows("renamed", old):
                    found.append(f"renamed {old}")
            elif not effects.allows(entry.action, old):
                found.append(f"{entry.action} {old}")
        return found

    @cached_property
    def overview(self) -> list[Group]:
        """The groups that a report and a result show."""
        return self.groups(24)

    def groups(self, limit: int | None) -> list[Group]:
        """Group the entries by path pattern, as finely as fits in `limit` rows. Kept entries come last."""
        order = ("changed", "renamed", "added", "dropped", "kept")
        by_action = {action: [entry for entry in self.entries if entry.action == action] for action in order}
        levels = dict.fromkeys(order, 0)
        rows = {action: _grouped(by_action[action], 0) for action in order}
        # The action with the most rows is condensed first, so that a few changes stay visible among many renames.
        while limit is not None and sum(map(len, rows.values())) > limit:
            coarser = [action for action in reversed(order) if levels[action] < len(LEVELS) - 1]
            if not coarser:
                break
            action = max(coarser, key=lambda action: len(rows[action]))
            levels[action] += 1
            rows[action] = _grouped(by_action[action], levels[action])
        return [group for action in order for group in rows[action]]


def _grouped(entries: list[Entry], level: int) -> list[Group]:
    found: dict[tuple[Kind, Action, str, str], list[Entry]] = {}
    for entry in entries:
        key = (entry.kind, entry.action, pattern_of(entry.path, level), pattern_of(_moved_from(entry), level))
        found.setdefault(key, []).append(entry)
    return [
        Group(*key, len(same)) if len(same) > 1 else Group(key[0], key[1], same[0].path, _moved_from(same[0]), 1)
        for key, same in found.items()
    ]


def _moved_from(entry: Entry) -> str:
    return entry.origins[0] if entry.origins and entry.origins[0] != entry.path else ""


def with_own_origins(checkpoint: Checkpoint) -> Checkpoint:
    """Mark each tensor with its own path, so that it can be followed through a step."""
    return checkpoint.map_tensors(lambda path, tensor: replace(tensor, origins=(path,)))


def main_origin(tensor: Tensor) -> str | None:
    """Return the path in the base checkpoint that a tensor mainly comes from, or None."""
    return next((origin for origin in tensor.origins if not is_foreign(origin)), None)


def build_ledger(before: Contents, after: Contents, *, by_hash: bool) -> Ledger:
    """Compare two snapshots. The origins of the tensors in `after` are paths in `before` or in other parents.

    Without `by_hash` no tensor is read, and every computed tensor counts as changed.
    """
    sidecars = [_file_marks(before, after), _file_marks(after, before)]
    return Ledger(
        (
            *_tensor_entries(before.tensors, after.tensors, by_hash),
            *_hashed_entries("value", before.values, after.values),
            *_hashed_entries("sidecar", *sidecars),
        )
    )


def _file_marks(side: Contents, other: Contents) -> dict[str, str]:
    """Return a value to compare for each sidecar and carried file of `side`.

    No step can edit a carried file, so one is read and hashed only if `other` has a different file at its path.
    """
    marks = {
        path: data.facts().sha256 if path in other.sidecars or other.carried.get(path, data) is not data else "unread"
        for path, data in side.carried.items()
    }
    return {f"sidecar:{name}": mark for name, mark in {**side.sidecars, **marks}.items()}


def _tensor_entries(before: Mapping[str, Tensor], after: Mapping[str, Tensor], by_hash: bool) -> Iterator[Entry]:
    # Each source tensor is matched with at most one result: the one at its own path, or else the first made from it.
    mains = {path: main for path, tensor in after.items() if (main := main_origin(tensor)) is not None}
    heirs = {path: path for path, main in mains.items() if main == path}
    for path, main in mains.items():
        heirs.setdefault(main, path)
    continues = {heir: origin for origin, heir in heirs.items()}
    for path in after:
        if path not in continues and path in before and path not in heirs:
            continues[path] = heirs[path] = path

    for path, tensor in after.items():
        if path not in continues:
            yield Entry("tensor", "added", path, tensor.origins, repr(tensor))
            continue
        origin = continues[path]
        old = before[origin]
        same = tensor.equals(old) if by_hash else (tensor.data is old.data and tensor.shape == old.shape)
        action: Action = "changed" if not same else "kept" if origin == path else "renamed"
        detail = repr(tensor) if (old.dtype, old.shape) == (tensor.dtype, tensor.shape) else f"{old!r} -> {tensor!r}"
        yield Entry("tensor", action, path, tuple(dict.fromkeys((origin, *tensor.origins))), detail)
    for path, tensor in before.items():
        if path not in heirs:
            yield Entry("tensor", "dropped", path, (), repr(tensor))


def _hashed_entries(kind: Kind, before: Mapping[str, str], after: Mapping[str, str]) -> Iterator[Entry]:
    for path, sha256 in after.items():
        yield Entry(kind, "added" if path not in before else "kept" if before[path] == sha256 else "changed", path)
    yield from (Entry(kind, "dropped", path) for path in before if path not in after)
