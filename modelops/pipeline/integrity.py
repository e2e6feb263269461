"""Whether what is read is still what was recorded."""

import posixpath

from modelops.core.errors import CheckError, listed
from modelops.core.findings import Check
from modelops.core.ledger import Contents
from modelops.core.manifest import Manifest
from modelops.core.tensor import Tensor
from modelops.core.tensor_stream import scan
from modelops.core.text import counted
from modelops.pipeline.resolve import Origin
from modelops.pipeline.source import Source


def content_problems(origin: Origin, contents: Contents) -> list[str]:
    """Read whatever is still unread, which checks its CRCs, and list the departures from the recorded digest."""
    try:
        scan(contents.tensors.values(), "Checking")
    except CheckError:
        if corrupt := [f"tensor {path} fails its CRC" for path, item in contents.tensors.items() if _is_corrupt(item)]:
            return corrupt
        raise
    found = Manifest.of(contents)
    if origin.stored is None or origin.recorded_digest == found.digest:
        return []
    return origin.stored.manifest.differences(found) or ["the version's digest tag does not match its files"]


def check_source(source: Source, contents: Contents) -> Check:
    problems = content_problems(source.origin, contents)
    if source.origin.recorded_digest:
        return Check.of("the source matches its recorded digest", problems, counted(len(contents.tensors), "tensor"))
    covered = sum(tensor.data.has_crc for tensor in contents.tensors.values())
    if problems or covered:
        return Check.of("the source passes its CRCs", problems, counted(covered, "tensor"))
    return Check("the source passes its CRCs", "not run", f"this {source.packing.format} file has none")


def require_contents(origin: Origin, contents: Contents) -> None:
    if problems := content_problems(origin, contents):
        raise CheckError(
            listed(f"{origin.label} is corrupt", (f"{problem}." for problem in problems)),
            "its stored files have been changed or damaged; restore them from a good copy.",
        )


def imported_sha256(origin: Origin) -> str | None:
    """The SHA-256 recorded when this version's file was imported, or None."""
    return origin.stored.record.file_sha256 if origin.stored else None


def require_files(origin: Origin, path: str) -> None:
    """Hold one of a version's files, and the sidecars that it may name, to their recorded hashes."""
    if (folder := origin.stored) is None:
        return
    recorded = {item: folder.manifest.sidecars.get(posixpath.basename(item)) for item in folder.flavour.sidecars}
    if path == folder.flavour.checkpoint and folder.record.file_sha256:
        recorded[path] = folder.record.file_sha256
    for name, sha256 in recorded.items():
        if origin.files.sha256(name) != sha256:
            raise CheckError(
                f"{name} of {origin.label} does not match its recorded hash.", "restore it from a good copy."
            )


def _is_corrupt(tensor: Tensor) -> bool:
    try:
        tensor.sha256()
    except CheckError:
        return True
    return False
