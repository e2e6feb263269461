"""What the kinds of export have in common."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from modelops.base.errors import InputError
from modelops.exports.writer import FileWriter
from modelops.records.export_manifest import MANIFEST, Account, ExportManifest, Input
from modelops.records.job_key import job_key
from modelops.storage.local import LocalLocation


class Exporter(Protocol):
    kind: str
    revision: int
    """Increase this when the same inputs and settings would give other results, so that old exports are not reused."""

    @property
    def settings(self) -> Mapping[str, Any]: ...

    def inputs(self) -> Sequence[Input]:
        """List the files that the export reads. Identifying them may mean reading them, unless `write` has already."""

    def write(self, files: FileWriter) -> Account: ...


@dataclass(frozen=True)
class Export:
    exporter: Exporter
    model: str | None
    model_id: str | None

    def key(self) -> str:
        # Stored exports are looked up by this key, so what is hashed must never change.
        exporter = self.exporter
        inputs = [origin.fingerprint for origin in exporter.inputs()]
        return job_key("export", exporter.kind, exporter.revision, exporter.settings, inputs, self.model_id)

    def write(self, folder: Path) -> ExportManifest:
        """Write the export's files and manifest into `folder`, which must be empty or absent."""
        exporter = self.exporter
        with closing(FileWriter(folder)) as files:
            account = exporter.write(files)
            digests, sizes = files.digests(), LocalLocation(folder).files() or {}
            manifest = ExportManifest(
                exporter.kind, self.key(), self.model, exporter.settings, exporter.inputs(), account, digests, sizes
            )
            files.add(MANIFEST, [manifest.to_json()])
            files.digests()
        return manifest


def require_count(flag: str, value: object, most: int) -> None:
    if type(value) is not int or not 1 <= value <= most:
        raise InputError(f"{flag} must be a whole number from 1 to {most:,}, not {value!r}.")
