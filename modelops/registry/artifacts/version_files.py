"""The files of a version that modelops made: an MLflow model with the `modelops` flavour.

MLmodel, manifest.json, lineage.json
data/      the checkpoint and its sidecars, or a model folder
given/     sidecars as `--with` gave them, for replay
code/      the network, if the version runs as a pyfunc

An MLflow model of another flavour keeps its own layout instead, so that MLflow still loads it. Our files join it at the
top, and an import keeps the original MLmodel as given/MLmodel.

A name that MLflow cannot carry is stored escaped. Only MLmodel has such names; every other record has the original.
"""

import posixpath
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

from modelops.base import limits
from modelops.base.errors import CheckError, InputError, listed
from modelops.base.text import ended
from modelops.formats.containers.container import Arrangement
from modelops.formats.containers.mlmodel import (
    FLAVOUR,
    MLMODEL,
    ORIGINAL_NAMES,
    dump_mlmodel,
    parse_mlmodel,
    read_flavours,
    with_stored_names,
    without_our_flavour,
)
from modelops.records.file_table import StoredFile, size_problems
from modelops.records.lineage import Record
from modelops.records.manifest import Manifest
from modelops.records.route import Route
from modelops.records.stored import read_record
from modelops.records.upgrades import FORMAT
from modelops.records.written import Written
from modelops.registry.artifacts.pyfunc import PYFUNC, package_name, pyfunc_files, pyfunc_parts
from modelops.storage.files import Files
from modelops.storage.location import Location
from modelops.storage.names import EscapedNames, original_path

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
    folder: str | None = None
    """Where the model folder is: `data`, or `.` for the top of the version. None for a lone checkpoint."""


@dataclass(frozen=True)
class VersionFiles:
    """A version's stored files. Each part is read on first use, and raises `CheckError` if it is missing or damaged."""

    files: Files
    manifest_sha256: str | None
    """The manifest's hash according to the version's tag, or None. Release 1 did not set that tag."""
    route: Route = field(default_factory=Route)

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
    def _raw_manifest(self) -> bytes:
        return self._read(MANIFEST)

    @cached_property
    def fingerprint(self) -> str:
        return StoredFile.of(self._raw_manifest).sha256

    @cached_property
    def manifest(self) -> Manifest:
        name = f"{self.files.root}/{MANIFEST}"
        if self.manifest_sha256 not in (None, self.fingerprint):
            raise CheckError(f"{name} does not match the hash in the version's tag.", RESTORE)
        manifest = Manifest.from_json(self._raw_manifest, name)
        if not (self.manifest_sha256 and manifest.files) and manifest.digest != self.flavour.digest:
            raise CheckError(f"{name} does not match the recorded digest.", RESTORE)
        return manifest

    @cached_property
    def record(self) -> Record:
        record = Record.from_json(self._read_checked(_LINEAGE), f"{self.files.root}/{_LINEAGE}")
        return record.left_in(self.route.home) if self.route.home else record

    def given_sidecars(self) -> dict[str, bytes]:
        return {name: self._read_checked(f"{_GIVEN}/{name}") for name in self.record.given_sidecars}

    @cached_property
    def content(self) -> Files:
        """The stored model folder, without our own files."""
        if problems := size_problems(self.expected_sizes(), self.files.sizes):
            raise CheckError(listed(f"the files in {self.files.root} are incomplete", map(ended, problems)), RESTORE)
        paths = [path for path in self.expected_sizes() if not is_ours(path)]
        return self.files.within(self.prefix.rstrip("/"), paths)

    @property
    def prefix(self) -> str:
        """The path from the top of the version to its model folder: `data/`, or empty."""
        return f"{DATA}/" if self.flavour.folder == DATA else ""

    def own_mlmodel(self) -> bytes:
        """The MLmodel of a stored MLflow model, as it would be without modelops."""
        if self.record.operation == "import":
            return self._read_checked(f"{_GIVEN}/{MLMODEL}")
        return dump_mlmodel(without_our_flavour(parse_mlmodel(self._read_checked(MLMODEL))))

    def expected_sizes(self) -> dict[str, int | None]:
        """The recorded size of every file but the manifest.

        Release 1 recorded no file table, so its versions' paths are worked out from MLmodel and the record, and their
        sizes are None.
        """
        if self.manifest.files is not None:
            return {path: file.size for path, file in self.manifest.files.items()}
        given = [f"{_GIVEN}/{name}" for name in self.record.given_sidecars]
        served = pyfunc_files(read_flavours(self.files).get(PYFUNC))
        return dict.fromkeys([self.flavour.checkpoint, *self.flavour.sidecars, *given, *served])

    def sizes(self) -> dict[str, int]:
        """The size of each file that is there, without those that loading the model may have left."""
        found = self.files.sizes_with(self.expected_sizes())
        return {path: size for path, size in found.items() if not _is_left_by_loading(path)}

    def problems(self) -> list[str]:
        """List the files that are missing, extra or changed. Tensor data that the table skips is not read."""
        expected = self.expected_sizes()
        found = {path: size for path, size in self.sizes().items() if path != MANIFEST}
        problems = size_problems(expected, self.files.sizes_with(expected))
        sized = [path for path in found if path in expected and expected[path] in (None, found[path])]
        problems += [f"file {path} differs" for path in sized if not self.matches(path, self.files, path)]
        if self.manifest.files is None:
            return problems + self._code_problems([*found])
        return problems + [f"file {path} is extra" for path in found if path not in expected]

    def matches(self, stored_as: str, files: Files, path: str) -> bool:
        """Whether `path` among `files` is this version's file `stored_as`, apart from tensor data."""
        if self.manifest.files is None:
            # Release 1 hashed only the sidecars and an imported file.
            if stored_as in self.flavour.sidecars:
                return self.manifest.sidecars.get(posixpath.basename(stored_as)) == files.sha256(path)
            imported = self.record.file_sha256 if stored_as == self.flavour.checkpoint else None
            return imported is None or imported == files.sha256(path)
        if (entry := self.manifest.files.get(stored_as)) is None:
            return False
        return entry.matches(files.open(path)) if entry.tensor_spans else entry.sha256 == files.sha256(path)

    def _code_problems(self, paths: Sequence[str]) -> list[str]:
        """Without a file table, bundled code can still be checked, because its package is named by a hash of it."""
        packages: dict[str, dict[str, bytes]] = {}
        for path in paths:
            if path.startswith("code/network_"):
                _, name, file = path.split("/", 2)
                packages.setdefault(name, {})[file] = self.files.location(path).read_bytes(limits.MAX_SIDECAR_BYTES)
        return [f"the files in code/{name} differ" for name, files in packages.items() if package_name(files) != name]

    def _read_checked(self, path: str) -> bytes:
        raw, table = self._read(path), self.manifest.files
        if table is not None and table.get(path) != StoredFile.of(raw):
            raise CheckError(f"{self.files.root}/{path} does not match its recorded hash.", RESTORE)
        return raw

    def _read(self, path: str) -> bytes:
        if path not in self.files.sizes:
            raise CheckError(f"{self.files.root}/{path} is missing.", RESTORE)
        return self.files.location(path).read_bytes(limits.MAX_STRUCTURE_BYTES)


def _is_left_by_loading(path: str) -> bool:
    """Whether loading the model may have left this file.

    A local store's models are loaded in place, and both Python and earlier releases of MLflow write there.
    """
    return "__pycache__" in path.split("/")[:-1] or path == "registered_model_meta"


def has_our_records(files: Files) -> bool:
    """Whether these are a version's files, whatever has become of their MLmodel."""
    if MANIFEST in files.sizes and _LINEAGE in files.sizes:
        with suppress(CheckError):
            return bool(Manifest.from_json(files.location(MANIFEST).read_bytes(limits.MAX_STRUCTURE_BYTES), MANIFEST))
    return False


def files_at(root: Location) -> Files:
    """The files at `root`, under their original names if they are a version of ours that had to escape some."""
    files = Files(root)
    if all(original_path(path) == path for path in files.sizes):
        return files
    with suppress(InputError):  # whoever needs the MLmodel reports its damage
        if isinstance(ours := read_flavours(files).get(FLAVOUR), dict) and ORIGINAL_NAMES in ours:
            return Files(EscapedNames(root))
    return files


def is_ours(path: str) -> bool:
    """Whether a file at the top of a version is one that modelops adds to a model."""
    return path in (MANIFEST, _LINEAGE) or path.startswith(f"{_GIVEN}/")


def own_mlmodel(files: Files, arrangement: Arrangement) -> bytes | None:
    """The MLmodel of files that are an MLflow model before modelops makes them one."""
    return files.location(MLMODEL).read_bytes(limits.MAX_SIDECAR_BYTES) if arrangement.flavours else None


def model_files(
    record: Record, written: Written, prefix: str, given: Mapping[str, bytes], ids: Mapping[str, str]
) -> dict[str, bytes]:
    """Everything that is still to be stored beside what was written at `prefix`. `ids` name the run and the model."""
    manifest, bundle, checkpoint = written.manifest, written.bundle, prefix + written.entry
    assert manifest is not None
    files, sidecars = dict[str, bytes](), [prefix + name for name in written.files if name != written.entry]
    flavour = {"format": FORMAT, "checkpoint": checkpoint, "layout": record.layout, "digest": manifest.digest}
    flavour |= {"folder": prefix.rstrip("/") or ".", "sidecars": []} if record.is_folder else {"sidecars": sidecars}
    mlmodel: dict[str, Any] = {"flavors": {}, "mlflow_version": record.provenance.get("mlflow")}
    if written.mlmodel is not None:
        size = sum(file.size for path, file in written.files.items() if path != MLMODEL)
        created = datetime.now(UTC).strftime("%Y-%m-%d %H:%M:%S.%f")
        mlmodel = {**parse_mlmodel(written.mlmodel), "model_size_bytes": size, "utc_time_created": created}
        given = {**given, MLMODEL: written.mlmodel} if record.operation == "import" else given
    mlmodel["flavors"][FLAVOUR] = flavour
    files |= {f"{_GIVEN}/{name}": content for name, content in given.items()}
    if bundle is not None:
        mlmodel["flavors"][PYFUNC], code = pyfunc_parts(bundle, checkpoint)
        mlmodel["signature"] = dict(bundle.signature)
        files |= code
    table = {prefix + name: file for name, file in written.files.items()}
    stored = with_stored_names({**mlmodel, **ids}, [*table, *files])
    files |= {_LINEAGE: record.to_json(), MLMODEL: dump_mlmodel(stored)}
    table |= {path: StoredFile.of(content) for path, content in files.items()}
    return files | {MANIFEST: replace(manifest, files=table).to_json()}
