"""Storing files under names that MLflow can carry.

MLflow puts a name into a URL unquoted, decodes it until it stops changing, and parses it as a URL of its own. Its
server and its client both do, so no way of quoting gets such a name through. It is stored escaped instead, as XML
escapes names: `run#1.pt` becomes `run_x0023_1.pt`.
"""

import re
from contextlib import AbstractContextManager
from pathlib import Path

from modelops.storage.location import Location, OpenFile, safe_path
from modelops.tensors.streams import Sink

_UNSAFE = re.compile(
    r"""[#?%:\\\x00-\x1f\x7f\ud800-\udfff]
    | (?<![^/])[ ] | [ ;](?![^/])   # lost at the start or the end of a name
    | _(?=x[0-9A-F]{4})             # would be taken for an escape
    """,
    re.VERBOSE,
)
_ESCAPE = re.compile(r"_x([0-9A-F]{4})_")


def stored_path(path: str) -> str:
    """Escape the characters in `path` that MLflow cannot carry. Most paths do not change, and no two collide."""
    return _UNSAFE.sub(lambda found: f"_x{ord(found[0]):04X}_", path)


def original_path(stored: str) -> str:
    """The path that `stored_path` turns into `stored`, or `stored` itself if there is none."""
    path = _ESCAPE.sub(lambda found: chr(int(found[1], 16)), stored)
    return path if stored_path(path) == stored else stored


class EscapedNames(Location):
    """A location that presents its files under their original names, and stores them under escaped ones."""

    def __init__(self, stored: Location, name: str | None = None) -> None:
        self._stored, self._name, self.uri = stored, name or stored.name, stored.uri

    def __str__(self) -> str:
        return str(self._stored)

    @property
    def is_streamed(self) -> bool:
        return self._stored.is_streamed

    @property
    def name(self) -> str:
        return self._name

    def child(self, path: str) -> "EscapedNames":
        return EscapedNames(self._stored.child(stored_path(safe_path(path))), path.rpartition("/")[2])

    def files(self) -> dict[str, int] | None:
        sizes = self._stored.files()
        self.unlisted = list(map(original_path, self._stored.unlisted))
        return None if sizes is None else dict(sorted((original_path(path), size) for path, size in sizes.items()))

    def open(self) -> OpenFile:
        return self._stored.open()

    def create(self, size: int = 0) -> AbstractContextManager[Sink]:
        return self._stored.create(size)

    def put(self, file: Path) -> None:
        self._stored.put(file)

    def sync(self) -> None:
        self._stored.sync()

    def abort_uploads(self) -> None:
        self._stored.abort_uploads()

    def remove(self) -> None:
        self._stored.remove()
