"""The `transform` command, whose flags include those of the steps that it runs."""

from collections.abc import Sequence
from typing import Annotated, Any

import typer

import modelops
from modelops.base.errors import InputError
from modelops.cli import options
from modelops.cli.replies import Reply
from modelops.cli.result_text import result_text


def transform(
    context: typer.Context,
    model: Annotated[str, typer.Option("--model", metavar="REF", help=options.REF_HELP)],
    to: Annotated[
        str | None, typer.Option("--to", metavar="LAYOUT", help="Convert to this layout, such as v2.")
    ] = None,
    layout: options.Layout = None,
    apply: Annotated[list[str] | None, typer.Option("--apply", metavar="STEP", help="Run a step. Repeatable.")] = None,
    settings: Annotated[
        list[str] | None, typer.Option("--set", metavar="STEP.PARAM=VALUE", help="Set a parameter. Repeatable.")
    ] = None,
    recipe: Annotated[str | None, typer.Option("--recipe", metavar="FILE", help="Run a YAML file's steps.")] = None,
    reverse: Annotated[bool, typer.Option("--reverse", help="Undo the steps: run them backwards.")] = False,
    plugins: options.Plugins = None,
    into: Annotated[
        str | None, typer.Option("--into", metavar="REF", help="Put the weights into a copy of this model folder.")
    ] = None,
    sidecars: options.Sidecars = None,
    file: options.File = None,
    name: Annotated[str | None, typer.Option("--name", metavar="NAME", help="Register under this name.")] = None,
    alias: options.Alias = None,
    tags: options.Tags = None,
    output: Annotated[
        str | None, typer.Option("--output", metavar="PATH", help="Write this file or folder instead of a version.")
    ] = None,
    output_format: options.Format = None,
    max_shard_size: options.MaxShardSize = None,
    overwrite: options.Overwrite = False,
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Show the plan, ledger and checks; write nothing.")
    ] = False,
    force: options.Force = False,
    drop_unknown: options.DropUnknown = False,
    keep_classes: options.KeepClasses = None,
    evaluate: Annotated[
        str | None,
        typer.Option(
            "--eval", metavar="FILE.py:FUNCTION", help="Measure the result by this function, or on a manifest."
        ),
    ] = None,
    fits: Annotated[
        str | None, typer.Option("--fits", metavar="REF", help="Require this checkpoint's keys and shapes.")
    ] = None,
    baseline: Annotated[
        str | None, typer.Option("--baseline", metavar="REF", help="Evaluate this model too, for gates on baseline.*.")
    ] = None,
    eval_part: Annotated[
        str | None, typer.Option("--eval-part", metavar="PART", help="The weights for --eval and --drift, such as ema.")
    ] = None,
    drift: Annotated[bool, typer.Option("--drift", help="Measure how far the outputs move from the parent's.")] = False,
    samples: Annotated[
        int | None, typer.Option("--samples", metavar="N", help="Images to render from a generator (4; 0 skips it).")
    ] = None,
    require: Annotated[
        list[str] | None,
        typer.Option("--require", metavar="GATE", help="Such as 'wer<=0.05' or 'wer<=parent.wer'. Repeatable."),
    ] = None,
    accept: options.Accept = None,
    verbose: options.Verbose = False,
    tracking_uri: options.TrackingUri = None,
) -> Reply:
    """Apply steps to a checkpoint and register the result.

    With none of --to, --apply and --recipe it goes to the family's newest layout. The parameters of the chosen
    steps are flags too: see `modelops steps STEP`.
    """
    arguments = options.arguments(context)
    result = modelops.transform(params=step_settings(context.args, arguments.pop("settings", ())), **arguments)
    return Reply(result, result_text(result, tracking_uri, verbose))


def step_settings(words: Sequence[str], assignments: Sequence[str]) -> dict[str, Any]:
    """Parameters from `--x VALUE`, `--x`, `--no-x` and `--set`. Several values for one become a list."""
    found: dict[str, list[Any]] = {}
    values: list[Any] | None = None
    for word in words:
        if word.startswith("--"):
            flag, equals, value = word[2:].partition("=")
            is_negated = flag.startswith("no-") and not equals
            values = found.setdefault(flag[3:] if is_negated else flag, [])
            values += [False] if is_negated else [value] if equals else []
        elif values is None:
            raise InputError(
                f"'{word}' follows no flag.", "the checkpoint goes after --model, and a step after --apply."
            )
        else:
            values.append(word)
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise InputError(f"--set {assignment} has no value.", "write --set STEP.PARAM=VALUE.")
        found.setdefault(key.strip(), []).append(value)
    return {key: given if len(given) > 1 else given[0] if given else True for key, given in found.items()}
