"""The hashes of everything in a checkpoint, and the digest over them."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from modelops.engine.ledger import Contents
from modelops.records.file_table import StoredFile
from modelops.records.stored import read_record, stored_json
from modelops.records.upgrades import FORMAT


class TensorHash(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    sha256: str


@dataclass(frozen=True)
class Manifest:
    tensors: Mapping[str, TensorHash]
    values: Mapping[str, str]
    sidecars: Mapping[str, str]
    files: Mapping[str, StoredFile] | None = None
    """The file table: every file of the version but the manifest, by path. None for a version of release 1."""

    @classmethod
    def of(cls, contents: Contents) -> "Manifest":
        """Hash everything in `contents`, reading any tensor that has not been read yet."""
        tensors = {
            path: TensorHash(item.dtype.name, item.shape, item.sha256()) for path, item in contents.tensors.items()
        }
        return cls(tensors, contents.values, contents.file_hashes())

    @cached_property
    def digest(self) -> str:
        # Stored versions are verified against this digest, so what is hashed must never change.
        text = json.dumps([self.tensors, self.values, self.sidecars], sort_keys=True, separators=(",", ":"))
        return hashlib.sha256(text.encode()).hexdigest()

    def differences(self, found: "Manifest") -> list[str]:
        """Describe each way in which `found` differs from this manifest."""
        return [
            *_compare("tensor", self.tensors, found.tensors),
            *_compare("value", self.values, found.values),
            *_compare("sidecar", self.sidecars, found.sidecars),
        ]

    def to_json(self) -> bytes:
        tensors = {path: item._asdict() for path, item in self.tensors.items()}
        body = {"digest": self.digest, "tensors": tensors, "values": self.values, "sidecars": self.sidecars}
        files = {path: vars(file) for path, file in self.files.items()} if self.files else None
        return json.dumps({"format": FORMAT, **body, "files": files}).encode()

    @classmethod
    def from_json(cls, raw: bytes, name: str) -> "Manifest":
        return read_record(cls, stored_json(raw, name), name, FORMAT)


def _compare(kind: str, expected: Mapping[str, object], found: Mapping[str, object]) -> Iterator[str]:
    for path, item in expected.items():
        if path not in found:
            yield f"{kind} {path} is missing"
        elif found[path] != item:
            yield f"{kind} {path} differs"
    yield from (f"{kind} {path} is unexpected" for path in found if path not in expected)
