"""The `list` command."""

from typing import Annotated

import typer

import modelops
from modelops.base.text import size_text
from modelops.cli import options
from modelops.cli.replies import Reply, columns


def list_(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="List this model's versions.")] = None,
    tracking_uri: options.TrackingUri = None,
) -> Reply:
    """List the registered models, or one model's versions."""
    found = modelops.list_models(name, tracking_uri=tracking_uri)
    rows: list[tuple[object, ...]] = []
    if name is None:
        header: tuple[str, ...] = ("model", "versions", "latest", "aliases")
        for model in found.models:
            held = ", ".join(f"{alias}=v{number}" for alias, number in sorted(model.aliases.items()))
            rows.append((model.name, model.versions, f"v{model.latest}" if model.latest else "", held))
    else:
        header = ("version", "created", "layout", "size", "aliases", "made by")
        for item in found.versions:
            size = "" if item.bytes is None else size_text(item.bytes)
            made = f"{item.made_by} of {item.parent.rpartition('/')[2]}" if item.made_by and item.parent else ""
            rows.append(
                (
                    item.ref,
                    item.created[:10],
                    "" if item.layout in (None, "unknown") else str(item.layout),
                    size,
                    ", ".join(item.aliases),
                    made,
                )
            )
    return Reply(found, "\n".join(columns([header, *rows], indent="")) if rows else "there are none")
