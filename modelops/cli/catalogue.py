"""The `steps` command."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Annotated

import typer

from modelops.cli.replies import Reply, columns, sections

if TYPE_CHECKING:
    from modelops.operations.steps import ParamInfo, StepInfo


def steps(
    name: Annotated[str | None, typer.Argument(metavar="[STEP]", help="Show this step's flags.")] = None,
    tracking_uri: Annotated[str | None, typer.Option("--tracking-uri", hidden=True)] = None,
) -> Reply:
    """List the installed steps, or one step's flags."""
    from modelops.operations.plugins import catalogue
    from modelops.operations.steps import steps

    found = steps(name)
    if name is None:
        lines = columns(((step.name, _chosen_by(step), step.summary) for step in found), indent="")
        lines += ["", f"Formats for --as: {', '.join(sorted(catalogue().writers))}"]
    else:
        (step,) = found
        lines = [f"{step.name} (revision {step.revision})", "", step.description, ""]
        lines += columns([("chosen by", _chosen_by(step)), ("works on", ", ".join(step.accepts).replace("*", "any"))])
        lines += sections(("Flags", columns((_usage(param), _help(param)) for param in step.params)))
    return Reply({"steps": found, "warnings": catalogue().problems}, "\n".join(lines))


def _chosen_by(step: StepInfo) -> str:
    return "--apply" if step.to is None else f"--to {step.to.partition(':')[2] or step.to}"


def _usage(param: ParamInfo) -> str:
    if param.type == "boolean":
        return f"{param.flag} / --no-{param.flag[2:]}"
    words = {"integer": "N", "number": "NUMBER", "string": "TEXT", "array": "VALUE...", "object": "JSON"}
    return f"{param.flag} {words.get(param.type, param.type)}"


def _help(param: ParamInfo) -> str:
    if param.required:
        return f"{param.help} [required]"
    return param.help if param.default in (None, []) else f"{param.help} [default: {json.dumps(param.default)}]"
