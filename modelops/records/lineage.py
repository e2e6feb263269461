"""The lineage record: how a version was made. It is stored as `lineage.json`."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Annotated, Any, Literal

from pydantic import Field

from modelops.base.refs import FileRef, parse_ref
from modelops.checkpoint.findings import (
    Check,
    Finding,
    Metric,
    checks_in,
    failures_in,
    headline_in,
    metrics_in,
    notes_in,
)
from modelops.records.stored import read_record, stored_json
from modelops.records.upgrades import FORMAT, upgraded_lineage


@dataclass(frozen=True)
class Ancestor:
    ref: str
    """A version such as `jasper@v1`, or a URI without credentials."""
    layout: str | None = None
    digest: str | None = None
    version_id: str | None = None
    """Tells a registry version from a later one with the same name and number. None for a file."""
    made_by: str | None = None
    registry: str | None = None
    """The registry in which it stayed behind when a descendant was copied. None for a file, or for this registry."""

    @property
    def label(self) -> str:
        return f"{self.ref} in {self.registry}" if self.registry else self.ref

    def left_in(self, registry: str | None) -> "Ancestor":
        """This ancestor as it is known once a descendant has been copied out of `registry`."""
        is_registered = self.version_id or ("://" not in self.ref and not isinstance(parse_ref(self.ref), FileRef))
        return replace(self, registry=self.registry or registry) if is_registered else self

    @property
    def key(self) -> str:
        """A string that identifies this ancestor uniquely."""
        return self.version_id or f"{self.ref} {self.digest}"


@dataclass(frozen=True)
class Line:
    """A parent other than the base, and the chain of bases that it comes from."""

    ancestors: Annotated[tuple[Ancestor, ...], Field(min_length=1)]
    identity: str
    kept_classes: tuple[str, ...] = ()
    child: str | None = None
    """The key of the ancestor that was made from this parent. None means the version that the record describes."""

    @property
    def parent(self) -> Ancestor:
        return self.ancestors[0]


@dataclass(frozen=True)
class Code:
    """A user's Python code that a job ran. The text is stored for people to read, and is never executed."""

    name: str
    sha256: str | None
    """The hash of the file and of the neighbouring modules that it imports. None for code given as an object."""
    text: str
    steps: tuple[str, ...] = ()
    neighbours: Mapping[str, str] = field(default_factory=dict)
    """The SHA-256 of each file beside it that it imports, by path."""


@dataclass(frozen=True)
class Record:
    operation: Literal["import", "transform", "copy"]
    """Only a copy's run has a record that says `copy`. The copy itself has its original's."""
    name: str
    job: str
    ancestors: Annotated[tuple[Ancestor, ...], Field(min_length=1)]
    """The base first, then its base, and so on. All are kept, so that deleting one does not cut the history short."""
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
    """The SHA-256 of the stored file, if the version is an import."""
    checks: tuple[Check, ...] = ()
    metrics: Mapping[str, int | float] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    provenance: Mapping[str, str] = field(default_factory=dict)
    """Who ran what command, when, and with which library versions."""
    kept_classes: tuple[str, ...] = ()
    """The classes and functions in the stored file that the user allowed. Reading it again needs no flag for them."""
    parent_kept_classes: tuple[str, ...] = ()
    """The classes that were allowed when the parent was read, for replay. A step may have removed their values."""
    output_format: str | None = None
    max_shard_bytes: int | None = None
    is_folder: bool = False
    lines: tuple[Line, ...] = ()
    """The parents that are not bases: this version's, in the order of their numbers, and then its ancestors'."""
    into: str | None = None
    """The other parent that `--into` named."""
    plugins: tuple[Code, ...] = ()
    parent_runs: Mapping[str, str] = field(default_factory=dict)
    """The id of each parent's run, by the parent's `version_id`."""
    headline: str = ""
    """What was done, in a few words. Empty in a record of release 1."""
    evaluated: tuple[str, ...] = ()
    """The names of the metrics that came from running the network, as opposed to its structure."""
    metrics_shown_as: Mapping[str, str] = field(default_factory=dict)

    @property
    def parent(self) -> Ancestor:
        return self.ancestors[0]

    @property
    def other_parents(self) -> list[Line]:
        return [line for line in self.lines if line.child is None]

    @property
    def made_by(self) -> str:
        if self.operation != "transform":
            return self.operation
        is_repacked = self.output_format or self.max_shard_bytes
        names = [step["step"] for step in self.steps] + ["into"] * (self.into is not None)
        return ", ".join(names) or ("repack" if is_repacked else "new sidecars")

    @property
    def failures(self) -> list[Check]:
        return failures_in(self.checks)

    def with_findings(self, findings: Sequence[Finding]) -> "Record":
        return replace(
            self,
            checks=tuple(checks_in(findings)),
            metrics=metrics_in(findings),
            metrics_shown_as={
                item.name: item.shown_as for item in findings if isinstance(item, Metric) and item.shown_as
            },
            headline=headline_in(findings) or self.headline,
            notes=tuple(notes_in(findings, warnings=False)),
            warnings=tuple(notes_in(findings, warnings=True)),
        )

    def with_digests(self, own: str, parents: Sequence[str]) -> "Record":
        """Return a copy with the digests filled in. `parents` has the base's, then those of the other parents."""

        def known(chain: tuple[Ancestor, ...], digest: str) -> tuple[Ancestor, ...]:
            return (replace(chain[0], digest=chain[0].digest or digest), *chain[1:])

        pairs = zip(self.other_parents, parents[1:], strict=True)
        lines = [replace(line, ancestors=known(line.ancestors, digest)) for line, digest in pairs]
        lines += self.lines[len(lines) :]
        return replace(self, digest=own, ancestors=known(self.ancestors, parents[0]), lines=tuple(lines))

    def left_in(self, registry: str | None) -> "Record":
        """This record as it reads in a copy that was taken out of `registry`."""

        def left(chain: tuple[Ancestor, ...]) -> tuple[Ancestor, ...]:
            return tuple(ancestor.left_in(registry) for ancestor in chain)

        lines = tuple(replace(line, ancestors=left(line.ancestors)) for line in self.lines)
        return replace(self, ancestors=left(self.ancestors), lines=lines)

    def to_json(self) -> bytes:
        return json.dumps({"format": FORMAT, **asdict(self)}, indent=1).encode()

    @classmethod
    def from_json(cls, raw: bytes, name: str) -> "Record":
        return read_record(cls, upgraded_lineage(stored_json(raw, name)), name, FORMAT)
