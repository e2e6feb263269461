"""The `export` commands."""

from typing import Annotated, Literal

import typer

import modelops
from modelops.base.text import number_text
from modelops.cli import options
from modelops.cli.replies import Reply, columns, sections

app = options.command_group("Export speech features or poses, as a run's artifacts or to a folder.")

Model = Annotated[str | None, typer.Option("--model", metavar="REF", help="The registry version that this is for.")]
Output = Annotated[str | None, typer.Option("--output", metavar="DIR", help="Write to this folder instead of a run.")]
Preview = Annotated[bool, typer.Option("--preview/--no-preview", help="Whether to draw the picture.")]
File = Annotated[str | None, typer.Option("--file", metavar="NAME", help="Which of a folder's or a version's files.")]
Force = Annotated[bool, typer.Option("--force", help="Make a new run even if one could be reused.")]


@app.command(cls=options.Command, epilog=options.EPILOG)
def features(
    context: typer.Context,
    conf: Annotated[str, typer.Option("--conf", metavar="YAML", help="The recipe's config: a path, s3:// or runs:/.")],
    batchsize: Annotated[int, typer.Option("--batchsize", metavar="N", help="Utterances in each file.")],
    pad_frames: Annotated[
        int | None,
        typer.Option("--pad-frames", metavar="N", help="A fixed length (390 for the Ascend LSTM). Else the longest."),
    ] = None,
    remainder: Annotated[
        Literal["drop", "keep", "pad"] | None,
        typer.Option("--remainder", case_sensitive=False, help="Needed if the last batch is not full."),
    ] = None,
    root: Annotated[
        str | None, typer.Option("--root", metavar="DIR", help="Where relative paths start. Else the working folder.")
    ] = None,
    model: Model = None,
    output: Output = None,
    overwrite: options.Overwrite = False,
    preview: Preview = True,
    file: File = None,
    force: Force = False,
    tracking_uri: options.TrackingUri = None,
) -> Reply:
    """Turn Kaldi archives into inputs_N.bin batches."""
    return _reply(modelops.export_features(**options.arguments(context)))


@app.command(cls=options.Command, epilog=options.EPILOG)
def poses(
    context: typer.Context,
    source: Annotated[str, typer.Argument(metavar="SOURCE", help=options.REF_HELP)],
    reference: Annotated[
        str | None, typer.Option("--reference", metavar="REF", help="A second file with the references, by clip id.")
    ] = None,
    chunk_frames: Annotated[int, typer.Option("--chunk-frames", metavar="N", help="Frames in each chunk.")] = 64,
    pck_threshold: Annotated[
        float, typer.Option("--pck-threshold", metavar="X", help="A joint nearer than this counts as correct.")
    ] = 0.1,
    coords: Annotated[int, typer.Option("--coords", metavar="N", help="Coordinates per joint, in flat frames.")] = 2,
    model: Model = None,
    output: Output = None,
    overwrite: options.Overwrite = False,
    preview: Preview = True,
    metrics: Annotated[bool, typer.Option("--metrics/--no-metrics", help="Whether to measure them.")] = True,
    file: File = None,
    force: Force = False,
    drop_unknown: options.DropUnknown = False,
    keep_classes: options.KeepClasses = None,
    tracking_uri: options.TrackingUri = None,
) -> Reply:
    """Cut poses into chunk_N.npz windows, and measure them."""
    return _reply(modelops.export_poses(**options.arguments(context)))


def _reply(result: "modelops.Exported") -> Reply:
    facts = {"model": result.model, "run": result.run_id, "folder": result.output}
    metrics = [(name, f"not run: {reason}") for name, reason in result.not_run.items()]
    metrics += [(name, number_text(value)) for name, value in result.metrics.items()]
    lines = [f"{result.status}: {result.summary}", *columns((key, value) for key, value in facts.items() if value)]
    return Reply(result, "\n".join([*lines, *sections(("Metrics", columns(metrics)))]))
