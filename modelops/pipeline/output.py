"""Writing a transform's result to a file of the user's choosing."""

import os
from dataclasses import dataclass
from pathlib import Path

from modelops.core.errors import InputError
from modelops.core.findings import failures_in
from modelops.core.runner import Outcome
from modelops.core.written import Written
from modelops.formats.containers import TORCH
from modelops.pipeline.behaviour import Validation
from modelops.pipeline.plugins import catalogue, container
from modelops.pipeline.source import Source
from modelops.pipeline.write import write_checked
from modelops.storage.atomic import move_into_place, refuse_existing
from modelops.storage.local import LocalLocation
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

    def sidecar(self, name: str) -> Path:
        return Path(f"{self.path}.sidecars") / name

    def write(self, source: Source, outcome: Outcome, validation: Validation) -> Written:
        """The file appears only once it is whole and has passed its checks."""
        old = source.checkpoint.sidecars
        changed = {name: content for name, content in outcome.result.sidecars.items() if old.get(name) != content}
        refuse_existing(map(self.sidecar, changed), self.overwrite)
        # Through a link, it is the file behind it that gets replaced.
        target = self.path.resolve()
        with scratch_folder(target.parent) as scratch:
            written = write_checked(
                source, outcome, validation, container(self.format), LocalLocation(scratch / "data")
            )
            if not failures_in(written.findings):
                for name, content in changed.items():
                    LocalLocation(scratch / "sidecars" / name).write_bytes(content)
                for name in changed:
                    move_into_place(scratch / "sidecars" / name, self.sidecar(name), self.overwrite)
                move_into_place(scratch / "data" / written.entry, target, self.overwrite)
        return written


def local_output(path: str | os.PathLike[str]) -> Path:
    text = os.fspath(path)
    if "://" in text or not text.strip():
        raise InputError(
            "--output takes a path on this machine.",
            "to put a result on S3, use a store that keeps its artifacts there.",
        )
    return Path(os.path.expanduser(text))
