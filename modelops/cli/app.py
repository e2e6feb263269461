"""The list of commands."""

from collections.abc import Callable
from importlib.metadata import entry_points, version
from typing import Annotated

import typer

from modelops.cli import (
    aliases,
    catalogue,
    checkpoints,
    copy,
    diff,
    export,
    gc,
    history,
    listing,
    suggest,
    transform,
    upkeep,
)
from modelops.cli.options import EPILOG, Command, command_group
from modelops.cli.replies import Reply, announce

_COMMANDS: dict[str, Callable[..., Reply | None]] = {
    "import": checkpoints.import_,
    "transform": transform.transform,
    "pull": checkpoints.pull,
    "copy": copy.copy,
    "steps": catalogue.steps,
    "list": listing.list_,
    "inspect": checkpoints.inspect,
    "diff": diff.diff,
    "suggest": suggest.suggest,
    "lineage": history.lineage,
    "verify": history.verify,
    "promote": aliases.promote,
    "rollback": aliases.rollback,
    "status": upkeep.status,
    "gc": gc.gc,
    "ui": upkeep.ui,
    "doctor": upkeep.doctor,
}
_GROUPS = {"export": export.app}
_TAKES_STEP_FLAGS = {"allow_extra_args": True, "ignore_unknown_options": True}


def build_app(first_argument: str) -> typer.Typer:
    app = command_group("Checked, streamed transforms for PyTorch checkpoints, with lineage in the MLflow registry.")
    app.callback()(_before_any_command)
    # Typer inspects every command that it is given, so it gets only the one that is to run.
    is_alone = first_argument in _COMMANDS
    for name in [first_argument] if is_alone else _COMMANDS:
        settings = _TAKES_STEP_FLAGS if name == "transform" else None
        app.command(name, cls=Command, epilog=EPILOG, context_settings=settings)(_COMMANDS[name])
    if not is_alone:
        for name, group in _GROUPS.items():
            app.add_typer(group, name=name)
    if first_argument not in {*_COMMANDS, *_GROUPS}:
        _mount_installed_groups(app)
    return app


def _mount_installed_groups(app: typer.Typer) -> None:
    for point in entry_points(group="modelops.commands"):
        try:
            app.add_typer(point.load(), name=point.name)
        except Exception as error:  # one broken package must not take the other commands with it
            typer.echo(f"warning: the command '{point.name}' could not be loaded: {error!r}.", err=True)


def _show_version(wanted: bool) -> None:
    if wanted:
        announce(Reply({"version": version("modelops")}, f"modelops {version('modelops')}"))
        raise typer.Exit


def _before_any_command(
    _version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Show the version.")] = False,
) -> None:
    pass
