"""The files of a model."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from itertools import filterfalse

from modelops.base.errors import MissingError
from modelops.base.limits import MIB
from modelops.records.file_table import StoredFile
from modelops.storage.location import Location, OpenFile
from modelops.storage.scratch import is_scratch
from modelops.storage.transfer import copy_in_spans, sha256_of

_LARGE_BYTES = 16 * MIB


class Files:
    """A folder's files, or a lone file as a set of one. Each is opened when needed, and stays open until `close`."""

    def __init__(self, root: Location) -> None:
        sizes = root.files()
        self.root = root
        self.is_folder = sizes is not None
        self.sizes = sizes or {}
        """The size of each file by path, as the folder's listing gives it."""
        self.paths = list(self.sizes) if self.is_folder else [root.name]
        self.unlisted, self.broken = list(root.unlisted), list(root.broken)
        self._prefix = ""
        self._opened: dict[str, OpenFile] = {}
        self._hashes: dict[str, str] = {}

    def within(self, folder: str, paths: Iterable[str] | None = None) -> "Files":
        """Return the files in `folder`, limited to `paths` if given. The result shares this object's open files."""
        start, part = f"{folder}/" if folder else "", copy.copy(self)
        kept = self.paths if paths is None else paths
        part.root, part._prefix = self.root.child(folder) if folder else self.root, self._prefix + start
        part.sizes = {path.removeprefix(start): self.sizes[path] for path in kept if path.startswith(start)}
        part.paths = list(part.sizes)
        part.unlisted = [path.removeprefix(start) for path in self.unlisted if path.startswith(start)]
        part.broken = [path.removeprefix(start) for path in self.broken if path.startswith(start)]
        return part

    def without_scratch(self) -> "Files":
        """Return the files outside the temporary folders of other modelops processes, whether running or killed."""
        return self.within("", filterfalse(is_scratch, self.paths)) if self.is_folder else self

    def location(self, path: str) -> Location:
        return self.root.child(path) if self.is_folder else self.root

    def open(self, path: str) -> OpenFile:
        if (key := self._prefix + path) not in self._opened:
            self._opened[key] = self.location(path).open()
        return self._opened[key]

    def sizes_with(self, paths: Iterable[str]) -> dict[str, int]:
        """Return `sizes` plus any of `paths` that exist but were not listed, as in a folder that may not be listed."""
        found = dict(self.sizes)
        for path in paths:
            if path not in found:
                with suppress(MissingError):
                    found[path] = self.open(path).size
        return found

    def sha256(self, path: str) -> str:
        if (key := self._prefix + path) not in self._hashes:
            with self._briefly(path) as file:
                self._hashes[key] = sha256_of(file)
        return self._hashes[key]

    def identity(self, path: str) -> str:
        """Return an identifier of a file's exact contents: the storage's own, such as an ETag, or else its SHA-256."""
        with self._briefly(path) as file:
            named = file.identity
        return named or f"sha256:{self.sha256(path)}"

    def copy(self, path: str, target: Location, spans: Sequence[tuple[int, int]] = ()) -> tuple[StoredFile, list[str]]:
        with self._briefly(path) as file, target.create(file.size) as sink:
            return copy_in_spans(file, sink, spans)

    @contextmanager
    def _briefly(self, path: str) -> Iterator[OpenFile]:
        """Open a file for one use.

        A small file is closed afterwards, since a folder may have more than can be open at once. A large one stays
        open, since reopening it may be slow.
        """
        if self._prefix + path in self._opened or self.sizes.get(path, _LARGE_BYTES) >= _LARGE_BYTES:
            yield self.open(path)
        else:
            with closing(self.location(path).open()) as file:
                yield file

    def close(self) -> None:
        while self._opened:
            self._opened.popitem()[1].close()
