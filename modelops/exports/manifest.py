"""`manifest.json`: what an export read, what it wrote and what it left out."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from modelops.core.errors import CheckError, InputError

FORMAT = 1
MANIFEST = "manifest.json"
PREVIEW = "preview.png"
_MAKER = "modelops"


@dataclass(frozen=True)
class ExportInput:
    """One file that an export read."""

    role: str
    name: str
    """As the user, or the file that led to it, wrote it."""
    uri: str
    identity: str
    """A SHA-256 of what was read, or else the storage's own name for the bytes, such as an ETag."""

    @property
    def fingerprint(self) -> tuple[str, ...]:
        """The same contents are the same input wherever they lie, but an ETag means something only in its place."""
        return (self.role, self.identity) + (() if self.identity.startswith("sha256:") else (self.uri,))


@dataclass(frozen=True)
class Account:
    """What one kind of export has to say about the files that it wrote."""

    summary: str
    metrics: Mapping[str, float]
    warnings: Sequence[str]
    not_run: Mapping[str, str] = field(default_factory=dict)
    """The reason for each metric that was not measured."""
    details: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class ExportManifest:
    kind: str
    key: str
    """Names the inputs and settings. A rerun is recognised by it."""
    model: str | None
    settings: Mapping[str, Any]
    inputs: Sequence[ExportInput]
    account: Account
    files: Mapping[str, str]
    """The SHA-256 of every other file, by path."""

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
        }
        entries = ",\n".join(f'  "{key}": {_rows(value)}' for key, value in body.items())
        return f"{{\n{entries}\n}}\n".encode()

    @classmethod
    def from_json(cls, raw: bytes, name: str) -> "ExportManifest":
        try:
            body = dict(json.loads(raw))
            if body.pop("made_by") != _MAKER:
                raise ValueError("another program wrote it")
            if (number := body.pop("format")) > FORMAT:
                raise InputError(f"{name} has format {number}, from a later modelops.", "upgrade modelops.")
            head = body.pop("export"), body.pop("key"), body.pop("model"), dict(body.pop("settings"))
            inputs, files = [ExportInput(**origin) for origin in body.pop("inputs")], dict(body.pop("files"))
            found = body.pop("summary"), dict(body.pop("metrics")), list(body.pop("warnings"))
            return cls(*head, inputs, Account(*found, dict(body.pop("not_run")), body), files)
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise CheckError(f"{name} is not the manifest of an export: {error!r}.") from None


def _rows(value: Any) -> str:
    """One item to a line. `json`'s own indentation would give every target id a line, and is many times slower."""
    if isinstance(value, Mapping) and value:
        return "{\n" + ",\n".join(f"    {json.dumps(key)}: {json.dumps(item)}" for key, item in value.items()) + "\n  }"
    if isinstance(value, list) and value:
        return "[\n" + ",\n".join(f"    {json.dumps(item)}" for item in value) + "\n  ]"
    return json.dumps(value)
