"""The commands that take a checkpoint in, hand it back, and look inside it."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer

import modelops
from modelops.base.path_patterns import by_pattern
from modelops.base.text import counted, size_text, some
from modelops.cli import options
from modelops.cli.replies import Reply, columns, sections
from modelops.cli.result_text import result_text, with_layout
from modelops.cli.tables import cut_to_width, fitted

if TYPE_CHECKING:
    from modelops.operations.inspect import TensorInfo


def import_(
    context: typer.Context,
    source: Annotated[str, typer.Argument(metavar="SOURCE", help=options.REF_HELP)],
    name: Annotated[str, typer.Option("--name", metavar="NAME", help="The registered model to add a version to.")],
    sidecars: options.Sidecars = None,
    alias: options.Alias = None,
    tags: options.Tags = None,
    file: options.File = None,
    layout: options.Layout = None,
    task: Annotated[
        str | None,
        typer.Option("--task", metavar="TASK", help="Serve a transformers folder, as for text-classification."),
    ] = None,
    plugins: options.Plugins = None,
    force: options.Force = False,
    drop_unknown: options.DropUnknown = False,
    keep_classes: options.KeepClasses = None,
    accept: options.Accept = None,
    verbose: options.Verbose = False,
    tracking_uri: options.TrackingUri = None,
) -> Reply:
    """Register a checkpoint or a model folder, with its bytes unchanged."""
    result = modelops.import_checkpoint(**options.arguments(context))
    return Reply(result, result_text(result, tracking_uri, verbose))


def pull(
    context: typer.Context,
    ref: options.Ref,
    output: Annotated[str, typer.Option("--output", metavar="DIR", help="The folder to write into.")],
    output_format: options.Format = None,
    max_shard_size: options.MaxShardSize = None,
    overwrite: options.Overwrite = False,
    accept: options.Accept = None,
    file: options.File = None,
    tracking_uri: options.TrackingUri = None,
) -> Reply:
    """Get a checkpoint and its sidecars, or a model folder, back as plain files."""
    pulled = modelops.pull(**options.arguments(context))
    return Reply(pulled, "\n".join([f"pulled {pulled.source}", *(f"  {path}" for path in pulled.files)]))


def inspect(
    ref: options.Ref,
    everything: Annotated[bool, typer.Option("--all", help="List every tensor and value.")] = False,
    file: options.File = None,
    plugins: options.Plugins = None,
    tracking_uri: options.TrackingUri = None,
) -> Reply:
    """Show a checkpoint's layout, sizes, tensors and settings."""
    found = modelops.inspect(ref, file=file, plugins=plugins or (), tracking_uri=tracking_uri)
    facts = {
        "kind": found.kind and ", ".join([found.kind, *(f"MLflow flavour {name}" for name in found.flavours)]),
        "parameters": found.kind and f"{found.parameters:,}",
        "file": f"{found.file} ({found.container}, {size_text(found.file_bytes)})",
        "tensors": f"{len(found.tensors):,} ({size_text(found.tensor_bytes)})",
        "shards": some(found.shards, len(found.shards) if everything else 4),
        "sidecars": some(found.sidecars, len(found.sidecars) if everything else 20),
        "digest": found.digest,
    }
    counts: Counter[str] = Counter()
    sizes: Counter[str] = Counter()
    for tensor in found.tensors:
        if "/" in tensor.path:
            counts[entry := tensor.path.partition("/")[0]] += 1
            sizes[entry] += tensor.bytes
    entries = [(entry, counted(count, "tensor"), size_text(sizes[entry])) for entry, count in counts.items()]
    lines = [with_layout(found.ref, found.layout), *columns((key, value) for key, value in facts.items() if value)]
    lines += sections(
        *_detail_sections(dict(found.details)),
        ("Entries", fitted(entries, everything)),
        ("Tensors", fitted(_tensor_rows(found.tensors, None if everything else 20), everything)),
        ("Values", fitted(_value_rows(found.values, None if everything else 20), everything)),
    )
    return Reply(found, cut_to_width(lines, everything))


def _tensor_rows(tensors: "Sequence[TensorInfo]", limit: int | None) -> list[tuple[object, ...]]:
    rows: list[tuple[object, ...]] = []
    for pattern, same in by_pattern(tensors, lambda tensor: tensor.path, limit).items():
        types, shapes = dict.fromkeys(item.dtype for item in same), {item.shape for item in same}
        shape = list(same[0].shape) if len(shapes) == 1 else f"{len(shapes)} shapes"
        rows.append((pattern, ", ".join(types), shape, counted(len(same), "tensor") if len(same) > 1 else ""))
    return rows


def _value_rows(values: Mapping[str, str], limit: int | None) -> list[tuple[str, str]]:
    """Return a row for each top-level value, such as the epoch, and rows by pattern for the nested ones."""
    top = [(path, text) for path, text in values.items() if "/" not in path]
    groups = by_pattern([path for path in values if "/" in path], str, limit and max(limit - len(top), 5))
    return top + [
        (name, values[same[0]] if len(same) == 1 else counted(len(same), "value")) for name, same in groups.items()
    ]


def _detail_sections(details: dict[str, Any]) -> list[tuple[str, list[str]]]:
    """Lay out a family's details: a table for each list of records, and a section for each mapping."""
    simple, nested = [], []
    for key, value in details.items():
        heading = key[:1].upper() + key[1:].replace("_", " ")
        if isinstance(value, list) and value and all(isinstance(row, dict) for row in value):
            names = list(dict.fromkeys(name for row in value for name in row))
            nested.append((heading, columns([names, *([_cell(row.get(name)) for name in names] for row in value)])))
        elif isinstance(value, dict) and value:
            nested.append((heading, columns((name, _cell(item)) for name, item in value.items())))
        else:
            simple.append((key, _cell(value)))
    return [("Details", columns(simple)), *nested]


def _cell(value: Any) -> str:
    return (
        "" if value is None else value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    )
