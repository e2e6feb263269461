"""Writing a transform's result to a file or a folder of the user's choosing."""

import os
import posixpath
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from modelops.base.errors import InputError
from modelops.base.text import some
from modelops.checkpoint.findings import failures_in, warning
from modelops.formats.containers.container import has_checkpoint_suffix
from modelops.formats.containers.folders.finding import DISTRIBUTED
from modelops.formats.containers.mlmodel import MLMODEL
from modelops.formats.containers.output_format import OutputFormat
from modelops.jobs.check.behaviour import Validation
from modelops.jobs.source.sidecars import stale_neighbours
from modelops.jobs.source.source import Source
from modelops.jobs.write.packing import FOLDER_FORMATS, Package
from modelops.jobs.write.replacing import is_at, refuse_stores, require_replaceable_files, require_replaceable_folder
from modelops.jobs.write.write import write_checked
from modelops.records.written import Written
from modelops.storage.local import LocalLocation, os_errors
from modelops.storage.publish import staged_for


@dataclass(frozen=True)
class Output:
    path: Path
    overwrite: bool

    def is_folder(self, source: Source, repack: OutputFormat) -> bool:
        """Whether the output is a folder.

        It is if the source is a model folder, unless the output's name or format is that of a file.
        """
        is_file = has_checkpoint_suffix(self.path.name) or repack.format not in (None, *FOLDER_FORMATS)
        return source.model is not None and source.model.kind != DISTRIBUTED and not is_file

    def require_free(self, is_folder: bool, source: Source, others: Sequence[Source] = ()) -> None:
        """Refuse to replace anything but one file or one model, and even that without `overwrite`."""
        if is_folder:
            require_replaceable_folder(self.path, self.overwrite, source, others)
        else:
            self._displaced(source, others)

    def write_folder(self, source: Source, package: Package, validation: Validation) -> Written:
        """Write the result as a folder, which appears only once it is complete and has passed its checks."""
        loses_flavours = bool(source.model and source.model.flavours) and MLMODEL not in package.outcome.result.sidecars
        if loses_flavours and is_at(source, self.path) and not failures_in(package.outcome.findings):
            raise InputError(
                f"the result is no MLflow model, so replacing {self.path} would lose its code and environment.",
                "choose another output.",
            )

        def is_still_free() -> bool:
            self.require_free(True, source, package.other_parents)
            return True

        with staged_for(self.path) as staged:
            written = write_checked(source, package, validation, folder := LocalLocation(staged.path))
            if not failures_in(written.findings):
                for name, content in written.sidecars.items():
                    folder.child(name).write_bytes(content)
                staged.replace_target(is_still_free)
        return written

    def write_file(self, source: Source, package: Package, validation: Validation) -> Written:
        """Write the result as a file. It and its changed sidecars appear only once they are complete and checked."""
        old = {**source.sidecars, **source.lent_sidecars}
        changed = {name: new for name, new in package.outcome.result.sidecars.items() if old.get(name) != new}
        sidecars = {f"{self._sidecars.name}/{name}": content for name, content in changed.items()}
        with staged_for(self.path.parent, inside=True) as staged:
            written = write_checked(source, package, validation, folder := LocalLocation(staged.path))
            if failures_in(written.findings):
                return written
            with os_errors("write", self.path):
                (staged.path / written.entry).rename(staged.path / self.path.name)
            for path, content in sidecars.items():
                folder.child(path).write_bytes(content)
            arriving = [self.path.name, *sidecars]
            replaced = staged.add_to_target(arriving, lambda: self._displaced(source, package.other_parents))
        notes = list(stale_neighbours(self.path, changed, package.outcome.findings))
        if gone := [posixpath.basename(path) for path in replaced if path not in arriving]:
            notes.insert(0, warning(f"The earlier output's sidecars went with it: {some(gone, 20)}."))
        return replace(written, findings=[*written.findings, *notes])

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
