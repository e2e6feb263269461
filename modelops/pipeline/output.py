"""Writing a transform's result to a file of the user's choosing."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path

from modelops.core.errors import InputError
from modelops.core.findings import failures_in, warning
from modelops.core.runner import Outcome
from modelops.core.text import some
from modelops.core.written import Written
from modelops.formats.containers import TORCH
from modelops.pipeline.behaviour import Validation
from modelops.pipeline.plugins import catalogue, container
from modelops.pipeline.sidecars import stale_neighbours
from modelops.pipeline.source import Source
from modelops.pipeline.write import write_checked
from modelops.storage.atomic import move_into_place, refuse_existing, turn_at
from modelops.storage.local import LocalLocation, os_errors
from modelops.storage.scratch import scratch_folder


@dataclass(frozen=True)
class Output:
    path: Path
    format: str
    overwrite: bool

    @classmethod
    def of(cls, path: str | os.PathLike[str], format_name: str | None, overwrite: bool) -> "Output":
        target = local_output(path)
        if format_name is None:
            format_name = "safetensors" if target.suffix.lower() == ".safetensors" else TORCH.name
        refuse_existing([target], overwrite)
        return cls(target, catalogue().writer(format_name).name, overwrite)

    def write(self, source: Source, outcome: Outcome, validation: Validation) -> Written:
        """The file and its changed sidecars appear only once they are whole and have passed their checks."""
        # Through a link, it is what lies behind it that gets replaced.
        target, beside = self.path.resolve(), Path(f"{self.path}.sidecars").resolve()
        changed = {name: new for name, new in outcome.result.sidecars.items() if source.sidecars.get(name) != new}
        earlier = self._earlier_sidecars(beside, source)
        with scratch_folder(target.parent) as scratch:
            written = write_checked(source, outcome, validation, container(self.format), LocalLocation(scratch))
            if not failures_in(written.findings):
                with self._replacing_sidecars(beside, changed, source) if changed or earlier else nullcontext():
                    move_into_place(scratch / written.entry, target, self.overwrite)
        notes = list(stale_neighbours(self.path, changed, outcome.findings))
        if gone := [name for name in earlier if name not in changed]:
            notes.insert(0, warning(f"The earlier output's sidecars went with it: {some(gone, 20)}."))
        return replace(written, findings=[*written.findings, *notes])

    def _earlier_sidecars(self, folder: Path, source: Source) -> list[str]:
        """The names in the sidecars' folder, which would pass for the new output's own if they stayed."""
        with os_errors("write", folder):
            found = sorted(folder.iterdir()) if folder.exists() else []
        refuse_existing(found, self.overwrite)
        place = source.origin.files.location(source.entry)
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
