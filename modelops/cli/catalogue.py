"""The `steps` command."""

from __future__ import annotations

import json
from typing import TYPE_CHECKING, Annotated

import typer

import modelops
from modelops.cli import options
from modelops.cli.replies import Reply, columns, sections
from modelops.cli.transform import transform

if TYPE_CHECKING:
    from modelops.jobs.plugins.step_info import ParamInfo, StepInfo


def steps(
    name: Annotated[str | None, typer.Argument(metavar="[STEP]", help="Show this step's flags.")] = None,
    plugins: options.Plugins = None,
) -> Reply:
    """List the installed steps, or one step's flags."""
    from modelops.jobs.plugins.installed import catalogue

    found = modelops.steps(name, plugins=plugins or ())
    if name is None:
        lines = columns(((step.name, _chosen_by(step), step.summary) for step in found), indent="")
        lines += ["", f"Formats for --as: {', '.join(sorted(catalogue().writers))}"]
    else:
        (step,) = found
        lines = [f"{step.name} (revision {step.revision})", "", step.description, ""]
        layouts = ", ".join("any layout" if pattern == "*" else pattern for pattern in step.accepts)
        lines += columns([("chosen by", _chosen_by(step)), ("works on", layouts)])
        taken = _transform_flags()
        lines += sections(("Flags", columns((_usage(step, param, taken), _help(param)) for param in step.params)))
    return Reply({"steps": found, "warnings": catalogue().problems}, "\n".join(lines))


def _chosen_by(step: StepInfo) -> str:
    return "--apply" if step.to is None else f"--to {step.to.partition(':')[2] or step.to}"


def _transform_flags() -> set[str]:
    """The command's own flags, which never reach a step."""
    (alone := typer.Typer(add_completion=False)).command()(transform)
    own = {flag for option in typer.main.get_command(alone).params for flag in option.opts}
    return own | {"--json", "--debug", "--help"}


def _usage(step: StepInfo, param: ParamInfo, taken: set[str]) -> str:
    if param.flag in taken or param.flag.startswith("--no-"):
        return f"--set {step.name}.{param.name}=VALUE"
    if param.type == "boolean":
        return f"{param.flag} / --no-{param.flag[2:]}"
    words = {"integer": "N", "number": "NUMBER", "string": "TEXT", "array": "VALUE...", "object": "JSON"}
    return f"{param.flag} {words.get(param.type, param.type)}"


def _help(param: ParamInfo) -> str:
    if param.required:
        return f"{param.help} [required]"
    return param.help if param.default in (None, []) else f"{param.help} [default: {json.dumps(param.default)}]"
