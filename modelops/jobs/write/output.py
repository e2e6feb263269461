"""Writing a transform's result to a file or a folder of the user's choosing."""

import os
import posixpath
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from modelops.base.errors import InputError
from modelops.base.text import some
from modelops.checkpoint.findings import Note, warning
from modelops.formats.containers.container import has_checkpoint_suffix
from modelops.formats.containers.output_format import OutputFormat
from modelops.jobs.source.sidecars import stale_neighbours
from modelops.jobs.source.source import Source
from modelops.jobs.write.derivation import Derived
from modelops.jobs.write.replacing import is_at, refuse_stores, require_replaceable_files, require_replaceable_folder
from modelops.records.written import Written
from modelops.storage.local import LocalLocation, os_errors
from modelops.storage.publish import staged_for
from modelops.storage.scratch import scratch_folder

Publish: TypeAlias = Callable[[Written], list[Note]]
"""Puts a result that has passed its checks in its place, and returns warnings."""


@dataclass(frozen=True)
class Output:
    path: Path
    overwrite: bool

    def is_folder(self, source: Source, wanted: OutputFormat) -> bool:
        """Whether the output is a folder.

        It is if the source is a model folder, unless the output's name or format is that of a file.
        """
        is_file = has_checkpoint_suffix(self.path.name) or not wanted.fits_a_version
        return source.container.packs_as_folder and not is_file

    def require_free(self, is_folder: bool, source: Source, others: Sequence[Source] = ()) -> None:
        """Refuse to replace anything but one file or one model, and even that without `overwrite`."""
        if is_folder:
            require_replaceable_folder(self.path, self.overwrite, source, others)
        else:
            self._displaced(source, others)

    @contextmanager
    def staging_folder(self, derived: Derived) -> Iterator[tuple[LocalLocation, Publish]]:
        """A place to write the result, and the function that makes it the output folder."""
        source, package = derived.derivation.source, derived.package
        if package and source.container.flavours and not package.flavours and is_at(source, self.path):
            raise InputError(
                f"the result is no MLflow model, so replacing {self.path} would lose its code and environment.",
                "choose another output.",
            )

        def is_still_free() -> bool:
            self.require_free(True, source, derived.derivation.others)
            return True

        def publish(written: Written) -> list[Note]:
            staged.replace_target(is_still_free)
            return []

        with staged_for(self.path) as staged:
            yield LocalLocation(staged.path), publish

    @contextmanager
    def staging_file(self, derived: Derived) -> Iterator[tuple[LocalLocation, Publish]]:
        """A place to write the result, and the function that makes it the output file, with its changed sidecars."""
        source, outcome = derived.derivation.source, derived.outcome
        changed = dict(outcome.result.sidecars.items() - source.usable.sidecars.items())

        def publish(written: Written) -> list[Note]:
            moves = {self.path.name: written.entry} | {f"{self._sidecars.name}/{name}": name for name in changed}
            with os_errors("write", self.path):
                for path, name in moves.items():
                    (staged.path / path).parent.mkdir(exist_ok=True)
                    (folder / name).rename(staged.path / path)
            replaced = staged.add_to_target([*moves], lambda: self._displaced(source, derived.derivation.others))
            gone = [posixpath.basename(path) for path in replaced if path not in moves]
            notes = [warning(f"The earlier output's sidecars went with it: {some(gone, 20)}.")] if gone else []
            return [*notes, *stale_neighbours(self.path, changed, outcome.findings)]

        with staged_for(self.path.parent, inside=True) as staged, scratch_folder(staged.path.parent) as folder:
            yield LocalLocation(folder), publish

    @property
    def _sidecars(self) -> Path:
        return Path(f"{self.path}.sidecars")

    def _displaced(self, source: Source, others: Sequence[Source]) -> list[str]:
        """The earlier output and its sidecars, which would be mistaken for the new output's if they stayed."""
        is_in_place = source.origin.version is None
        require_replaceable_files([self.path], self.overwrite, others if is_in_place else [source, *others])
        with os_errors("write", self._sidecars):
            sidecars = sorted(self._sidecars.iterdir()) if self._sidecars.exists() else []
        require_replaceable_files(sidecars, self.overwrite, [source, *others])
        own = [self.path.name] if os.path.lexists(self.path) else []
        return own + [f"{self._sidecars.name}/{path.name}" for path in sidecars]


def local_output(path: str | os.PathLike[str]) -> Path:
    text = os.fspath(path)
    if "://" in text or not text.strip():
        raise InputError(
            "--output takes a path on this machine.",
            "to put a result on S3, use a store that keeps its artifacts there.",
        )
    refuse_stores(output := Path(os.path.expanduser(text)))
    return output
