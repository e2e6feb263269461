"""The commands that move an alias."""

from typing import Annotated

import typer

import modelops
from modelops.cli import options
from modelops.cli.replies import Reply

_Alias = Annotated[str, typer.Option("--alias", metavar="ALIAS", help="The alias to move, such as champion.")]


def promote(
    ref: options.Ref,
    alias: _Alias,
    file: options.File = None,
    force: Annotated[bool, typer.Option("--force", help="Though its latest evaluation failed a gate.")] = False,
    accept: options.Accept = None,
    tracking_uri: options.TrackingUri = None,
) -> Reply:
    """Verify a version, then move an alias to it."""
    return _moved(modelops.promote(ref, alias, file=file, force=force, accept=accept or (), tracking_uri=tracking_uri))


def rollback(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The registered model.")],
    alias: _Alias,
    tracking_uri: options.TrackingUri = None,
) -> Reply:
    """Give an alias back to its previous holder."""
    return _moved(modelops.rollback(name, alias, tracking_uri=tracking_uri))


def _moved(move: "modelops.AliasMove") -> Reply:
    before = (
        "" if move.previous is None else ", as before" if move.previous == move.version else f" (was v{move.previous})"
    )
    return Reply(move, f"{move.name}@{move.alias} is {move.name}@v{move.version}{before}")
