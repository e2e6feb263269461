"""What a program can rely on, as plain data. `tests/data/release1/surface.json` is this, taken from release 1."""

import dataclasses
import inspect

import typer

import modelops
import modelops.testing
from modelops.cli.app import build_app

COMMANDS = [
    "import inputs/singer --name imported --alias first",
    "transform --model singer@v1 --apply spk-embed --drop alto",
    "transform --model jasper@v1 --apply cast --dtype float16 --output half.pt",
    "pull jasper@v2 --output pulled",
    "inspect jasper@v2",
    "inspect singer@v2",
    "inspect faces@v2",
    "steps",
    "diff jasper@v1 jasper@v2",
    "diff singer@v1 singer@v2",
    "lineage jasper@v2",
    "lineage jasper@v1",
    "verify jasper@v2 --replay",
    "promote singer@v1 --alias stable",
    "rollback jasper --alias champion",
    "export poses inputs/outputs.pt --output chunks",
    "export features --conf conf/ctc_config.yaml --root inputs --batchsize 5 --output batches",
    "status",
    "doctor",
    "hooks jobs",
    "hooks retry",
    "hooks reconcile --dry-run",
    "inspect absent@v1",
]
"""Run on the frozen store, their replies have every kind of JSON object that a command prints."""


def python_api():
    """The parameters of each public function, class and method, and the attributes of each class."""
    found = {"check_step": _parameters(modelops.testing.check_step)}
    for name in modelops.__all__:
        item = getattr(modelops, name)
        if inspect.isfunction(item) or dataclasses.is_dataclass(item):
            found[name] = _parameters(item)
        if inspect.isclass(item):
            found.setdefault(name, [])
            for attribute in (attribute for attribute in vars(item) if not attribute.startswith(("_", "model_"))):
                member = getattr(item, attribute)
                found[f"{name}.{attribute}"] = (
                    _parameters(member) if inspect.isroutine(member) and callable(member) else []
                )
    return found


def _parameters(function):
    return [
        {"name": item.name, "kind": item.kind.name, "default": _default(item)}
        for item in inspect.signature(function).parameters.values()
    ]


def _default(parameter):
    if parameter.default is parameter.empty:
        return "required"
    return repr(parameter.default) if isinstance(parameter.default, str | int | float | tuple | None) else "given"


def command_line():
    """Each command's arguments and flags, and each step's flags."""
    found, pending = {}, [("modelops", typer.main.get_command(build_app("--help")))]
    for name, command in pending:
        found[name] = {
            flag if flag.startswith("-") else f"argument {index}": "required" if item.required else "optional"
            for index, item in enumerate(command.params)
            for flag in item.opts
        }
        pending += [(f"{name} {word}", inner) for word, inner in getattr(command, "commands", {}).items()]
    for step in modelops.steps():
        found[f"step {step.name}"] = {item.flag: "required" if item.required else "optional" for item in step.params}
    return found


def json_fields(value, path=""):
    """The path of every field of a reply, with `[]` for the items of a list."""
    if isinstance(value, list):
        return {field for item in value for field in json_fields(item, f"{path}[]")}
    if isinstance(value, dict):
        return {
            field for key, item in value.items() for field in (f"{path}.{key}", *json_fields(item, f"{path}.{key}"))
        }
    return set()
