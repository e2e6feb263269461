"""A recipe's files, and the utterances in them."""

import hashlib
from collections.abc import Iterator
from typing import Protocol

from modelops.base.errors import InputError, listed
from modelops.base.limits import MIB
from modelops.base.text import without_credentials
from modelops.exports.features.config import Config
from modelops.exports.features.kaldi import MatrixError, read_matrix
from modelops.exports.features.tables import Entry, is_command, parse_labels, parse_scp, parse_vocabulary
from modelops.records.export_manifest import Input
from modelops.storage.location import Location, OpenFile
from modelops.tensors.dtypes import Array

MAX_TABLE_BYTES = 256 * MIB
_OPEN_ARCHIVES = 100


class Root(Protocol):
    """Resolves the paths that a recipe names."""

    def find(self, path: str) -> Location: ...

    def advice(self, path: str) -> str | None:
        """Return a hint for the user about a path that was not found, or None."""


class KaldiRecipe:
    def __init__(self, config: Config, config_file: Input, root: Root) -> None:
        self.config, self._root = config, root
        self._origins = [config_file]
        self._open: dict[str, tuple[OpenFile, str]] = {}
        self._archives: list[Input] | None = None
        self.vocabulary = parse_vocabulary(*self._table("vocabulary", config.vocab_file, "vocab_file"))
        scp, self.scp_name = self._table("scp", config.valid_scp_path, "valid_scp_path")
        self.entries = parse_scp(scp, self.scp_name)
        labels, self.labels_name = self._table("labels", config.valid_lab_path, "valid_lab_path")
        self.labels = parse_labels(labels, self.labels_name)
        unlabelled = [entry for entry in self.entries if entry.id not in self.labels]
        if unlabelled:
            lines = (f"utterance {entry.id} ({self.scp_name}, line {entry.line})." for entry in unlabelled)
            raise InputError(listed(f"{self.labels_name} has no label for", lines), "labels are joined by id.")

    def where(self, entry: Entry) -> str:
        place = f"{without_credentials(entry.path)}:{entry.offset}"
        return f"utterance {entry.id} in {place} ({self.scp_name}, line {entry.line})"

    def matrices(self) -> Iterator[tuple[Entry, Array]]:
        """Yield each utterance with its matrix. A complete pass also records each archive's identity for `origins`."""
        seen: dict[str, tuple[str, str | hashlib._Hash]] = {}
        for entry in self.entries:
            file, uri = self._archive(entry)
            try:
                matrix = read_matrix(file, entry.offset, entry.rows, entry.columns)
            except MatrixError as error:
                raise InputError(f"{self.where(entry)}: {error}.") from None
            # Only what is used is hashed, since an scp may take a few utterances from a very large archive.
            _, identity = seen.setdefault(entry.path, (uri, file.identity or hashlib.sha256()))
            if not isinstance(identity, str):
                identity.update(str(matrix.shape).encode())
                identity.update(matrix.data)
            yield entry, matrix
        self._archives = [
            _archive_origin(path, uri, identity if isinstance(identity, str) else f"sha256:{identity.hexdigest()}")
            for path, (uri, identity) in seen.items()
        ]

    def origins(self) -> list[Input]:
        if self._archives is None:
            self._archives = self._named_by_storage()
        if self._archives is None:
            for _ in self.matrices():
                pass
        return [*self._origins, *(self._archives or ())]

    def close(self) -> None:
        while self._open:
            self._open.popitem()[1][0].close()

    def _named_by_storage(self) -> list[Input] | None:
        """Identify the archives without reading them, or return None if any of them has no ETag or the like."""
        found = []
        for entry in {entry.path: entry for entry in self.entries}.values():
            file, uri = self._archive(entry)
            if file.identity is None:
                return None
            found.append(_archive_origin(entry.path, uri, file.identity))
        return found

    def _table(self, role: str, path: str, key: str) -> tuple[bytes, str]:
        try:
            if is_command(path):
                raise InputError("it is a shell pipe (|), and modelops never runs a command.", "name a file.")
            location = self._root.find(path)
            content = location.read_bytes(MAX_TABLE_BYTES)
        except InputError as error:
            raise self._not_found(f"{self._origins[0].name}, {key}", path, error) from None
        name = without_credentials(path)
        self._origins.append(Input(role, name, location.uri, f"sha256:{hashlib.sha256(content).hexdigest()}"))
        return content, name

    def _archive(self, entry: Entry) -> tuple[OpenFile, str]:
        """Return an entry's open archive and its URI.

        The least recently used archive is closed when too many are open, since each utterance may have its own.
        """
        if (found := self._open.pop(entry.path, None)) is None:
            if len(self._open) == _OPEN_ARCHIVES:
                self._open.pop(next(iter(self._open)))[0].close()
            try:
                location = self._root.find(entry.path)
                found = location.open(), location.uri
            except InputError as error:
                raise self._not_found(self.where(entry), entry.path, error) from None
        self._open[entry.path] = found
        return found

    def _not_found(self, where: str, path: str, error: InputError) -> InputError:
        advice = self._root.advice(path) if "does not exist" in error.message else None
        return InputError(f"{where}: {error.message}", advice or error.hint)


def _archive_origin(path: str, uri: str, identity: str) -> Input:
    return Input("archive", without_credentials(path), uri, identity)
