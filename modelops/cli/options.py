"""The arguments and options that several commands share."""

from collections import Counter
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from modelops.base.errors import InputError

EPILOG = "Every command also takes --json (one JSON object on stdout) and --debug (show tracebacks)."
REF_HELP = "NAME@v1, NAME@ALIAS, NAME@latest, models:/..., runs:/..., s3://..., hf://..., https://... or a path."

Ref = Annotated[str, typer.Argument(metavar="REF", help=REF_HELP)]
TrackingUri = Annotated[
    str | None,
    typer.Option("--tracking-uri", metavar="URI", help="The MLflow store. Else MLFLOW_TRACKING_URI, else ./mlflow.db."),
]
File = Annotated[str | None, typer.Option("--file", metavar="NAME", help="Which of a folder's checkpoints to use.")]
TwoFiles = Annotated[
    list[str] | None,
    typer.Option("--file", metavar="NAME", help="The checkpoint in the first folder; again for the second."),
]
Sidecars = Annotated[
    list[str] | None, typer.Option("--with", metavar="FILE", help="A sidecar, such as a config. Repeatable.")
]
Alias = Annotated[str | None, typer.Option("--alias", metavar="ALIAS", help="Point this alias at the result, last.")]
Tags = Annotated[list[str] | None, typer.Option("--tag", metavar="KEY=VALUE", help="Tag the version. Repeatable.")]
Format = Annotated[
    str | None, typer.Option("--as", metavar="FORMAT", help="Write another format, such as safetensors.")
]
MaxShardSize = Annotated[
    str | None, typer.Option("--max-shard-size", metavar="SIZE", help="Reshard a model folder, such as to 2GB.")
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace an existing output, once the new one is whole.")]
Force = Annotated[bool, typer.Option("--force", help="Make a new version even if one could be reused.")]
Accept = Annotated[
    list[str] | None, typer.Option("--accept", metavar="CHECK", help="Go ahead though this check fails. Repeatable.")
]
DropUnknown = Annotated[
    bool, typer.Option("--drop-unknown", help="Leave out values of Python classes that modelops will not load.")
]
KeepClasses = Annotated[
    list[str] | None,
    typer.Option("--keep-class", metavar="NAME", help="Carry values of this class through, unrun. A glob. Repeatable."),
]


def two_files(given: list[str] | None) -> tuple[str | None, str | None]:
    """Split the values of a `TwoFiles` option into the first folder's file and the second's."""
    if len(files := given or []) > 2:
        raise typer.BadParameter("give it at most twice.", param_hint="--file")
    first, second = [*files, None, None][:2]
    return first, second


def arguments(context: typer.Context) -> dict[str, Any]:
    """The options that were given, for the operation whose arguments they are named after."""
    given = {name: value for name, value in context.params.items() if value is not None and name != "verbose"}
    return given | ({"tags": _tags_in(given["tags"])} if "tags" in given else {})


def _tags_in(given: list[str]) -> dict[str, str]:
    tags: dict[str, str] = {}
    for text in given:
        key, equals, value = text.partition("=")
        if not equals:
            raise InputError(f"--tag {text} has no value.", "write --tag KEY=VALUE.")
        if tags.setdefault(key, value) != value:
            raise InputError(f"--tag gives '{key}' two values.", "give it once.")
    return tags


class Command(TyperCommand):
    """A command that refuses a second value for a flag that takes one, since the first would be ignored."""

    def make_parser(self, ctx: Any) -> Any:
        parser: Any = super().make_parser(ctx)
        parse = parser.parse_args

        def parse_args(args: list[str]) -> Any:
            values, rest, given = parse(args)
            for option, count in Counter(given).items():
                if count > 1 and not (option.multiple or option.is_flag):
                    raise InputError(f"{option.opts[0]} was given {count} times, but takes one value.", "give it once.")
            return values, rest, given

        parser.parse_args = parse_args
        return parser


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
    list[str] | None,
    typer.Option(
        "--plugin", metavar="FILE", help="Load the steps in a .py file, or the family in a .yaml. Repeatable."
    ),
]
Layout = Annotated[
    str | None, typer.Option("--layout", metavar="LAYOUT", help="The source's layout, if its keys fit several.")
]
Verbose = Annotated[bool, typer.Option("--verbose", help="Show the whole ledger, and every check, metric and note.")]
