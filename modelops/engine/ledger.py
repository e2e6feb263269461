"""The ledger: what a job did to every tensor, other value and sidecar. The runner builds it, not the steps."""

import hashlib
import re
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
from modelops.tensors.parts import Part, Trace
from modelops.tensors.tensor import Tensor

Kind: TypeAlias = Literal["tensor", "value", "sidecar"]
Action: TypeAlias = Literal["kept", "renamed", "changed", "dropped", "added", "split", "joined", "rearranged"]
RELAID: tuple[Action, ...] = ("split", "joined", "rearranged")
"""The actions that move a tensor's elements, and whose entries say where."""
ACTIONS: tuple[Action, ...] = ("kept", "renamed", "changed", "dropped", "added", *RELAID)
_ROWS = re.compile(r"[0-9]+:[0-9]+")
_ORDER = "<the order of the keys>"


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
    parts: tuple[Part, ...] = ()


@dataclass(frozen=True)
class Group:
    """Entries that differ only in their numbers, or in the last parts of their names."""

    kind: Kind
    action: Action
    path: str
    origin: str
    count: int
    parts: tuple[Part, ...] = ()
    """For tensors whose elements moved: every origin, with its rows."""


@dataclass(frozen=True)
class Ledger:
    entries: tuple[Entry, ...]

    @property
    def is_all_kept(self) -> bool:
        return all(entry.action == "kept" for entry in self.entries)

    def counts(self) -> dict[str, int]:
        tally = Counter(entry.action for entry in self.entries if entry.kind == "tensor")
        has_relaid = any(tally[action] for action in RELAID)
        return {f"tensors.{action}": tally[action] for action in ACTIONS if has_relaid or action not in RELAID}

    def undeclared(self, effects: Effects) -> list[str]:
        found = []
        for entry in self.entries:
            old = entry.origins[0] if entry.origins and entry.action != "added" else entry.path
            if entry.action == "kept" or entry.path == _ORDER:
                continue
            if entry.action in ("changed", *RELAID):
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
        order: tuple[Action, ...] = (*RELAID, "changed", "renamed", "added", "dropped", "kept")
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
    found: dict[object, list[Entry]] = {}
    for entry in entries:
        paths = (pattern_of(entry.path, level), pattern_of(_moved_from(entry), level))
        found.setdefault((entry.kind, *paths, _outline(entry.parts, level)), []).append(entry)
    return [_group(same, level if len(same) > 1 else 0) for same in found.values()]


def _group(same: list[Entry], level: int) -> Group:
    first, *others = (tuple(replace(part, origin=pattern_of(part.origin, level)) for part in e.parts) for e in same)
    parts = first if all(other == first for other in others) else _outline(first, level)
    paths = pattern_of(same[0].path, level), pattern_of(_moved_from(same[0]), level)
    return Group(same[0].kind, same[0].action, *paths, len(same), parts)


def _outline(parts: tuple[Part, ...], level: int) -> tuple[Part, ...]:
    """The parts with `#` for their rows, as for the layers of a stack, which differ in nothing else."""
    masked = (
        Part(pattern_of(part.origin, level), *(_ROWS.sub("#:#", text) for text in (part.taken, part.placed, part.how)))
        for part in parts
    )
    return tuple(dict.fromkeys(masked))


def _moved_from(entry: Entry) -> str:
    return entry.origins[0] if entry.origins and entry.origins[0] != entry.path else ""


def with_own_origins(checkpoint: Checkpoint) -> Checkpoint:
    """Mark each tensor with its own path, so that it can be followed through a step."""
    return checkpoint.map_tensors(
        lambda path, tensor: replace(tensor, origins=(path,), parts=tensor.parts or (Trace(path),))
    )


def main_origin(tensor: Tensor) -> str | None:
    """Return the path in the base checkpoint that a tensor mainly comes from, or None."""
    return next((origin for origin in tensor.origins if not is_foreign(origin)), None)


def build_ledger(before: Contents, after: Contents, *, by_hash: bool) -> Ledger:
    """Compare two snapshots. The origins of the tensors in `after` are paths in `before` or in other parents.

    Without `by_hash` no tensor is read, and every computed tensor counts as changed.
    """
    sidecars = [_file_marks(before, after), _file_marks(after, before)]
    ledger = Ledger(
        (
            *_tensor_entries(before.tensors, after.tensors, by_hash),
            *_hashed_entries("value", before.values, after.values),
            *_hashed_entries("sidecar", *sidecars),
        )
    )
    if ledger.is_all_kept and list(before.tensors) != list(after.tensors):
        return Ledger((*ledger.entries, Entry("value", "changed", _ORDER)))
    return ledger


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
    after = {path: _with_exact_origins(tensor, before) for path, tensor in after.items()}
    # Each source tensor is matched with at most one result: the one at its own path, or else the first made from it.
    mains = {path: main for path, tensor in after.items() if (main := main_origin(tensor)) is not None}
    heirs = {path: path for path, main in mains.items() if main == path}
    for path, main in mains.items():
        heirs.setdefault(main, path)
    continues = {heir: origin for origin, heir in heirs.items()}
    views = {path: tensor for path, tensor in after.items() if _is_a_view(tensor, before.get(mains.get(path, "")))}
    uses = Counter(origin for tensor in views.values() for origin in tensor.origins)
    for path in after:
        if path not in continues and path in before and not (path in heirs or path in views or path in uses):
            continues[path] = heirs[path] = path

    for path, tensor in after.items():
        if path in views:
            yield _view_entry(path, tensor, before, uses)
            continue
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
        if path not in heirs and path not in uses:
            yield Entry("tensor", "dropped", path, (), repr(tensor))


def _with_exact_origins(tensor: Tensor, before: Mapping[str, Tensor]) -> Tensor:
    """Leave out the origins of which a split has left the tensor nothing."""
    gone = {origin for part in tensor.parts for origin in part.parted_from} - {part.origin for part in tensor.parts}
    # Parts name paths in the job's source, whose own tensors have no parts.
    if not gone or any(before[origin].parts for origin in tensor.origins if origin in before):
        return tensor
    return replace(tensor, origins=tuple(origin for origin in tensor.origins if origin not in gone))


def _is_a_view(tensor: Tensor, source: Tensor | None) -> bool:
    """Whether the tensor's elements have moved since it was `source`."""
    if source is None or (source.parts == tensor.parts and source.shape == tensor.shape):
        return False
    return not all(part.is_plain for part in tensor.parts)


def _view_entry(path: str, tensor: Tensor, before: Mapping[str, Tensor], uses: Mapping[str, int]) -> Entry:
    sources = [origin for origin in tensor.origins if origin in before]
    old = before[sources[0]]
    action: Action = "rearranged" if old.numel == tensor.numel else "changed"
    if len(sources) > 1:
        action = "joined"
    elif uses[sources[0]] > 1 and any(part.taken or "take " in part.how for part in tensor.parts):
        action = "split"
    # A tensor that an earlier step made afresh has parts under that step's paths, which mean nothing here.
    traces = tensor.parts if {part.origin for part in tensor.parts} <= {"", *tensor.origins} else ()
    parts = tuple(Part(trace.origin, trace.taken, trace.placed, trace.how) for trace in traces)
    detail = repr(tensor) if action == "joined" else f"{old!r} -> {tensor!r}"
    return Entry("tensor", action, path, tensor.origins, "; ".join([detail, *map(str, parts)]), parts)


def _hashed_entries(kind: Kind, before: Mapping[str, str], after: Mapping[str, str]) -> Iterator[Entry]:
    for path, sha256 in after.items():
        yield Entry(kind, "added" if path not in before else "kept" if before[path] == sha256 else "changed", path)
    yield from (Entry(kind, "dropped", path) for path in before if path not in after)
