"""The command that takes a version to another registry."""

from typing import Annotated

import typer

import modelops
from modelops.base.text import without_credentials
from modelops.cli import options
from modelops.cli.history import Expect
from modelops.cli.replies import Reply, columns


def copy(
    context: typer.Context,
    source: Annotated[str, typer.Argument(metavar="SOURCE", help="A version, or a folder that copy wrote.")],
    to_uri: Annotated[str | None, typer.Option("--to-uri", metavar="URI", help="The MLflow store to copy to.")] = None,
    output: Annotated[str | None, typer.Option("--output", metavar="FOLDER", help="A new folder, instead.")] = None,
    name: Annotated[str | None, typer.Option("--name", metavar="NAME", help="The model. Else the source's.")] = None,
    alias: options.Alias = None,
    expect: Expect = None,
    accept: options.Accept = None,
    tracking_uri: options.TrackingUri = None,
) -> Reply:
    """Copy a version to another registry, with its history."""
    made = modelops.copy(**options.arguments(context))
    target = f"{made.ref} in {without_credentials(to_uri)}" if to_uri else made.output
    accepted = ", ".join(check.name for check in made.checks if check.outcome == "accepted")
    facts = {"fingerprint": made.fingerprint, "accepted": accepted, "alias": made.alias}
    lines = columns((key, value) for key, value in facts.items() if value)
    return Reply(made, "\n".join([f"{made.status}: {made.source} -> {target}", *lines]))
