"""A team's own family, in a YAML file."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, TypeAlias

from pydantic import ValidationInfo

from modelops.base.errors import InputError
from modelops.base.forms import Form, Several, Text, noting, raise_all, read_by
from modelops.base.limits import MAX_SIDECAR_BYTES
from modelops.base.yaml_text import YamlMap, load_yaml
from modelops.checkpoint.checkpoint import UNKNOWN, Checkpoint
from modelops.engine.catalogue import Catalogue
from modelops.engine.family import Family, Generation
from modelops.engine.plan import params_of
from modelops.general_steps.remap.templates import Matcher
from modelops.jobs.plugins.recipes import FORMAT, FileFormat, StepsSpec, Surroundings
from modelops.storage.local import LocalLocation

SUFFIXES = (".yaml", ".yml")


def _word(given: str, _: ValidationInfo) -> str:
    if not re.fullmatch(r"[a-z0-9][a-z0-9_.-]{0,63}", word := given.strip().lower()) or word == UNKNOWN.name:
        raise InputError(f"'{given}' cannot be a name.", "use up to 64 letters, digits, dots, _ and -.")
    return word


_Name: TypeAlias = Annotated[str, read_by(_word, Text)]
_Templates: TypeAlias = Several[Annotated[tuple[str, Matcher], read_by(lambda text, _: (text, Matcher.of(text)), Text)]]


class _LayoutSpec(StepsSpec):
    name: _Name
    has: _Templates = ()
    lacks: _Templates = ()

    def check(self) -> None:
        if not self.has:
            self.complain("has", f"{self.name} needs `has`, or any checkpoint would match.", "list a key that it has.")

    def misfits(self, checkpoint: Checkpoint) -> list[str]:
        keys = [key for network in checkpoint.anatomy.main.values() for key in network.state]

        def matches(matcher: Matcher) -> Iterator[str]:
            return (key for key in keys if matcher.readings(key))

        missing = [f"it lacks {text}" for text, matcher in self.has if not any(matches(matcher))]
        return missing + [f"it has {key}" for _, matcher in self.lacks if (key := next(matches(matcher), None))]


class _FamilyFile(Form):
    format: FileFormat = FORMAT
    family: _Name
    layouts: Several[_LayoutSpec]

    def check(self) -> None:
        if not self.layouts:
            self.complain("layouts", "the family has no layouts.", "list them, oldest first.")
        for index, spec in enumerate(self.layouts):
            with self.about():
                self._check_layout(index, spec)

    def _check_layout(self, index: int, spec: _LayoutSpec) -> None:
        where = self._written.where("layouts", index)
        if spec.name in (earlier.name for earlier in self.layouts[:index]):
            raise InputError(f"{where}: two layouts are named {spec.name}.")
        if index == 0 and spec.steps:
            raise InputError(f"{where}: nothing comes before the first layout, so it has no steps.")
        if index > 0 and not spec.steps:
            raise InputError(f"{where}: {spec.name} has no steps.", "say how it is made from the layout before.")


def read_family(path: str | os.PathLike[str], known: Catalogue) -> Family:
    """Read a family whose steps are among the `known` ones. Every mistake is reported with its line."""
    file = LocalLocation(Path(path))
    document = load_yaml(file.read_bytes(MAX_SIDECAR_BYTES), str(file), as_typed=True)
    if not isinstance(document, YamlMap):
        raise InputError(f"{file} is not a family: it has no `family:` key.")
    spec = _FamilyFile.read(document, heading := f"{file} is not a valid family", Surroundings(known=known))
    problems: list[InputError] = []
    for call in (call for layout in spec.layouts for call in layout.calls):
        with noting(problems, call.where):
            params_of(known.step(call.step), call)
    if spec.family in (layout.family for layout in known.layouts.values()):
        problems.append(InputError(f"{spec._written.where('family')}: there is a family {spec.family} already."))
    raise_all(heading, problems)
    generations = (Generation(f"{spec.family}:{each.name}", each.misfits, each.calls) for each in spec.layouts)
    return Family(spec.family, tuple(generations))
