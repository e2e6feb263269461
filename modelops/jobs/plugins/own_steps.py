"""Steps that are not installed: those of `--plugin` files, their families, and step objects given in Python."""

import inspect
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from typing import Any, TypeAlias

from modelops.base.errors import InputError
from modelops.base.forms import several
from modelops.base.text import some
from modelops.checkpoint.checkpoint import Layout
from modelops.checkpoint.file_formats import Reader, Writer
from modelops.engine.catalogue import Catalogue
from modelops.engine.family import Family
from modelops.engine.step import Step
from modelops.jobs.plugins.family_file import SUFFIXES, read_family
from modelops.jobs.plugins.installed import catalogue, fault_in, members
from modelops.jobs.plugins.scripts import Script
from modelops.records.lineage import Code

PluginLike: TypeAlias = str | os.PathLike[str] | Step


@dataclass(frozen=True)
class Plugin:
    """One file's steps, or one step object."""

    code: Code
    steps: tuple[Step, ...]
    identity: Any
    """What stands for the plug-in in the job key.

    None for a step object, which may depend on anything in its process.
    """


@dataclass(frozen=True)
class OwnSteps:
    plugins: tuple[Plugin, ...] = ()
    families: tuple[Family, ...] = ()

    @classmethod
    def load(cls, given: PluginLike | Iterable[PluginLike]) -> "OwnSteps":
        """Load the files that `MODELOPS_PLUGINS` lists, and those that are `given`."""
        items = [*_files_in_environment(), *several(given)]
        declared = {os.path.realpath(item): item for item in items if not isinstance(item, Step) and _is_family(item)}
        known, plugins = dict(catalogue().steps), list[Plugin]()
        for item in (item for item in items if not _is_family(item)):
            if isinstance(item, Step) and known.get(item.name) is item:
                continue
            plugin = _of_object(item) if isinstance(item, Step) else _of_file(item)
            if plugin.identity is not None and plugin.identity in (other.identity for other in plugins):
                continue
            for step in plugin.steps:
                fault = fault_in(step) or (
                    "that name is taken" if known.setdefault(step.name, step) is not step else ""
                )
                if fault:
                    raise InputError(f"{plugin.code.name} has a step '{step.name}', but {fault}.")
            plugins.append(plugin)
        loaded = cls(tuple(plugins))
        for path in declared.values():  # last, since they may use the others' steps
            loaded = replace(loaded, families=(*loaded.families, read_family(path, loaded.catalogue)))
        return loaded

    @cached_property
    def catalogue(self) -> Catalogue:
        """The installed catalogue, with these steps and families added."""
        own = {step.name: step for plugin in self.plugins for step in plugin.steps}
        known = replace(catalogue(), steps={**catalogue().steps, **own}) if own else catalogue()
        return reduce(Catalogue.with_family, self.families, known)

    def behind(self, step_names: Iterable[str]) -> list[Plugin]:
        """The plug-ins that define any of the named steps."""
        names = set(step_names)
        return [plugin for plugin in self.plugins if names.intersection(plugin.code.steps)]

    def require_same(self, recorded: Iterable[Code], label: str) -> None:
        """Refuse a replay unless the caller brings the code that the job ran. The stored copy is never run."""
        for code in recorded:
            found = self.behind(code.steps)
            if code.sha256 is None and not found:
                raise InputError(
                    f"{label} was made by the step object {code.steps[0]}, and stored code is never run.",
                    "give that step as `plugins` in Python, or a file that has it with --plugin.",
                )
            if code.sha256 is not None and [plugin.code.text for plugin in found] != [code.text]:
                problem = f"and {found[0].code.name} is not that file" if found else "and stored code is never run"
                raise InputError(
                    f"{label} was made with the plug-in {code.name} (SHA-256 {code.sha256}), {problem}.",
                    f"add --plugin with that file. Its run has a copy to read, in plugins/{code.name}.",
                )
            now = found[0].code.neighbours if code.sha256 else {}
            if changed := [path for path in {**code.neighbours, **now} if code.neighbours.get(path) != now.get(path)]:
                raise InputError(
                    f"{code.name} imports {some(changed)}, which changed after {label} was made.",
                    "replay it with those files as they were.",
                )


def has_code(given: Iterable[PluginLike]) -> bool:
    """Whether loading these plug-ins would bring in any of a user's Python code."""
    return not all(map(_is_family, [*_files_in_environment(), *given]))


def _files_in_environment() -> list[str]:
    return list(filter(None, map(str.strip, os.environ.get("MODELOPS_PLUGINS", "").split(os.pathsep))))


def _is_family(item: PluginLike) -> bool:
    return not isinstance(item, Step) and os.fspath(item).lower().endswith(SUFFIXES)


def _of_file(path: str | os.PathLike[str]) -> Plugin:
    script = Script.load(path)
    found, installed = members(script.module), catalogue()
    steps = {id(item): item for item in found if isinstance(item, Step) and installed.steps.get(item.name) is not item}
    known = [*installed.layouts.values(), *installed.readers.values(), *installed.writers.values()]
    if others := [item for item in found if isinstance(item, Layout | Reader | Writer) and item not in known]:
        raise InputError(
            f"{path} has the {type(others[0]).__name__.lower()} '{others[0].name}', but --plugin loads only steps.",
            "declare a family in YAML, or install the file as a package, with a `modelops.plugins` entry point.",
        )
    if not steps:
        raise InputError(f"{path} has no steps.", "make one with the @modelops.step decorator.")
    code = Code(
        script.path.name,
        script.sha256,
        script.text,
        tuple(step.name for step in steps.values()),
        script.neighbour_hashes,
    )
    own = tuple(replace(step, function=script.in_its_folder(step.function)) for step in steps.values())
    return Plugin(code, own, [script.text, script.neighbour_hashes])


def _of_object(step: Step) -> Plugin:
    text = ""
    with suppress(OSError, TypeError):  # code that was typed at a prompt has no source
        text = inspect.getsource(step.function)
    return Plugin(Code(f"{step.name}.py", None, text, (step.name,)), (step,), None)
