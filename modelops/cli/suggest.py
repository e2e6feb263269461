"""The `suggest` command."""

from typing import Annotated

import typer

import modelops
from modelops.base.errors import CheckError
from modelops.base.text import counted
from modelops.cli import options
from modelops.cli.replies import Reply, columns, sections


def suggest(
    old: Annotated[str, typer.Argument(metavar="OLD", help=f"The checkpoint to migrate: {options.REF_HELP}")],
    new: Annotated[str, typer.Argument(metavar="NEW", help="One of the new code, with the same or fresh values.")],
    output: Annotated[
        str | None, typer.Option("--output", metavar="RECIPE", help="Write the recipe here, instead of printing it.")
    ] = None,
    overwrite: options.Overwrite = False,
    files: options.TwoFiles = None,
    tracking_uri: options.TrackingUri = None,
) -> Reply:
    """Write the recipe that gives OLD the keys of NEW. Exits 3 if any key is in doubt."""
    from modelops.jobs.suggested_recipe import doubt_lines

    file, new_file = options.two_files(files)
    found = modelops.suggest(
        old, new, output=output, overwrite=overwrite, file=file, new_file=new_file, tracking_uri=tracking_uri
    )
    if found.status == "unchanged":
        return Reply(found, f"nothing to do: {found.old} already has the keys and shapes of {found.new}")
    code = CheckError.exit_code if found.doubts else 0
    if found.recipe is not None and found.output is None:
        return Reply(found, found.recipe.rstrip(), code)

    written = f"wrote {found.output}" if found.output else "no rule is certain, so there is no recipe"
    counts = f"{found.kept:,} kept, {len(found.renamed):,} renamed, {len(found.dropped):,} dropped"
    if in_doubt := sum(len(doubt.old) + len(doubt.new) for doubt in found.doubts):
        counts += f", {in_doubt:,} old and new in doubt"
    lines = sections(
        ("Rules", columns((rule.step, rule.text, counted(rule.keys, "key")) for rule in found.rules)),
        ("In doubt, and left as they are", list(doubt_lines(found.doubts))),
    )
    heading = [f"{found.status}: {found.old} -> {found.new}; {written}", f"  keys: {counts}"]
    return Reply(found, "\n".join([*heading, *lines]), code)
