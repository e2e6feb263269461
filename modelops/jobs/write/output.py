"""Writing a transform's result to a file or a folder of the user's choosing."""

import os
import posixpath
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from modelops.base.errors import InputError
from modelops.base.text import some
from modelops.checkpoint.findings import Check, Finding, Note, warning
from modelops.engine.runner import Outcome
from modelops.formats.containers.container import has_checkpoint_suffix
from modelops.formats.containers.output_format import OutputFormat
from modelops.jobs.source.sidecars import stale_neighbours
from modelops.jobs.source.source import Source
from modelops.jobs.write.derivation import Derived
from modelops.jobs.write.replacing import (
    is_at,
    refuse_losing_a_program,
    refuse_stores,
    require_replaceable_files,
    require_replaceable_folder,
)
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
        return source.container.packs_as_folder and wanted.fits_a_version and not self.names_a_file

    @property
    def names_a_file(self) -> bool:
        return has_checkpoint_suffix(self.path.name)

    def neighbour_checks(self, source: Source, outcome: Outcome) -> list[Finding]:
        """Find the files beside the output that should have changed with it, and that a loader would read.

        That fails a check if the output takes the source's place, or continues its series of numbered names.
        """
        stale = list(stale_neighbours(self.path, _changed_sidecars(source, outcome), outcome.findings))
        own, earlier = (re.sub(r"[0-9]+", "0", name) for name in (self.path.name, source.container.own_entry))
        if stale and own == earlier:
            hint = "Write the result into a new folder, and copy its sidecars beside it."
            problems = [f"{path} would be out of date" for path, _ in stale]
            return [Check.of("the files beside the output agree with it", problems, id="sidecars", hint=hint)]
        return [warning(f"{path} is stale: it lies beside the output, but {advice}") for path, advice in stale]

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
        source = derived.derivation.source
        changed = _changed_sidecars(source, derived.outcome)

        def publish(written: Written) -> list[Note]:
            moves = {self.path.name: written.entry} | {f"{self._sidecars.name}/{name}": name for name in changed}
            with os_errors("write", self.path):
                for path, name in moves.items():
                    (staged.path / path).parent.mkdir(exist_ok=True)
                    (folder / name).rename(staged.path / path)
            replaced = staged.add_to_target([*moves], lambda: self._displaced(source, derived.derivation.others))
            gone = [posixpath.basename(path) for path in replaced if path not in moves]
            return [warning(f"The earlier output's sidecars went with it: {some(gone, 20)}.")] if gone else []

        with staged_for(self.path.parent, inside=True) as staged, scratch_folder(staged.path.parent) as folder:
            yield LocalLocation(folder), publish

    @property
    def _sidecars(self) -> Path:
        return Path(f"{self.path}.sidecars")

    def _displaced(self, source: Source, others: Sequence[Source]) -> list[str]:
        """The earlier output and its sidecars, which would be mistaken for the new output's if they stayed."""
        is_in_place = source.origin.version is None
        refuse_losing_a_program(source, [self.path])
        require_replaceable_files([self.path], self.overwrite, others if is_in_place else [source, *others])
        with os_errors("write", self._sidecars):
            sidecars = sorted(self._sidecars.iterdir()) if self._sidecars.exists() else []
        require_replaceable_files(sidecars, self.overwrite, [source, *others])
        own = [self.path.name] if os.path.lexists(self.path) else []
        return own + [f"{self._sidecars.name}/{path.name}" for path in sidecars]


def _changed_sidecars(source: Source, outcome: Outcome) -> dict[str, bytes]:
    return {name: new for name, new in outcome.result.sidecars.items() if source.usable.sidecars.get(name) != new}


def local_output(path: str | os.PathLike[str]) -> Path:
    text = os.fspath(path)
    if "://" in text or not text.strip():
        raise InputError(
            "--output takes a path on this machine.",
            "to put a result on S3, use a store that keeps its artifacts there.",
        )
    refuse_stores(output := Path(os.path.expanduser(text)))
    return output
