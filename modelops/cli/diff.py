"""The `diff` command."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from modelops.cli import options
from modelops.cli.replies import Reply, columns, first_rows, sections
from modelops.cli.result_text import ledger_lines
from modelops.core.errors import CheckError
from modelops.core.text import counted, number_text, some

if TYPE_CHECKING:
    from modelops.core.comparison import Change


def diff(
    before: options.Ref,
    after: options.Ref,
    files: Annotated[
        list[str] | None,
        typer.Option("--file", metavar="NAME", help="The checkpoint in the first folder; again for the second."),
    ] = None,
    everything: Annotated[bool, typer.Option("--all", help="List every tensor, instead of patterns.")] = False,
    check: Annotated[bool, typer.Option("--check", help="Exit with 3 if they differ.")] = False,
    tracking_uri: options.TrackingUri = None,
) -> Reply:
    """Compare two checkpoints: renames, changes, additions and removals."""
    from modelops.core.ledger import Entry, Ledger
    from modelops.operations.diff import diff

    if len(files := files or []) > 2:
        raise typer.BadParameter("give it at most twice.", param_hint="--file")
    file, after_file = [*files, None, None][:2]
    found = diff(before, after, file=file, after_file=after_file, tracking_uri=tracking_uri)
    if found.identical and check and found.not_compared:
        message = f"{found.before} and {found.after} may differ in their values of {some(found.not_compared)}."
        raise CheckError(message, "modelops cannot read those. The rest is identical, as `diff` without --check shows.")
    if found.identical:
        return Reply(found, f"{found.before} and {found.after} are identical")

    entries = [Entry("tensor", "renamed", item.after, (item.before,)) for item in found.renamed]
    entries += [Entry("tensor", "added", path) for path in found.added]
    entries += [Entry("tensor", "dropped", path) for path in found.removed]
    groups = Ledger(tuple(entries)).groups(None if everything else 24)
    counts = {"renamed": found.renamed, "changed": found.changed, "added": found.added, "removed": found.removed}
    summary = ", ".join([f"{found.kept:,} kept", *(f"{len(items):,} {word}" for word, items in counts.items())])
    values = [(item.action, item.path, " -> ".join(filter(None, [item.before, item.after]))) for item in found.values]
    sidecars = [
        line
        for item in found.sidecars
        for line in [*columns([(item.action, item.name)]), *columns(zip(item.lines), "    ")]
    ]
    lines = sections(
        ("Changed", first_rows([(change.path, _extent(change)) for change in found.changed], everything)),
        ("Renamed, added and removed", [line.replace("dropped", "removed", 1) for line in ledger_lines(groups)]),
        ("Other values", first_rows(values, everything)),
        ("Sidecars", sidecars),
    )
    text = "\n".join([f"{found.before} -> {found.after}", f"  tensors: {summary}", *lines])
    return Reply(found, text, CheckError.exit_code if check else 0)


def _extent(change: Change) -> str:
    parts = [] if change.before == change.after else [f"{change.before} -> {change.after}"]
    if change.rows and change.row_count and change.elements:
        more = f" and {change.row_count - 8:,} more" if change.row_count > 8 else ""
        parts.append(f"{counted(change.elements, 'value')} in rows {some(change.rows[:8], 8)}{more}")
    if change.max_abs_difference is not None:
        parts.append(f"largest difference {number_text(change.max_abs_difference)}")
    return "; ".join(parts)
