"""The lineage record: how a version was made. It is stored as `lineage.json`."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields, replace
from typing import Any, Literal

from modelops.core.errors import CheckError
from modelops.core.findings import Check, Finding, checks_in, metrics_in, notes_in
from modelops.core.manifest import stored_json

FORMAT = 1


@dataclass(frozen=True)
class Ancestor:
    ref: str
    """`jasper@v1`, or a URI without credentials."""
    layout: str | None = None
    digest: str | None = None
    version_id: str | None = None
    """Tells a registry version from a later one with the same name and number. None for a file."""
    made_by: str | None = None


@dataclass(frozen=True)
class Record:
    operation: Literal["import", "transform"]
    name: str
    job: str
    ancestors: tuple[Ancestor, ...]
    """The parent first. All are kept, so that deleting one does not cut the history short."""
    parent_file: str | None
    """Which of the parent's files was read, if the parent is a folder."""
    parent_identity: str
    steps: tuple[Mapping[str, Any], ...] = ()
    """Each has `step`, `revision` and `params`, with every default spelled out."""
    given_sidecars: tuple[str, ...] = ()
    recipe: str | None = None
    layout: str = "unknown"
    digest: str | None = None
    file_sha256: str | None = None
    """Of the stored file, for an import."""
    checks: tuple[Check, ...] = ()
    metrics: Mapping[str, float] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    provenance: Mapping[str, str] = field(default_factory=dict)
    """Who ran what command, when, and with which library versions."""

    @property
    def parent(self) -> Ancestor:
        return self.ancestors[0]

    @property
    def made_by(self) -> str:
        if self.operation == "import":
            return "import"
        return ", ".join(step["step"] for step in self.steps) or "new sidecars"

    @property
    def failures(self) -> list[Check]:
        return [check for check in self.checks if check.outcome == "failed"]

    def with_findings(self, findings: Sequence[Finding]) -> "Record":
        return replace(
            self,
            checks=tuple(checks_in(findings)),
            metrics=metrics_in(findings),
            notes=tuple(notes_in(findings, warnings=False)),
            warnings=tuple(notes_in(findings, warnings=True)),
        )

    def to_json(self) -> bytes:
        return json.dumps({"format": FORMAT, **asdict(self)}, indent=1).encode()

    @classmethod
    def from_json(cls, raw: bytes, name: str) -> "Record":
        body = stored_json(raw, name, FORMAT)
        try:
            values = {item.name: body[item.name] for item in fields(cls) if item.name in body}
            values["ancestors"] = [Ancestor(**ancestor) for ancestor in body["ancestors"]]
            values["checks"] = [Check(**check) for check in body["checks"]]
            frozen: dict[str, Any] = {key: tuple(v) if isinstance(v, list) else v for key, v in values.items()}
            return cls(**frozen)
        except (KeyError, TypeError) as error:
            raise CheckError(f"{name} is damaged: {error!r}.") from None
