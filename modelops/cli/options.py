"""The arguments and options that several commands share."""

from typing import Annotated

import typer

EPILOG = "Every command also takes --json (one JSON object on stdout) and --debug (show tracebacks)."
REF_HELP = "NAME@v1, NAME@ALIAS, NAME@latest, models:/..., runs:/..., s3://..., https://... or a path."

Ref = Annotated[str, typer.Argument(metavar="REF", help=REF_HELP)]
TrackingUri = Annotated[
    str | None,
    typer.Option("--tracking-uri", metavar="URI", help="The MLflow store. Else MLFLOW_TRACKING_URI, else ./mlflow.db."),
]
File = Annotated[str | None, typer.Option("--file", metavar="NAME", help="Which of a folder's checkpoints to use.")]
Sidecars = Annotated[
    list[str] | None, typer.Option("--with", metavar="FILE", help="A sidecar, such as a config. Repeatable.")
]
Alias = Annotated[str | None, typer.Option("--alias", metavar="ALIAS", help="Point this alias at the result, last.")]
Format = Annotated[
    str | None, typer.Option("--as", metavar="FORMAT", help="Write another format, such as safetensors.")
]
MaxShardSize = Annotated[
    str | None, typer.Option("--max-shard-size", metavar="SIZE", help="Reshard a model folder, such as to 2GB.")
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace an existing output, once the new one is whole.")]
Force = Annotated[bool, typer.Option("--force", help="Make a new version even if one could be reused.")]
DropUnknown = Annotated[
    bool, typer.Option("--drop-unknown", help="Leave out values of Python classes that modelops will not load.")
]
KeepClasses = Annotated[
    list[str] | None,
    typer.Option("--keep-class", metavar="NAME", help="Carry values of this class through, unrun. A glob. Repeatable."),
]


def command_group(summary: str) -> typer.Typer:
    """Make a command group with plain-text help. Rendering with rich would take most of the time of `--help`."""
    return typer.Typer(
        help=summary,
        epilog=EPILOG,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["--help", "-h"], "max_content_width": 120},
    )


Plugins = Annotated[
    list[str] | None, typer.Option("--plugin", metavar="FILE.py", help="Load the steps in this file. Repeatable.")
]
Verbose = Annotated[bool, typer.Option("--verbose", help="Show the whole ledger, and every check, metric and note.")]
