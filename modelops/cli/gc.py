"""The `gc` command."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from modelops.base.text import counted, size_text
from modelops.cli import options
from modelops.cli.replies import Reply, columns, jsonable, say_error, sections

if TYPE_CHECKING:
    from modelops.jobs.reclaim import Cleanup, StoredFolder


def gc(
    older_than: Annotated[
        str, typer.Option("--older-than", metavar="AGE", help="Spare what was stored more recently, as 12h, 7d or 0.")
    ] = "1d",
    yes: Annotated[bool, typer.Option("--yes", help="Delete for good. Without it, nothing is changed.")] = False,
    tracking_uri: options.TrackingUri = None,
) -> Reply:
    """List, or delete, the stored models that no version refers to.

    Also abandoned runs' files and uploads, finished hook jobs and dead workers' lock files.
    Runs and their reports stay. Versions in other registries and workspaces are not seen.
    """
    from modelops.operations.gc import collect

    found, error = collect(older_than, yes, tracking_uri)
    lines = [_summary(found)]
    for heading, status in (("Unused", "unused"), ("Deleted", "deleted"), ("Failed", "failed"), ("Spared", "spared")):
        rows = [_row(folder) for folder in (*found.unused, *found.spared) if folder.status == status]
        lines += sections((heading, columns(rows)))
    if pruned := [counted(count, noun) for noun, count in found.pruned.items() if count]:
        lines += ["", f"{'Pruned' if found.deleted else 'To prune'}: {', '.join(pruned)}."]
    if not yes and (found.unused or pruned):
        lines += ["", "Nothing was changed. Add --yes to delete what is unused, for good."]
    if error is None:
        return Reply(found, "\n".join(lines))
    # The listing is still useful after an error, so the error is added to the reply instead of raised.
    say_error(error.message, error.hint)
    failure = {"error": error.message, "hint": error.hint, "retryable": error.retryable}
    return Reply(jsonable(found) | failure, "\n".join(lines), error.exit_code)


def _summary(found: Cleanup) -> str:
    state = "deleted" if found.deleted else "unused"
    count = counted(sum(folder.status == state for folder in found.unused), "folder")
    return f"{count} {state} ({size_text(found.bytes)}), {len(found.spared):,} spared, {found.in_use:,} in use."


def _row(folder: StoredFolder) -> tuple[str, ...]:
    uploads = f" ({counted(folder.uploads, 'upload')})" if folder.uploads else ""
    size = size_text(folder.bytes) + uploads if folder.files or folder.uploads else "-"
    name = f"was {folder.name}" if folder.kind == "model" else f"{folder.name} (unfinished)"
    return name, size, folder.changed[:10], " ".join((folder.reason or folder.location).split())
