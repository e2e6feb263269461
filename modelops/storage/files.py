"""The files of a model."""

from collections.abc import Iterable
from contextlib import suppress

from modelops.core.errors import MissingError
from modelops.storage.location import Location, OpenFile
from modelops.storage.transfer import copy_file


class Files:
    """A folder's files, or a lone file as a set of one. Each is opened when needed, and stays open until `close`."""

    def __init__(self, root: Location) -> None:
        sizes = root.files()
        self.root = root
        self.is_folder = sizes is not None
        self.sizes = sizes or {}
        """By path, as the folder lists them."""
        self.paths = list(self.sizes) if self.is_folder else [root.name]
        self._opened: dict[str, OpenFile] = {}
        self._hashes: dict[str, str] = {}

    def location(self, path: str) -> Location:
        return self.root.child(path) if self.is_folder else self.root

    def open(self, path: str) -> OpenFile:
        if path not in self._opened:
            self._opened[path] = self.location(path).open()
        return self._opened[path]

    def sizes_with(self, paths: Iterable[str]) -> dict[str, int]:
        """`sizes`, with any of these files that the listing left out, as it does where it may not look."""
        found = dict(self.sizes)
        for path in paths:
            if path not in found:
                with suppress(MissingError):
                    found[path] = self.open(path).size
        return found

    def sha256(self, path: str) -> str:
        if path not in self._hashes:
            self._hashes[path] = copy_file(self.open(path), None, "Hashing")
        return self._hashes[path]

    def close(self) -> None:
        while self._opened:
            self._opened.popitem()[1].close()
