"""`manifest.json`: what an export read, what it wrote and what it left out."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from typing import Any

from modelops.base.errors import CheckError
from modelops.records.stored import read_record, stored_json

FORMAT = 1
MANIFEST = "manifest.json"
PREVIEW = "preview.png"
_MAKER = "modelops"


@dataclass(frozen=True)
class Input:
    """Something that an export or another run read. The UI shows it as a dataset."""

    role: str
    name: str
    """The file's name as the user typed it, or as the file that refers to it spells it."""
    uri: str
    identity: str
    """A SHA-256 of what was read, or else the storage's own identifier for the bytes, such as an ETag."""

    @property
    def fingerprint(self) -> tuple[str, ...]:
        """What identifies this input in the export's key. A hash is enough, but an ETag also needs its URI."""
        return (self.role, self.identity) + (() if self.identity.startswith("sha256:") else (self.uri,))


@dataclass(frozen=True)
class Account:
    """An exporter's report on the files that it wrote: a summary, metrics and warnings."""

    summary: str
    metrics: Mapping[str, int | float]
    warnings: Sequence[str]
    not_run: Mapping[str, str] = field(default_factory=dict)
    """The reason for each metric that was not measured."""
    details: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class ExportManifest:
    kind: str
    key: str
    """A hash of the inputs and settings, by which a rerun finds this export."""
    model: str | None
    settings: Mapping[str, Any]
    inputs: Sequence[Input]
    account: Account
    files: Mapping[str, str]
    """The SHA-256 of every file except the manifest, by path."""
    sizes: Mapping[str, int] = field(default_factory=dict)
    """The size of each file in `files`. Empty for an export that release 1 made."""

    def to_json(self) -> bytes:
        account = self.account
        body = {
            "format": FORMAT,
            "made_by": _MAKER,
            "export": self.kind,
            "key": self.key,
            "summary": account.summary,
            "model": self.model,
            "settings": self.settings,
            "inputs": [asdict(origin) for origin in self.inputs],
            "metrics": account.metrics,
            "not_run": account.not_run,
            "warnings": account.warnings,
            **account.details,
            "files": self.files,
            "sizes": self.sizes,
        }
        entries = ",\n".join(f'  "{key}": {_rows(value)}' for key, value in body.items())
        return f"{{\n{entries}\n}}\n".encode()

    @classmethod
    def from_json(cls, raw: bytes, name: str) -> "ExportManifest":
        body = stored_json(raw, name)
        if not isinstance(body, dict) or body.get("made_by") != _MAKER:
            raise CheckError(f"{name} is not the manifest of an export.")
        shared = {"format", "made_by", "export", *(item.name for kind in (cls, Account) for item in fields(kind))}
        account = {**body, "details": {key: value for key, value in body.items() if key not in shared}}
        return read_record(cls, {**body, "kind": body.get("export"), "account": account}, name, FORMAT)


def _rows(value: Any) -> str:
    """Format `value` as JSON with one item on each line.

    `json`'s own indentation would give every target id a line, and is many times slower.
    """
    if isinstance(value, Mapping) and value:
        return "{\n" + ",\n".join(f"    {json.dumps(key)}: {json.dumps(item)}" for key, item in value.items()) + "\n  }"
    if isinstance(value, list) and value:
        return "[\n" + ",\n".join(f"    {json.dumps(item)}" for item in value) + "\n  ]"
    return json.dumps(value)
