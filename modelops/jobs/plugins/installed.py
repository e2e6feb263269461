"""Building the catalogue from the installed plug-ins, of which the built-in families are four."""

from collections.abc import Iterable
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from types import ModuleType
from typing import Any

from modelops.checkpoint.checkpoint import UNKNOWN, Layout
from modelops.checkpoint.file_formats import Reader, Writer
from modelops.engine.catalogue import Catalogue
from modelops.engine.plan import param_for
from modelops.engine.step import Effects, Step
from modelops.formats.containers.container import TORCH
from modelops.jobs.plugins.step_info import describe_step

GROUP = "modelops.plugins"


@cache
def catalogue() -> Catalogue:
    points = entry_points(group=GROUP)
    return load_catalogue(sorted(points, key=lambda point: (not _is_built_in(point), point.name)))


def load_catalogue(points: Iterable[EntryPoint]) -> Catalogue:
    """Build a catalogue from entry points. If two items have the same name, the first is kept."""
    tables: dict[type, dict[str, Any]] = {Step: {}, Layout: {}, Reader: {}, Writer: {TORCH.name: TORCH}}
    problems = []
    for point in points:
        plugin = f"the plug-in '{point.name}' ({point.value})"
        try:
            offered = [item for item in members(point.load()) if type(item) in tables]
        except (Exception, SystemExit) as error:  # whatever is wrong with one, the others must keep working
            problems.append(f"{plugin} could not be loaded: {type(error).__name__}: {error}.")
            continue
        if not offered and not _is_built_in(point):
            problems.append(f"{plugin} has no steps, layouts, readers or writers.")
        for item in offered:
            fault = None if _is_built_in(point) else fault_in(item)
            if fault is None and tables[type(item)].setdefault(item.name, item) is not item:
                fault = "that name is taken"
            if fault is not None:
                problems.append(f"{plugin} has a {type(item).__name__.lower()} '{item.name}', but {fault}.")
    return Catalogue(tables[Step], tables[Layout], tables[Reader], tables[Writer], tuple(problems))


def _is_built_in(point: EntryPoint) -> bool:
    return point.value.startswith("modelops.")


def fault_in(item: Step | Layout | Reader | Writer) -> str | None:
    """Why a plug-in's item is invalid, or None. Left unchecked, such a fault would break unrelated commands later."""
    if not isinstance(item.name, str) or item.name != item.name.strip().lower() or item.name in ("", UNKNOWN.name):
        return f"a name must be in lower case, and not '{UNKNOWN.name}'"
    if not isinstance(item, Step):
        return None
    if not (isinstance(item.effects, Effects) or callable(item.effects)):
        return "its effects are neither an Effects nor a function"
    if type(item.revision) is not int:
        return "its revision is not an integer"
    if not all(isinstance(name, str) for name in (*item.accepts, item.to or "")):
        return "its `accepts` and `to` must be the names of layouts"
    if odd := [name for name in item.params.model_fields if param_for(name) != name]:
        return f"its parameter '{odd[0]}' is not in lower case"
    try:
        describe_step(item)
    except Exception as error:
        return f"its parameters cannot be flags: {type(error).__name__}: {str(error).partition(chr(10))[0].rstrip('.')}"
    return None


def members(loaded: Any) -> list[Any]:
    if isinstance(loaded, ModuleType):
        names = getattr(loaded, "__all__", None) or [name for name in vars(loaded) if not name.startswith("_")]
        return [getattr(loaded, name) for name in names]
    return list(loaded) if isinstance(loaded, list | tuple) else [loaded]
