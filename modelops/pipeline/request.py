"""What an import or a transform is asked to do."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from modelops.core.refs import check_alias, check_model_name
from modelops.pipeline.behaviour import Validation
from modelops.pipeline.output import Output
from modelops.pipeline.recipes import Recipe


@dataclass(frozen=True)
class Request:
    """One job, apart from its source. An import has no steps."""

    recipe: Recipe = field(default_factory=Recipe)
    settings: Mapping[str, Any] = field(default_factory=dict)
    given: Mapping[str, bytes] = field(default_factory=dict)
    name: str | None = None
    alias: str | None = None
    offers_alias: bool = False
    """For hooks: the alias stays on a holder whose source is newer, and where the job ends without a version."""
    output: Output | None = None
    dry_run: bool = False
    force: bool = False
    validation: Validation = field(default_factory=Validation)
    tags: Mapping[str, str] = field(default_factory=dict)
    """For the new version, from its creation."""

    def __post_init__(self) -> None:
        if self.name is not None:
            check_model_name(self.name)
        if self.alias is not None:
            check_alias(self.alias)
