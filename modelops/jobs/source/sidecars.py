"""The sidecars that `--with` names, and outdated ones beside an output."""

import os
import shlex
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from modelops.base import limits
from modelops.base.errors import InputError
from modelops.base.text import refuse_pointer
from modelops.checkpoint.findings import Finding, Note
from modelops.storage.fence import NO_FENCE
from modelops.storage.locate import locate


def read_given(files: Iterable[str | os.PathLike[str]]) -> dict[str, bytes]:
    """The sidecars that `--with` names."""
    given: dict[str, bytes] = {}
    for file in [files] if isinstance(files, str | Path) else files:
        location = locate(os.fspath(file), NO_FENCE)
        refuse_pointer(content := location.read_bytes(limits.MAX_SIDECAR_BYTES), location)
        if given.setdefault(location.name, content) != content:
            raise InputError(f"two different sidecars are named {location.name}.", "rename one, or leave it out.")
    return given


def stale_neighbours(
    output: Path, changed: Mapping[str, bytes], findings: Iterable[Finding]
) -> Iterator[tuple[Path, str]]:
    """The outdated files beside an output, which its loaders would mistake for its sidecars, each with advice."""
    new = {name.lower(): content for name, content in changed.items()}
    lacking = {finding.lacks for finding in findings if isinstance(finding, Note)}
    with suppress(OSError):  # the folder may not exist yet, or be writable without being readable
        for path in sorted(output.parent.iterdir()):
            content = new.get(path.name.lower())
            if content is not None and not _holds(path, content):
                yield path, f"was not edited. Replace it with the one in {output}.sidecars."
            elif content is None and path.name.lower() in lacking:
                again = f"Run the job again with --with {shlex.quote(str(path))}, or edit it yourself."
                yield path, f"was not among the sidecars, so it was not edited. {again}"


def _holds(path: Path, content: bytes) -> bool:
    return path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content
