"""`modelops diff`: how any two checkpoints differ."""

import difflib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from typing import Literal, TypeAlias

from modelops.base.arguments import checked_arguments
from modelops.base.errors import InputError
from modelops.base.progress import track
from modelops.base.text import decode_text, short_text
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.findings import notes_in
from modelops.checkpoint.tree import leaves
from modelops.engine.ledger import Contents
from modelops.jobs.source.resolve import RefLike
from modelops.jobs.source.source import Source, open_source
from modelops.registry.client.store import Store
from modelops.tensors.comparison import Change, compare, pair_renames
from modelops.tensors.scanning import scan

Action: TypeAlias = Literal["changed", "added", "removed"]
_SIDECAR_LINES = 60


@dataclass(frozen=True)
class Rename:
    """A tensor that has the same bytes under another path."""

    before: str
    after: str


@dataclass(frozen=True)
class ValueChange:
    """A value other than a tensor that differs. `before` and `after` are shortened reprs, or None where absent."""

    path: str
    action: Action
    before: str | None
    after: str | None


@dataclass(frozen=True)
class SidecarChange:
    name: str
    action: Action
    lines: Sequence[str]
    """The first lines of a unified diff. Empty unless the file is a text sidecar in both checkpoints."""


@dataclass(frozen=True, kw_only=True)
class Difference:
    """The result of `diff`: how the tensors, other values and sidecars of two checkpoints differ."""

    before: str
    after: str
    identical: bool
    kept: int
    """How many tensors are unchanged. `renamed`, `changed`, `added` and `removed` also cover only tensors."""
    renamed: Sequence[Rename]
    changed: Sequence[Change]
    added: Sequence[str]
    removed: Sequence[str]
    values: Sequence[ValueChange]
    sidecars: Sequence[SidecarChange]
    not_compared: Sequence[str]
    """The classes whose values could not be read even as inert records."""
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
    """Compare two checkpoints by reading their stored bytes.

    Args:
        before: The first checkpoint: a version, a path or a URI.
        after: The checkpoint to compare it with.
        file: Which checkpoint to read, if `before` holds several.
        after_file: Which checkpoint to read, if `after` holds several.
        tracking_uri: The MLflow store. By default, `MLFLOW_TRACKING_URI` or else `./mlflow.db`.

    Raises:
        InputError: One of them cannot be read as a checkpoint.
        CheckError: One of them fails a CRC.
        StoreError: The registry or the storage failed.
    """
    store = Store.at(tracking_uri)
    with _opened(store, before, file) as first, _opened(store, after, after_file) as second:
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
            not_compared=sorted({item.name for side in (first, second) for item in side.checkpoint.reading.left_out}),
            warnings=notes_in([*first.checkpoint.findings, *second.checkpoint.findings], warnings=True),
        )


@contextmanager
def _opened(store: Store, ref: RefLike, file: str | None) -> Iterator[Source]:
    """Open a checkpoint, reading the values of unknown classes as inert records where that is possible.

    If they were dropped, two files that differ only in those values would be reported as identical.
    """
    with open_source(store, ref, file, True) as source:
        left_out = source.checkpoint.reading.left_out
        with suppress(InputError):
            whole = Source.pick(source.origin, file, True, ("*",)) if left_out else source
            if whole.checkpoint.reading.left_out != left_out:
                source = whole
        yield source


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
    except (InputError, KeyError):  # a model folder's carried files are not in `sidecars`, and are never loaded
        return []
    return list(islice(difflib.unified_diff(old, new, lineterm="", n=1), 2, 2 + _SIDECAR_LINES))
