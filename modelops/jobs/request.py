"""What an import or a transform is asked to do."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from modelops.base.errors import InputError
from modelops.base.refs import check_alias, check_model_name
from modelops.formats.containers.output_format import OutputFormat, parse_size
from modelops.jobs.check.behaviour import Validation
from modelops.jobs.plugins.installed import catalogue
from modelops.jobs.plugins.own_steps import OwnSteps
from modelops.jobs.plugins.recipes import Recipe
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
    own_steps: OwnSteps = field(default_factory=OwnSteps)
    dry_run: bool = False
    force: bool = False
    validation: Validation = field(default_factory=Validation)
    tags: Mapping[str, str] = field(default_factory=dict)
    """Tags that the new version is created with."""
    has_work_without_steps: bool = False
    """Whether something was asked for that makes sense with no step, such as another format or a sidecar."""

    def __post_init__(self) -> None:
        if self.name is not None:
            check_model_name(self.name)
        if self.alias is not None:
            check_alias(self.alias)
        if self.output is None and not self.output_format.fits_a_version:
            raise InputError(
                f"a version is stored as torch or safetensors, not as {self.output_format.format}.",
                "add --output PATH to write a file in that format.",
            )


def output_format_of(format_name: str | None, max_shard_size: str | int | None) -> OutputFormat:
    """Parse the values of `--as` and `--max-shard-size`."""
    name = None if format_name is None else catalogue().writer(format_name).name
    return OutputFormat(name, None if max_shard_size is None else parse_size(max_shard_size))
