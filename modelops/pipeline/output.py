"""Writing a transform's result to a file or a folder of the user's choosing."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

from modelops.core.errors import InputError
from modelops.core.findings import failures_in, warning
from modelops.core.text import some
from modelops.core.written import Written
from modelops.formats.containers import has_checkpoint_suffix
from modelops.formats.folders.finding import DISTRIBUTED
from modelops.formats.folders.sharding import Repack
from modelops.pipeline.behaviour import Validation
from modelops.pipeline.packing import FOLDER_FORMATS, Package
from modelops.pipeline.sidecars import stale_neighbours
from modelops.pipeline.source import Source
from modelops.pipeline.write import write_checked
from modelops.storage.atomic import move_into_place, refuse_existing, turn_at
from modelops.storage.local import LocalLocation, os_errors
from modelops.storage.scratch import scratch_folder


@dataclass(frozen=True)
class Output:
    path: Path
    overwrite: bool

    def is_folder(self, source: Source, repack: Repack) -> bool:
        """Whether the output is a folder.

        It is if the source is a model folder, unless the output's name or format is that of a file.
        """
        is_file = has_checkpoint_suffix(self.path.name) or repack.format not in (None, *FOLDER_FORMATS)
        return source.model is not None and source.model.kind != DISTRIBUTED and not is_file

    def require_free(self, is_folder: bool, source: Source) -> None:
        if not is_folder:
            refuse_existing([self.path], self.overwrite)
            return
        target = self.path.resolve()
        with os_errors("write", self.path):
            if not target.exists():
                return
            if not target.is_dir():
                raise InputError(f"{self.path} is a file, where a folder is to be written.", "choose another output.")
            if any(target.iterdir()) and not self.overwrite:
                raise InputError(
                    f"{self.path} already exists.", "pass --overwrite to replace it, or choose another output."
                )
        root = source.origin.root
        holds_source = isinstance(root, LocalLocation) and target in root.path.resolve().parents
        if Path.cwd().is_relative_to(target) or target.is_mount() or holds_source or (target / ".git").exists():
            raise InputError(
                f"{self.path} holds the working folder, the source or a git repository, or is a mount point, "
                "so it is not replaced as a whole.",
                "name a new folder.",
            )

    def write_folder(self, source: Source, package: Package, validation: Validation) -> Written:
        """Write the result as a folder, which appears only once it is complete and has passed its checks."""
        target = self.path.resolve()
        with scratch_folder(target.parent) as scratch:
            written = write_checked(source, package, validation, staged := LocalLocation(scratch / "folder"))
            if not failures_in(written.findings):
                for name, content in written.sidecars.items():
                    staged.child(name).write_bytes(content)
                staged.sync()
                with turn_at(target):
                    self.require_free(True, source)
                    move_into_place(staged.path, target, overwrite=True)
        return written

    def write_file(self, source: Source, package: Package, validation: Validation) -> Written:
        """Write the result as a file. It and its changed sidecars appear only once they are complete and checked."""
        # If the output is a symbolic link, its target is replaced.
        target, beside = self.path.resolve(), Path(f"{self.path}.sidecars").resolve()
        old = {**source.sidecars, **source.lent_sidecars}
        changed = {name: new for name, new in package.outcome.result.sidecars.items() if old.get(name) != new}
        earlier = self._earlier_sidecars(beside, source)
        with scratch_folder(target.parent) as scratch:
            written = write_checked(source, package, validation, LocalLocation(scratch))
            if not failures_in(written.findings):
                with self._replacing_sidecars(beside, changed, source) if changed or earlier else nullcontext():
                    move_into_place(scratch / written.entry, target, self.overwrite)
        notes = list(stale_neighbours(self.path, changed, package.outcome.findings))
        if gone := [name for name in earlier if name not in changed]:
            notes.insert(0, warning(f"The earlier output's sidecars went with it: {some(gone, 20)}."))
        return replace(written, findings=[*written.findings, *notes])

    def _earlier_sidecars(self, folder: Path, source: Source) -> list[str]:
        """List the files already in the sidecar folder, which would be mistaken for the new output's if they stayed."""
        with os_errors("write", folder):
            found = sorted(folder.iterdir()) if folder.exists() else []
        refuse_existing(found, self.overwrite)
        place = source.files.location(source.entry)
        if isinstance(place, LocalLocation) and place.path.resolve() in found:
            raise InputError(f"{source.label} is in {folder}, which would be replaced.", "choose another output.")
        return [path.name for path in found]

    @contextmanager
    def _replacing_sidecars(self, folder: Path, sidecars: Mapping[str, bytes], source: Source) -> Iterator[None]:
        """Replace the folder as a whole, and put the earlier one back if the block fails."""
        with scratch_folder(folder.parent) as scratch, turn_at(folder), os_errors("write", folder):
            self._earlier_sidecars(folder, source)
            (staged := scratch / "sidecars").mkdir()
            for name, content in sidecars.items():
                LocalLocation(staged / name).write_bytes(content)
            move_into_place(staged, folder, overwrite=True)
            try:
                yield
            except BaseException:
                staged.mkdir(exist_ok=True)
                move_into_place(staged, folder, overwrite=True)
                raise
            finally:
                if not any(folder.iterdir()):
                    folder.rmdir()


def local_output(path: str | os.PathLike[str]) -> Path:
    text = os.fspath(path)
    if "://" in text or not text.strip():
        raise InputError(
            "--output takes a path on this machine.",
            "to put a result on S3, use a store that keeps its artifacts there.",
        )
    return Path(os.path.expanduser(text))
