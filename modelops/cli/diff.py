"""The `diff` command."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

import modelops
from modelops.base.errors import CheckError
from modelops.base.path_patterns import by_pattern
from modelops.base.text import counted, number_text, some
from modelops.cli import options
from modelops.cli.replies import Reply, columns, sections
from modelops.cli.result_text import ledger_rows
from modelops.cli.tables import cut_to_width, fitted

if TYPE_CHECKING:
    from modelops.tensors.comparison import Change


def diff(
    before: options.Ref,
    after: options.Ref,
    files: options.TwoFiles = None,
    everything: Annotated[bool, typer.Option("--all", help="List every tensor, instead of patterns.")] = False,
    check: Annotated[bool, typer.Option("--check", help="Exit with 3 if they differ.")] = False,
    tracking_uri: options.TrackingUri = None,
) -> Reply:
    """Compare two checkpoints: renames, changes, additions and removals."""
    from modelops.engine.ledger import Entry, Ledger

    file, after_file = options.two_files(files)
    found = modelops.diff(before, after, file=file, after_file=after_file, tracking_uri=tracking_uri)
    if found.identical and check and found.not_compared:
        message = f"{found.before} and {found.after} may differ in their values of {some(found.not_compared)}."
        raise CheckError(message, "modelops cannot read those. The rest is identical, as `diff` without --check shows.")
    if found.identical:
        return Reply(found, f"{found.before} and {found.after} are identical")

    entries = [Entry("tensor", "renamed", item.after, (item.before,)) for item in found.renamed]
    entries += [Entry("tensor", "added", path) for path in found.added]
    entries += [Entry("tensor", "dropped", path) for path in found.removed]
    groups = Ledger(tuple(entries)).groups(None if everything else 20)
    counts = {"renamed": found.renamed, "changed": found.changed, "added": found.added, "removed": found.removed}
    summary = ", ".join([f"{found.kept:,} kept", *(f"{len(items):,} {word}" for word, items in counts.items())])
    values = [(item.action, item.path, " -> ".join(filter(None, [item.before, item.after]))) for item in found.values]
    sidecars = [
        line
        for item in found.sidecars
        for line in [*columns([(item.action, item.name)]), *columns(zip(item.lines), "    ")]
    ]
    changes = by_pattern(found.changed, lambda change: change.path, None if everything else 20)
    moves = [(action.replace("dropped", "removed"), *rest) for action, *rest in ledger_rows(groups)]
    lines = sections(
        ("Changed", fitted([(name, _extents(same)) for name, same in changes.items()], everything)),
        ("Renamed, added and removed", fitted(moves, everything)),
        ("Other values", fitted(values, everything)),
        ("Sidecars", sidecars),
    )
    text = cut_to_width([f"{found.before} -> {found.after}", f"  tensors: {summary}", *lines], everything)
    return Reply(found, text, CheckError.exit_code if check else 0)


def _extents(changes: list[Change]) -> str:
    if len(changes) == 1:
        return _extent(changes[0])
    types = {(change.before.partition("[")[0], change.after.partition("[")[0]) for change in changes}
    gaps = [change.max_abs_difference for change in changes if change.max_abs_difference is not None]
    parts = [counted(len(changes), "tensor"), *(f"{old} -> {new}" for old, new in sorted(types) if old != new)]
    if reshaped := sum(change.before.partition("[")[2] != change.after.partition("[")[2] for change in changes):
        parts.append(f"{reshaped:,} with another shape")
    return "; ".join([*parts, *([f"largest difference {number_text(max(gaps))}"] if gaps else [])])


def _extent(change: Change) -> str:
    parts = [] if change.before == change.after else [f"{change.before} -> {change.after}"]
    if change.rows and change.row_count and change.elements:
        more = f" and {change.row_count - 8:,} more" if change.row_count > 8 else ""
        parts.append(f"{counted(change.elements, 'value')} in rows {some(change.rows[:8], 8)}{more}")
    if change.max_abs_difference is not None:
        parts.append(f"largest difference {number_text(change.max_abs_difference)}")
    return "; ".join(parts)
