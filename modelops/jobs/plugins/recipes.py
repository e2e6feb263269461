"""Recipes: steps with their parameters, and gates, as a file or a part of one has them."""

import os
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, TypeAlias

from pydantic import Field, ValidationInfo

from modelops.base import limits
from modelops.base.errors import InputError
from modelops.base.forms import Flag, Form, Several, Text, read_by
from modelops.base.text import decode_text, suggest
from modelops.base.yaml_text import YamlMap, load_yaml, parsed
from modelops.checkpoint.acceptance import check_ids
from modelops.engine.calls import Call
from modelops.engine.catalogue import Catalogue
from modelops.engine.gates import Requirement
from modelops.engine.plan import param_for
from modelops.engine.step import Step
from modelops.jobs.plugins.installed import catalogue
from modelops.jobs.plugins.recipe_values import value_for
from modelops.jobs.plugins.working_folder import Anchor
from modelops.storage.fence import NO_FENCE
from modelops.storage.locate import locate

FORMAT = 1
_EXAMPLE = "write it as `steps: [{step: cast, with: {dtype: float16}}]`."
PathLike: TypeAlias = str | os.PathLike[str]


@dataclass(frozen=True)
class Recipe:
    to: str | None = None
    calls: tuple[Call, ...] = ()
    requirements: tuple[Requirement, ...] = ()
    text: str | None = None
    """The recipe as the user wrote it, which is stored with the version."""
    accept: tuple[str, ...] = ()


@dataclass(frozen=True)
class Surroundings:
    """What the names in a description refer to. It is the context in which one is validated."""

    anchor: Anchor = field(default_factory=lambda: Anchor(None))
    known: Catalogue = field(default_factory=catalogue)

    def path(self, given: PathLike) -> PathLike:
        return self.anchor.path(given)

    def code(self, given: PathLike) -> PathLike:
        """The path of a file that will be run."""
        return given


def around(info: ValidationInfo) -> Surroundings:
    assert isinstance(info.context, Surroundings)
    return info.context


def known_in(info: ValidationInfo) -> Catalogue:
    return own.catalogue if (own := info.data.get("plugins")) else around(info).known


def _layout(to: str | None, info: ValidationInfo) -> str | None:
    layouts = [name for layout in known_in(info).layouts for name in (layout, layout.rpartition(":")[2])]
    if to is not None and to.strip().lower() not in layouts:
        raise InputError(f"there is no layout named '{to}'.", suggest(to, layouts))
    return to


def _call(item: Any, info: ValidationInfo) -> Call:
    if isinstance(item, YamlMap):
        return _StepSpec.model_validate(item, context=known_in(info)).call
    if not isinstance(item, str):
        raise InputError("each item of `steps` needs the name of a step.", _EXAMPLE)
    return Call(known_in(info).step(item).name)


def _step(name: str, info: ValidationInfo) -> Step:
    assert isinstance(info.context, Catalogue)
    return info.context.step(name)


def _parameters(given: Any, _: ValidationInfo) -> YamlMap:
    if not isinstance(given, YamlMap | None):
        raise InputError("`with` maps parameters to their values.", _EXAMPLE)
    return given or YamlMap()


def _format(number: Any, _: ValidationInfo) -> int:
    if parsed(number) != FORMAT:
        raise InputError(f"this modelops reads files of format {FORMAT}.", "upgrade modelops.")
    return FORMAT


Parameters: TypeAlias = Annotated[YamlMap, read_by(_parameters)]
FileFormat: TypeAlias = Annotated[int, read_by(_format)]


class _StepSpec(Form):
    step: Annotated[Step, read_by(_step, Text)]
    params: Parameters = Field(default_factory=YamlMap, alias="with")
    optional: Flag = False

    def check(self) -> None:
        fields, seen = self.step.params.model_fields, set()
        for key, value in self.params.items():
            with self.about():
                name, where = param_for(str(key)), self.params.where(key)
                if name not in fields:
                    raise InputError(f"{where}: {self.step.name} has no parameter '{key}'.", suggest(name, fields))
                if name in seen:
                    raise InputError(f"{where}: '{name}' is given twice.")
                seen.add(name)
                value_for(fields[name].annotation, value)

    @property
    def call(self) -> Call:
        fields, given = self.step.params.model_fields, {param_for(str(key)): item for key, item in self.params.items()}
        values = {name: value_for(fields[name].annotation, value) for name, value in given.items()}
        return Call(self.step.name, values, self._written.where("step"), self.optional)


class StepsSpec(Form):
    steps: Several[Annotated[Call, read_by(_call)]] = ()

    @property
    def calls(self) -> tuple[Call, ...]:
        where = self._written.where
        return tuple(replace(call, where=call.where or where("steps", index)) for index, call in enumerate(self.steps))


class RecipeSpec(StepsSpec):
    to: Annotated[str | None, read_by(_layout, str | None)] = None
    require: Several[Annotated[Requirement, read_by(lambda gate, _: Requirement.parse(str(gate)))]] = ()
    accept: Several[Annotated[str, read_by(lambda word, _: check_ids(str(word))[0])]] = ()


class _RecipeFile(RecipeSpec):
    format: FileFormat = FORMAT

    def check(self) -> None:
        if self.to is None and not self.steps:
            raise InputError("the recipe has no steps.", _EXAMPLE)


def read_recipe(path: PathLike, known: Catalogue | None = None) -> Recipe:
    location = locate(os.fspath(path), NO_FENCE)
    return parse_recipe(location.read_bytes(limits.MAX_SIDECAR_BYTES), str(location), known)


def parse_recipe(raw: bytes, name: str, known: Catalogue | None = None) -> Recipe:
    if not isinstance(document := load_yaml(raw, name, as_typed=True), YamlMap):
        raise InputError(f"{name} is not a recipe: it has no `steps:` key.", _EXAMPLE)
    spec = _RecipeFile.read(document, f"{name} is not a valid recipe", Surroundings(known=known or catalogue()))
    return Recipe(spec.to, spec.calls, spec.require, decode_text(raw, name), spec.accept)
