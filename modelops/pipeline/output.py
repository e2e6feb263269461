"""Writing a transform's result to a file of the user's choosing."""

import os
from dataclasses import dataclass
from pathlib import Path

from modelops.core.file_formats import Writer
from modelops.core.findings import failures_in
from modelops.core.runner import Outcome
from modelops.pipeline.behaviour import Validation
from modelops.pipeline.plugins import TORCH, catalogue
from modelops.pipeline.resolve import local_output
from modelops.pipeline.source import Source
from modelops.pipeline.write import Written, write_checked
from modelops.storage.local import LocalLocation
from modelops.storage.scratch import move_into_place, refuse_existing, scratch_folder


@dataclass(frozen=True)
class Output:
    path: Path
    writer: Writer
    overwrite: bool

    @classmethod
    def of(cls, path: str | os.PathLike[str], format_name: str | None, overwrite: bool) -> "Output":
        target = local_output(path)
        if format_name is None and target.suffix.lower() == ".safetensors":
            format_name = "safetensors"
        refuse_existing([target], overwrite)
        return cls(target, TORCH if format_name is None else catalogue().writer(format_name), overwrite)

    def sidecar(self, name: str) -> Path:
        return Path(f"{self.path}.sidecars") / name

    def write(self, source: Source, outcome: Outcome, validation: Validation) -> Written:
        """The file appears only once it is whole and has passed its checks."""
        old = source.checkpoint.sidecars
        changed = {name: content for name, content in outcome.result.sidecars.items() if old.get(name) != content}
        refuse_existing(map(self.sidecar, changed), self.overwrite)
        # Through a link, it is the file behind it that gets replaced.
        target = self.path.resolve()
        with scratch_folder(target.parent) as folder:
            written = write_checked(source, outcome, validation, LocalLocation(folder / "checkpoint"), self.writer)
            if not failures_in(written.findings):
                for name, content in changed.items():
                    LocalLocation(folder / "sidecars" / name).write_bytes(content)
                for name in changed:
                    move_into_place(folder / "sidecars" / name, self.sidecar(name), self.overwrite)
                move_into_place(folder / "checkpoint", target, self.overwrite)
        return written
