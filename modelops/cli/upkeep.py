"""The commands that look after a store."""

import shlex
from contextlib import suppress
from typing import Annotated

import typer

import modelops
from modelops.base.errors import CheckError, InputError, StoreError
from modelops.base.text import command, counted, some
from modelops.cli import options
from modelops.cli.replies import Reply, announce, columns, sections


def status(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="One model. Else all of them.")] = None,
    check: Annotated[bool, typer.Option("--check", help="Exit with 3 if one is behind and not migrated.")] = False,
    plugins: options.Plugins = None,
    tracking_uri: options.TrackingUri = None,
) -> Reply:
    """List the versions whose layout is behind, and whether they have been migrated."""
    found = modelops.status(name, plugins=plugins or (), tracking_uri=tracking_uri)
    rows = []
    for item in found.behind:
        errors = "".join(f"; the rule {rule} failed: {' '.join(error.split())}" for rule, error in item.errors.items())
        state = f"migrated to {some(item.migrated_to)}" if item.migrated else f"not migrated{errors}"
        rows.append((item.ref, f"{item.layout} -> {item.newest}", state))
    unreadable = [(item.ref, " ".join(item.error.split())) for item in found.unreadable]
    lines = [f"{counted(found.versions, 'version')}: {len(rows):,} behind, of which {found.pending:,} not migrated."]
    by_layout = [
        (model, "no known layout" if layout == "unknown" else layout, some((f"v{n}" for n in sorted(numbers)), 12))
        for model, layouts in sorted(found.layouts.items())
        for layout, numbers in sorted(layouts.items())
    ]
    downgraded = [f"  {some(found.downgraded, 20)}"] if found.downgraded else []
    lines += sections(("Layouts", columns(by_layout)), ("Downgraded on purpose", downgraded))
    lines += sections(("Behind", columns(rows)), ("Could not be read", columns(unreadable)))
    if found.pending:
        one = command("transform", "--model", "REF", *(word for path in plugins or () for word in ("--plugin", path)))
        lines += ["", f"Migrate one with {one}, or all with a rule and `modelops hooks reconcile --wait`."]
    # A version that holds no checkpoint cannot be behind. One that is damaged or out of reach may be.
    unknown = [item.exit_code for item in found.unreadable if item.exit_code != InputError.exit_code]
    code = CheckError.exit_code if found.pending else max(unknown, default=0)
    return Reply(found, "\n".join(lines), code if check else 0)


def ui(
    port: Annotated[
        int | None, typer.Option("--port", metavar="N", min=0, max=65535, help="Else 5000. 0 picks a free one.")
    ] = None,
    tracking_uri: options.TrackingUri = None,
) -> None:
    """Run MLflow's server on loopback, on the current store, ready for webhooks."""
    from modelops.operations.ui import Started, ui

    def on_ready(started: Started) -> None:
        lines = [
            f"The MLflow UI for {started.store} is at {started.url}",
            "Writes straight to the database fire no webhook. To go through the server:",
            "",
            f"  export MLFLOW_TRACKING_URI={shlex.quote(started.tracking_uri)}",
        ]
        announce(Reply(started, "\n".join(lines)))

    with suppress(KeyboardInterrupt):
        ui(on_ready, port=port, tracking_uri=tracking_uri)


def doctor(tracking_uri: options.TrackingUri = None) -> Reply:
    """Check the store, its artifacts, S3 and the webhook, and say how to mend each."""
    health, rows = modelops.doctor(tracking_uri=tracking_uri), []
    for check in health.checks:
        rows.append((check.name, str(check.outcome), check.detail))
        rows += [("", "", f"hint: {check.hint}")] if check.hint else []
    return Reply(health, "\n".join(columns(rows, indent="")), 0 if health.ok else StoreError.exit_code)
