"""What an import or a transform is asked to do."""

import posixpath
import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from modelops.base.errors import InputError
from modelops.base.refs import check_alias, check_model_name
from modelops.engine.fitting import Fit
from modelops.formats.containers.output_format import OutputFormat, parse_size
from modelops.jobs.check.behaviour import Validation
from modelops.jobs.plugins.installed import catalogue
from modelops.jobs.plugins.own_steps import OwnSteps
from modelops.jobs.plugins.recipes import Recipe
from modelops.jobs.source.sidecars import read_given
from modelops.jobs.spec import CallSpec, JobSpec
from modelops.jobs.write.output import Output


@dataclass(frozen=True)
class Request:
    """One job, apart from its source. An import has no steps."""

    recipe: Recipe = field(default_factory=Recipe)
    settings: Mapping[str, Any] = field(default_factory=dict)
    given: Mapping[str, bytes] = field(default_factory=dict)
    name: str | None = None
    alias: str | None = None
    offers_alias: bool = False
    """Set by hooks: leave the alias alone if its holder's source is newer, or if the job ends without a version."""
    output: Output | None = None
    output_format: OutputFormat = field(default_factory=OutputFormat)
    into: str | None = None
    baseline: str | None = None
    layout: str | None = None
    """What `--layout` says of the source."""
    own_steps: OwnSteps = field(default_factory=OwnSteps)
    dry_run: bool = False
    force: bool = False
    validation: Validation = field(default_factory=Validation)
    tags: Mapping[str, str] = field(default_factory=dict)
    """The user's tags, which the result gets whether or not it is new."""
    hook_tags: Mapping[str, str] = field(default_factory=dict)
    """Tags that say which rules made the result, so only a new version gets them."""
    has_work_without_steps: bool = False
    """Whether something was asked for that makes sense with no step, such as another format or a sidecar."""
    spec: JobSpec | None = None
    """The description that the request was built from, for the fields that a job uses just as they were given."""

    @classmethod
    def of(cls, spec: JobSpec) -> "Request":
        """The request for `spec`. Its `fits` is left to the caller, who knows where it may be read from."""
        request = cls(
            recipe=spec.whole_recipe,
            alias=spec.alias,
            output=Output(spec.output, spec.overwrite) if isinstance(spec, CallSpec) and spec.output else None,
            output_format=spec.written_as,
            into=spec.into,
            baseline=spec.baseline,
            own_steps=spec.plugins,
            validation=spec.validation,
            has_work_without_steps=spec.has_work_without_steps,
            spec=spec,
        )
        if not isinstance(spec, CallSpec):
            return request
        request, given = replace(request, tags=spec.tags), read_given(list(spec.sidecars))
        request = replace(request, layout=spec.layout)
        return replace(
            request, settings=spec.params, given=given, name=spec.name, dry_run=spec.dry_run, force=spec.force
        )

    @property
    def accept(self) -> tuple[str, ...]:
        """The ids of the checks that may fail."""
        return self.recipe.accept

    def fitting(self, fit: Fit) -> "Request":
        return replace(self, validation=replace(self.validation, fit=fit))

    def __post_init__(self) -> None:
        if self.name is not None:
            check_model_name(self.name)
        if self.alias is not None:
            check_alias(self.alias)
        for key, value in self.tags.items():
            _check_tag(key, value)
        if self.output is None and not self.output_format.fits_a_version:
            raise InputError(
                f"a version is stored as torch or safetensors, not as {self.output_format.format}.",
                "add --output PATH to write a file in that format.",
            )


def _check_tag(key: str, value: str) -> None:
    """Refuse a tag before any work is done, as MLflow would afterwards."""
    if key.lower().startswith(("modelops.", "mlflow.")):
        raise InputError(f"the tag '{key}' has a name that is reserved for modelops or MLflow.", "choose another name.")
    if not re.fullmatch(r"(?!\.\.|\.$|[/ ])[/\w.\- :]{1,250}(?<! )", key) or posixpath.normpath(key) != key:
        raise InputError(f"'{key}' cannot be a tag's name.", "use up to 250 letters, digits, _ and -, as in team.name.")
    if len(value) > 5000 or re.search("[\0\ud800-\udfff]", value):
        raise InputError(f"the value of the tag '{key}' is not text of at most 5,000 characters.")


def output_format_of(format_name: str | None, max_shard_size: str | int | None) -> OutputFormat:
    """Parse the values of `--as` and `--max-shard-size`."""
    name = None if format_name is None else catalogue().writer(format_name).name
    return OutputFormat(name, None if max_shard_size is None else parse_size(max_shard_size))
