"""The hashes of everything in a checkpoint, and the digest over them."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

from modelops.core.errors import CheckError, InputError

if TYPE_CHECKING:
    from modelops.core.ledger import Contents

FORMAT = 1


@dataclass(frozen=True)
class Manifest:
    tensors: Mapping[str, tuple[str, tuple[int, ...], str]]
    """dtype, shape and SHA-256 by path."""
    values: Mapping[str, str]
    sidecars: Mapping[str, str]

    @classmethod
    def of(cls, contents: "Contents") -> "Manifest":
        """Reads whichever tensors have not been read yet."""
        tensors = {path: (item.dtype.name, item.shape, item.sha256()) for path, item in contents.tensors.items()}
        return cls(tensors, contents.values, contents.sidecars)

    @cached_property
    def digest(self) -> str:
        # Stored versions are verified against this, so its input must never change.
        text = json.dumps([self.tensors, self.values, self.sidecars], sort_keys=True, separators=(",", ":"))
        return hashlib.sha256(text.encode()).hexdigest()

    def differences(self, found: "Manifest") -> list[str]:
        """How `found` departs from this manifest."""
        return [
            *_compare("tensor", self.tensors, found.tensors),
            *_compare("value", self.values, found.values),
            *_compare("sidecar", self.sidecars, found.sidecars),
        ]

    def to_json(self) -> bytes:
        tensors = {
            path: {"dtype": dtype, "shape": shape, "sha256": sha} for path, (dtype, shape, sha) in self.tensors.items()
        }
        body = {"digest": self.digest, "tensors": tensors, "values": self.values, "sidecars": self.sidecars}
        return json.dumps({"format": FORMAT, **body}).encode()

    @classmethod
    def from_json(cls, raw: bytes, name: str) -> "Manifest":
        body = stored_json(raw, name, FORMAT)
        try:
            tensors = {
                path: (item["dtype"], tuple(item["shape"]), item["sha256"]) for path, item in body["tensors"].items()
            }
            return cls(tensors, dict(body["values"]), dict(body["sidecars"]))
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise CheckError(f"{name} is damaged: {error!r}.") from None


def _compare(kind: str, expected: Mapping[str, object], found: Mapping[str, object]) -> Iterator[str]:
    for path, item in expected.items():
        if path not in found:
            yield f"{kind} {path} is missing"
        elif found[path] != item:
            yield f"{kind} {path} differs"
    yield from (f"{kind} {path} is unexpected" for path in found if path not in expected)


def stored_json(raw: bytes, name: str, newest: int) -> dict[str, Any]:
    """Parse a record that modelops stored, refusing one in a format later than `newest`."""
    try:
        body = json.loads(raw)
    except (ValueError, RecursionError) as error:
        raise CheckError(f"{name} is damaged: {error}.") from None
    if not isinstance(body, dict) or not isinstance(body.get("format"), int):
        raise CheckError(f"{name} is damaged: it has no format number.")
    if body["format"] > newest:
        raise InputError(f"{name} has format {body['format']}, from a later modelops.", "upgrade modelops.")
    return body
