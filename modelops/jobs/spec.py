"""What was asked for: the one description of a job, which recipes, hook rules, the API and the command line all build.

A field's class says who may set it. Anyone may set those of `RecipeSpec`. Rules, calls and commands may set those of
`JobSpec`, and only calls and commands those of `CallSpec`. A field is named as the API's argument is, and its alias,
if it has one, is its key in a file.
"""

import os
import posixpath
import re
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, TypeAlias

from pydantic import BeforeValidator, Field, ValidationInfo

from modelops.base.errors import InputError
from modelops.base.forms import Count, Flag, Form, Text, checked_by, read_by, several
from modelops.base.refs import check_alias, check_model_name
from modelops.base.yaml_text import located, parsed
from modelops.checkpoint.checkpoint import UNKNOWN
from modelops.checkpoint.reading import class_patterns
from modelops.engine.calls import reversed_calls
from modelops.engine.gates import BASELINE
from modelops.engine.parent_parameters import as_text, parents_in
from modelops.engine.plan import make_plan, params_of
from modelops.engine.step import Step
from modelops.formats.containers.output_format import OutputFormat, parse_size
from modelops.jobs.check.behaviour import Validation
from modelops.jobs.check.own_metrics import FUNCTION_FORM, Evaluator
from modelops.jobs.plugins.installed import catalogue
from modelops.jobs.plugins.own_steps import OwnSteps
from modelops.jobs.plugins.recipes import PathLike, Recipe, RecipeSpec, Surroundings, around, known_in, read_recipe
from modelops.jobs.plugins.working_folder import Anchor
from modelops.jobs.source.sidecars import read_given
from modelops.jobs.write.output import Output, local_output


def names_a_function(evaluate: Any) -> bool:
    """Whether the value of `--eval` is the user's own code, and not a manifest."""
    return callable(evaluate) or FUNCTION_FORM.fullmatch(str(evaluate).strip()) is not None


def _file_name(given: Any) -> PathLike:
    if not isinstance(given, str | os.PathLike):
        raise InputError(f"{given!r:.80} is not the name of a file.")
    return given


def _path(given: Any, info: ValidationInfo) -> PathLike:
    return around(info).path(_file_name(given))


def _plugins(given: Any, info: ValidationInfo) -> OwnSteps:
    code = around(info).code
    return OwnSteps.load(item if isinstance(item, Step) else code(_file_name(item)) for item in several(given))


def _sidecars(given: Any, info: ValidationInfo) -> dict[str, bytes]:
    return read_given(_path(item, info) for item in several(given))


def _output(given: Any, info: ValidationInfo) -> Output:
    return Output(local_output(_path(given, info)), info.data.get("overwrite", False))


def _evaluation(given: Any, info: ValidationInfo) -> Evaluator | Path | None:
    if not names_a_function(given):
        return Path(_path(given, info))
    return Evaluator.parse(given if callable(given) else around(info).code(given))


def _tags(tags: dict[str, str], _: ValidationInfo) -> dict[str, str]:
    """Refuse a tag before any work is done, as MLflow would afterwards."""
    for key, value in tags.items():
        if key.lower().startswith(("modelops.", "mlflow.")):
            raise InputError(f"the tag '{key}' has a name that is reserved for modelops or MLflow.", "choose another.")
        if not _TAG.fullmatch(key) or posixpath.normpath(key) != key:
            raise InputError(f"'{key}' cannot be a tag's name.", "use up to 250 letters, digits, dots, _ and -.")
        if len(value) > 5000 or re.search("[\0\ud800-\udfff]", value):
            raise InputError(f"the value of the tag '{key}' is not text of at most 5,000 characters.")
    return tags


_TAG = re.compile(r"(?!\.\.|\.$|[/ ])[/\w.\- :]{1,250}(?<! )")
_Ref: TypeAlias = Annotated[Text, BeforeValidator(lambda ref: as_text(ref) if isinstance(ref, os.PathLike) else ref)]
_Size: TypeAlias = Annotated[
    int | None, read_by(lambda size, _: parse_size(parsed(size) if type(parsed(size)) is int else size))
]


class _OwnCode(Form):
    """A class of its own, so that `plugins` is validated before the steps that it defines."""

    plugins: Annotated[OwnSteps, read_by(_plugins)] = Field(default_factory=lambda: OwnSteps.load(()))


class JobSpec(RecipeSpec, _OwnCode):
    recipe: Annotated[Recipe, read_by(lambda path, info: read_recipe(_path(path, info), known_in(info)))] = Recipe()
    reverse: Flag = False
    file: Text = None
    into: _Ref = None
    alias: Annotated[Text, checked_by(check_alias)] = None
    drop_unknown: Flag = False
    keep_classes: Annotated[tuple[str, ...], read_by(lambda names, _: class_patterns(several(names)))] = ()
    output_format: Annotated[Text, read_by(lambda name, _: catalogue().writer(name).name, Text)] = Field(
        None, alias="as"
    )
    max_shard_size: _Size = None
    fits: _Ref = None
    baseline: _Ref = None
    evaluate: Annotated[Evaluator | Path | None, read_by(_evaluation)] = Field(None, alias="eval")
    eval_part: Text = None
    drift: Flag = False
    samples: Count = None

    def check(self) -> None:
        if self.to is not None and self.recipe.to is not None:
            self.complain("recipe", "both --to and the recipe say which layout to convert to.", "leave one out.")
        if self.reverse and (self.whole_recipe.to is not None or not self.whole_recipe.calls):
            hint = "give the recipe that made the checkpoint, without a layout to convert to."
            self.complain("reverse", "--reverse runs the steps of a recipe backwards.", hint)
        with self.about("eval", "eval_part", "samples"):
            _ = self.validation
            self._check_baseline()
        if not (self.written_as.fits_a_version or "output" in self._written):
            problem = f"a version is stored as torch or safetensors, not as {self.output_format}."
            self.complain("as", problem, "add --output PATH to write a file in that format.")

    def _check_baseline(self) -> None:
        is_gated = self.validation.has_gate_on(BASELINE)
        if is_gated and self.baseline is None:
            hint = "add --baseline REF, such as NAME@champion (in a rule, `baseline:`)."
            self.complain("require", "a gate refers to the baseline, but none was given.", hint)
        elif self.baseline is not None and not (is_gated or self.evaluate):
            hint = "add --eval, or a gate such as 'parameters<=baseline.parameters'."
            self.complain("baseline", "nothing would be measured on the baseline.", hint)

    @cached_property
    def whole_recipe(self) -> Recipe:
        """The recipe file's steps and gates, followed by those that were given beside it."""
        stored = self.recipe
        to = stored.to if self.to is None else self.to
        gates, accept = (*stored.requirements, *self.require), (*stored.accept, *self.accept)
        calls = (*stored.calls, *self.calls)
        return Recipe(to, reversed_calls(calls) if self.reverse else calls, gates, stored.text, accept)

    @property
    def written_as(self) -> OutputFormat:
        return OutputFormat(self.output_format, self.max_shard_size)

    @cached_property
    def validation(self) -> Validation:
        """The checks that were asked for, apart from the models to compare with, which the job opens."""
        manifest, function = (self.evaluate, None) if isinstance(self.evaluate, Path) else (None, self.evaluate)
        gates = self.whole_recipe.requirements
        return Validation(manifest, self.eval_part, self.drift, self.samples, gates, function)

    @property
    def has_steps(self) -> bool:
        has_own_family = self.plugins.families and "plugins" in self._written  # which asks for its newest layout
        return bool(self.whole_recipe.to or self.whole_recipe.calls or has_own_family)

    @property
    def has_work_without_steps(self) -> bool:
        """Whether something is asked for that makes sense even if no step runs."""
        carries = self.drop_unknown or self.keep_classes or self.written_as
        return bool(carries or self.into or self.fits or self.baseline or isinstance(self.evaluate, Evaluator))

    def foresee(self, layout: str | None) -> list[str]:
        """Note what would stop the job on any source of `layout`, and return the refs of its other parents."""
        recipe, known, refs = self.whole_recipe, self.plugins.catalogue, [self.into] if self.into else []
        for call in recipe.calls:
            with self.about("steps", "recipe"):
                try:
                    refs += [parent.ref for parent in parents_in(params_of(known.step(call.step), call))]
                except InputError as error:
                    raise located(call.where, error) from None
        if layout is not None and self.has_steps and not self._problems:
            with self.about("to", "steps", "recipe"):
                make_plan(known, "the source", layout, recipe.to, recipe.calls, {})
        if layout is not None and layout != UNKNOWN.name:
            with self.about("eval", "eval_part", "samples"):
                self.validation.require_possible(layout)
        return refs


class CallSpec(JobSpec):
    """One job, apart from its source. An import has no steps."""

    to: str | None = None
    """It is checked against the source's layout, which allows a better hint."""
    layout: Text = None
    """The source's layout, where its keys fit several. In a rule, this key is a filter instead."""
    params: dict[str, Any] = Field(default_factory=dict)
    sidecars: Annotated[dict[str, bytes], read_by(_sidecars)] = Field(default_factory=dict)
    name: Annotated[Text, checked_by(check_model_name)] = None
    overwrite: Flag = False
    output: Annotated[Output | None, read_by(_output)] = None
    dry_run: Flag = False
    force: Flag = False
    tags: Annotated[dict[str, str], read_by(_tags, dict[str, str])] = Field(default_factory=dict)
    """The user's tags, which the result gets whether or not it is new."""
    hook_tags: dict[str, str] = Field(default_factory=dict)
    """The tags that say which rules made a new version. Only a hook's job has any."""

    @classmethod
    def of(cls, arguments: dict[str, Any], here: Anchor) -> "CallSpec":
        """Validate those of a function's `arguments` that are fields. None stands for one that was left out."""
        fields = cls.model_fields.items()
        given = {each.alias or name: arguments[name] for name, each in fields if arguments.get(name) is not None}
        return cls.read(given, "the job cannot run", Surroundings(here))

    def check(self) -> None:
        super().check()
        if self.output is None and self.overwrite:
            raise InputError("--overwrite is for what --output names.", "add --output PATH.")
        if self.output is not None and (self.name or self.alias):
            raise InputError("--output writes a file instead of a version, so --name and --alias cannot go with it.")
        if self.output is not None and self.tags:
            raise InputError("--output writes a file instead of a version, so there is nothing for --tag to tag.")

    @property
    def written_as(self) -> OutputFormat:
        is_implied = self.output is not None and self.output.path.suffix.lower() == ".safetensors"
        return OutputFormat(self.output_format or ("safetensors" if is_implied else None), self.max_shard_size)

    @property
    def has_work_without_steps(self) -> bool:
        return super().has_work_without_steps or bool(self.sidecars)
