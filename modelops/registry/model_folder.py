"""The files of a version that modelops made: an MLflow model with the `modelops` flavour.

MLmodel, manifest.json, lineage.json
data/      the checkpoint and its sidecars
given/     sidecars as `--with` gave them, for replay
code/      the network, if the version runs as a pyfunc
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import yaml

from modelops.core import limits
from modelops.core.errors import CheckError, InputError
from modelops.core.file_table import StoredFile
from modelops.core.manifest import Manifest
from modelops.core.record import Record
from modelops.core.stored import read_record
from modelops.core.written import Written
from modelops.formats.yaml_text import load_yaml
from modelops.registry.pyfunc import PYFUNC, pyfunc_files, pyfunc_parts
from modelops.storage.files import Files

FORMAT = 1
FLAVOUR = "modelops"
DATA = "data"
MANIFEST = "manifest.json"
RESTORE = "restore the version's files from a good copy."
_LINEAGE = "lineage.json"
_GIVEN = "given"


@dataclass(frozen=True)
class Flavour:
    """Our entry in MLmodel."""

    checkpoint: str
    sidecars: tuple[str, ...]
    layout: str
    digest: str


@dataclass(frozen=True)
class ModelFolder:
    """Each part is read when first asked for, and raises `CheckError` if it is missing or damaged."""

    files: Files
    manifest_sha256: str | None
    """From the version's tag. Release 1 set none."""

    @cached_property
    def flavour(self) -> Flavour:
        try:
            flavours = read_flavours(self.files)
        except InputError as error:
            raise CheckError(error.message) from None
        if FLAVOUR not in flavours:
            raise CheckError(f"the files in {self.files.root} are incomplete: there is no MLmodel of ours.", RESTORE)
        return read_record(Flavour, flavours[FLAVOUR], f"{self.files.root}/MLmodel", FORMAT)

    @cached_property
    def manifest(self) -> Manifest:
        raw, name = self._read(MANIFEST), f"{self.files.root}/{MANIFEST}"
        if self.manifest_sha256 not in (None, StoredFile.of(raw).sha256):
            raise CheckError(f"{name} does not match the hash in the version's tag.", RESTORE)
        manifest = Manifest.from_json(raw, name)
        if self.manifest_sha256 is None and manifest.digest != self.flavour.digest:
            raise CheckError(f"{name} does not match the recorded digest.", RESTORE)
        return manifest

    @cached_property
    def record(self) -> Record:
        return Record.from_json(self._read_checked(_LINEAGE), f"{self.files.root}/{_LINEAGE}")

    def given_sidecars(self) -> dict[str, bytes]:
        return {name: self._read_checked(f"{_GIVEN}/{name}") for name in self.record.given_sidecars}

    def expected_sizes(self) -> dict[str, int | None]:
        """Every file but the manifest. Release 1 recorded no sizes, and only its other files tell what it stored."""
        if self.manifest.files is not None:
            return {path: file.size for path, file in self.manifest.files.items()}
        given = [f"{_GIVEN}/{name}" for name in self.record.given_sidecars]
        served = pyfunc_files(read_flavours(self.files).get(PYFUNC))
        return dict.fromkeys([self.flavour.checkpoint, *self.flavour.sidecars, *given, *served])

    def _read_checked(self, path: str) -> bytes:
        raw, table = self._read(path), self.manifest.files
        if table is not None and table.get(path) != StoredFile.of(raw):
            raise CheckError(f"{self.files.root}/{path} does not match its recorded hash.", RESTORE)
        return raw

    def _read(self, path: str) -> bytes:
        if path not in self.files.sizes:
            raise CheckError(f"{self.files.root}/{path} is missing.", RESTORE)
        return self.files.location(path).read_bytes(limits.MAX_STRUCTURE_BYTES)


def read_flavours(files: Files) -> Mapping[str, Any]:
    """Each flavour's entry in the folder's MLmodel, if it has one."""
    if "MLmodel" not in files.sizes:
        return {}
    file = files.location("MLmodel")
    body = load_yaml(file.read_bytes(limits.MAX_SIDECAR_BYTES), str(file), repeated_keys=True)
    flavours = body.get("flavors") if isinstance(body, dict) else None
    return flavours if isinstance(flavours, dict) else {}


def model_files(
    record: Record, written: Written, given: Mapping[str, bytes], ids: Mapping[str, str]
) -> dict[str, bytes]:
    """Everything but the checkpoint itself. `ids` are the run and model ids, for MLmodel."""
    manifest, bundle, checkpoint = written.manifest, written.bundle, f"{DATA}/{written.entry}"
    assert manifest is not None
    files = {f"{DATA}/{name}": content for name, content in written.sidecars.items()}
    flavour = {"format": FORMAT, **asdict(Flavour(checkpoint, tuple(files), record.layout, manifest.digest))}
    mlmodel: dict[str, Any] = {"flavors": {FLAVOUR: flavour}, "mlflow_version": record.provenance.get("mlflow"), **ids}
    files |= {f"{_GIVEN}/{name}": content for name, content in given.items()}
    if bundle is not None:
        mlmodel["flavors"][PYFUNC], code = pyfunc_parts(bundle, checkpoint)
        mlmodel["signature"] = dict(bundle.signature)
        files |= code
    files |= {_LINEAGE: record.to_json(), "MLmodel": yaml.safe_dump(mlmodel).encode()}
    table = {f"{DATA}/{name}": file for name, file in written.weight_files.items()}
    table |= {path: StoredFile.of(content) for path, content in files.items()}
    return files | {MANIFEST: replace(manifest, files=table).to_json()}
