"""What `import_checkpoint` and `transform` return."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeAlias

from modelops.checkpoint.findings import Check
from modelops.engine.gates import is_gate
from modelops.engine.ledger import Group

Status: TypeAlias = Literal["created", "reused", "unchanged", "planned", "written"]


@dataclass(frozen=True, kw_only=True)
class Result:
    """The result of `import_checkpoint` or `transform`: the version or output, with its checks and metrics."""

    status: Status
    """`created` or `reused` for a version, `written` for an output, `planned` for a dry run, or `unchanged`."""
    name: str | None = None
    version: int | None = None
    run_id: str | None = None
    layout: str
    digest: str | None = None
    metrics: Mapping[str, float] = field(default_factory=dict)
    warnings: Sequence[str] = ()
    notes: Sequence[str] = ()
    checks: Sequence[Check] = ()
    source: str
    source_layout: str
    steps: Sequence[Mapping[str, object]] = ()
    """The steps that were applied, each as a mapping with `step`, `revision` and `params`."""
    ledger: Sequence[Group] = ()
    """What happened to the tensors, grouped by key pattern. Empty when no step had to run."""
    output: Path | None = None
    alias: str | None = None
    asked_for: Sequence[str] = field(default=(), repr=False, compare=False, metadata={"json": False})
    """The names of the metrics that an evaluation gave or a gate names, which the terminal shows."""
    alias_left: str | None = field(default=None, repr=False, compare=False, metadata={"json": False})
    """Why the alias that was asked for did not move."""

    @property
    def skipped_gates(self) -> list[Check]:
        """The gates that were not run. If there are any, no alias was moved."""
        return [check for check in self.checks if check.outcome == "not run" and is_gate(check)]

    @property
    def ref(self) -> str | None:
        """The result's ref, such as `jasper@v7`, or None if it is not a registry version."""
        return None if self.version is None else f"{self.name}@v{self.version}"
