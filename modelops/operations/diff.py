"""`modelops diff`: how any two checkpoints differ."""

import difflib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Literal, TypeAlias

from modelops.core.arguments import checked_arguments
from modelops.core.checkpoint import Checkpoint
from modelops.core.comparison import Change, compare, pair_renames
from modelops.core.errors import InputError
from modelops.core.findings import notes_in
from modelops.core.ledger import Contents
from modelops.core.progress import track
from modelops.core.tensor_stream import scan
from modelops.core.text import decode_text, short_text
from modelops.core.tree import leaves
from modelops.pipeline.resolve import RefLike
from modelops.pipeline.source import open_source
from modelops.registry.store import Store

Action: TypeAlias = Literal["changed", "added", "removed"]
_SIDECAR_LINES = 60


@dataclass(frozen=True)
class Rename:
    before: str
    after: str


@dataclass(frozen=True)
class ValueChange:
    path: str
    action: Action
    before: str | None
    after: str | None


@dataclass(frozen=True)
class SidecarChange:
    name: str
    action: Action
    lines: Sequence[str]
    """The start of a unified diff, if both are text."""


@dataclass(frozen=True, kw_only=True)
class Difference:
    before: str
    after: str
    identical: bool
    kept: int
    """This and the next four are about tensors."""
    renamed: Sequence[Rename]
    changed: Sequence[Change]
    added: Sequence[str]
    removed: Sequence[str]
    values: Sequence[ValueChange]
    sidecars: Sequence[SidecarChange]
    warnings: Sequence[str]


@checked_arguments
def diff(
    before: RefLike,
    after: RefLike,
    *,
    file: str | None = None,
    after_file: str | None = None,
    tracking_uri: str | None = None,
) -> Difference:
    """Compare the bytes that two refs hold now.

    Args:
        before: A version, a path or a URI.
        after: Another.
        file: Which checkpoint to read, if `before` holds several.
        after_file: The same for `after`.
        tracking_uri: The MLflow store.

    Raises:
        InputError: One of them cannot be read as a checkpoint.
        CheckError: One of them fails a CRC.
        StoreError: The registry or the storage failed.
    """
    store = Store.at(tracking_uri)
    with open_source(store, before, file, True) as first, open_source(store, after, after_file, True) as second:
        old, new = Contents.of(first.checkpoint), Contents.of(second.checkpoint)
        removed = {path: tensor for path, tensor in old.tensors.items() if path not in new.tensors}
        added = {path: tensor for path, tensor in new.tensors.items() if path not in old.tensors}
        for source, tensors in ((first, removed), (second, added)):
            scan(tensors.values(), f"Reading {source.label}")
        renames, changed = pair_renames(removed, added), _changes(old, new)
        values = list(_value_changes(first.checkpoint, second.checkpoint, old, new))
        sidecars = [
            SidecarChange(
                name, action, _text_diff(name, first.checkpoint, second.checkpoint) if action == "changed" else ()
            )
            for name, action in _actions(old.file_hashes(), new.file_hashes())
        ]
        moved = set(renames.values())
        return Difference(
            before=first.label,
            after=second.label,
            identical=not (removed or added or changed or values or sidecars),
            kept=len(new.tensors) - len(added) - len(changed),
            renamed=[Rename(source, target) for target, source in renames.items()],
            changed=changed,
            added=[path for path in added if path not in renames],
            removed=[path for path in removed if path not in moved],
            values=values,
            sidecars=sidecars,
            warnings=notes_in([*first.checkpoint.findings, *second.checkpoint.findings], warnings=True),
        )


def _changes(old: Contents, new: Contents) -> list[Change]:
    shared = {path: tensor for path, tensor in new.tensors.items() if path in old.tensors}
    found = {}
    with track("Comparing", sum(tensor.nbytes for tensor in shared.values())) as advance:
        for path in sorted(shared, key=lambda path: shared[path].data.position):
            found[path] = compare(path, old.tensors[path], shared[path])
            advance(shared[path].nbytes)
    return [change for path in shared if (change := found[path])]


def _actions(old: Mapping[str, str], new: Mapping[str, str]) -> Iterator[tuple[str, Action]]:
    for key in {**old, **new}:
        if old.get(key) != new.get(key):
            yield key, "added" if key not in old else "removed" if key not in new else "changed"


def _value_changes(first: Checkpoint, second: Checkpoint, old: Contents, new: Contents) -> Iterator[ValueChange]:
    before, after = dict(leaves(first.tree)), dict(leaves(second.tree))
    for path, action in _actions(old.values, new.values):
        was = None if action == "added" else short_text(before[path])
        yield ValueChange(path, action, was, None if action == "removed" else short_text(after[path]))


def _text_diff(name: str, first: Checkpoint, second: Checkpoint) -> list[str]:
    try:
        old, new = (decode_text(checkpoint.sidecars[name], name).splitlines() for checkpoint in (first, second))
    except (InputError, KeyError):  # a carried file is never loaded
        return []
    return list(islice(difflib.unified_diff(old, new, lineterm="", n=1), 2, 2 + _SIDECAR_LINES))
