"""Building the catalogue from the installed plug-ins, of which the built-in families are four."""

from collections.abc import Iterable
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from types import ModuleType
from typing import Any

from modelops.core.catalogue import Catalogue
from modelops.core.layout import Layout, Reader, Writer
from modelops.core.step import Step
from modelops.formats.torch_write import write_torch

GROUP = "modelops.plugins"
TORCH = Writer("torch", ".pt", lambda checkpoint, sink: write_torch(checkpoint.tree, sink))


@cache
def catalogue() -> Catalogue:
    points = entry_points(group=GROUP)
    return load_catalogue(sorted(points, key=lambda point: (not point.module.startswith("modelops."), point.name)))


def load_catalogue(points: Iterable[EntryPoint]) -> Catalogue:
    """The first to claim a name keeps it."""
    tables: dict[type, dict[str, Any]] = {Step: {}, Layout: {}, Reader: {}, Writer: {TORCH.name: TORCH}}
    problems = []
    for point in points:
        plugin = f"the plug-in '{point.name}' ({point.value})"
        try:
            offered = [item for item in _members(point.load()) if type(item) in tables]
        except (Exception, SystemExit) as error:  # whatever is wrong with one, the others must keep working
            problems.append(f"{plugin} could not be loaded: {type(error).__name__}: {error}.")
            continue
        if not offered and not point.module.startswith("modelops."):
            problems.append(f"{plugin} has no steps, layouts, readers or writers.")
        for item in offered:
            if tables[type(item)].setdefault(item.name, item) is not item:
                problems.append(f"{plugin} has a {type(item).__name__.lower()} '{item.name}', but that name is taken.")
    return Catalogue(tables[Step], tables[Layout], tables[Reader], tables[Writer], tuple(problems))


def _members(loaded: Any) -> list[Any]:
    if isinstance(loaded, ModuleType):
        names = getattr(loaded, "__all__", None) or [name for name in vars(loaded) if not name.startswith("_")]
        return [getattr(loaded, name) for name in names]
    return list(loaded) if isinstance(loaded, list | tuple) else [loaded]
