"""Whether what is read is still what was recorded."""

from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import replace

from modelops.base.errors import CheckError, listed
from modelops.base.text import counted, ended
from modelops.checkpoint.findings import Check
from modelops.engine.ledger import Contents
from modelops.jobs.source.resolve import Origin
from modelops.jobs.source.source import Source
from modelops.records.manifest import Manifest
from modelops.registry.artifacts.version_files import VersionFiles
from modelops.storage.files import Files
from modelops.tensors.scanning import scan
from modelops.tensors.tensor import Tensor

READ_ANEW = "its file and sidecars are as they were imported, though this modelops reads it to another digest"
_READ_FURTHER = "its file and sidecars are as they were imported, when fewer of its classes were kept"


def content_problems(origin: Origin, contents: Contents) -> list[str]:
    """Read whatever is still unread, which checks its CRCs, and list the departures from the recorded digest."""
    try:
        scan(contents.tensors.values(), "Checking")
    except CheckError:
        if corrupt := [f"tensor {path} fails its CRC" for path, item in contents.tensors.items() if _is_corrupt(item)]:
            return corrupt
        raise
    found = manifest_as_recorded(origin, contents)
    if origin.stored is None or origin.recorded_digest == found.digest:
        return []
    if found.sidecars == origin.stored.manifest.sidecars and is_intact_import(origin):
        return []
    return origin.stored.manifest.differences(found) or ["the version's digest tag does not match its files"]


def manifest_as_recorded(origin: Origin, contents: Contents) -> Manifest:
    """The manifest of `contents`, over the files that the origin's recorded digest covers.

    Releases differ in which of a model folder's files they count as part of the model. The file table has them all.
    """
    found, stored = Manifest.of(contents), origin.stored
    if stored is None or stored.flavour.folder is None or found.digest == origin.recorded_digest:
        return found
    covered, table = stored.manifest.sidecars, stored.manifest.files or {}
    in_table = {path.removeprefix(stored.prefix): file.sha256 for path, file in table.items()}
    hashes = {path: sha for path, sha in found.sidecars.items() if path in covered or in_table.get(path) != sha}
    hashes |= {path: stored.content.sha256(path) for path in covered if path not in hashes and path in in_table}
    return replace(found, sidecars=hashes)


def is_intact_import(origin: Origin) -> bool:
    """Whether the origin is an import whose file still has its recorded SHA-256, however that file is read today."""
    folder = origin.stored
    if folder is None or folder.record.file_sha256 is None or folder.manifest.digest != origin.recorded_digest:
        return False
    if folder.flavour.folder is not None:
        return not file_problems(folder, origin.files, {path: path for path in folder.expected_sizes()})
    return origin.files.sha256(folder.flavour.checkpoint) == folder.record.file_sha256


def source_problems(source: Source, contents: Contents) -> list[str]:
    """List a source's departures from its recorded digest.

    A part of a version has no digest of its own, so the whole version is checked instead.
    """
    if source.is_part:
        scan(contents.tensors.values(), "Checking")
        return origin_problems(source.origin)
    return content_problems(source.origin, contents)


def origin_problems(origin: Origin) -> list[str]:
    return content_problems(origin, Contents.of(Source.pick(origin, None, drop_unknown=True).checkpoint))


def check_source(source: Source, contents: Contents, name: str = "the source") -> Check:
    problems = source_problems(source, contents)
    if source.purpose == "import" and source.origin.is_version_folder:
        problems = problems or _folder_problems(source.origin)
        return Check.of(f"{name} matches its manifest", problems, counted(len(contents.tensors), "tensor"))
    if source.origin.recorded_digest:
        is_read_anew = (
            not (problems or source.is_part)
            and manifest_as_recorded(source.origin, contents).digest != source.origin.recorded_digest
        )
        why = _READ_FURTHER if source.newly_kept else READ_ANEW
        detail = why if is_read_anew else counted(len(contents.tensors), "tensor")
        return Check.of(f"{name} matches its recorded digest", problems, detail)
    covered = sum(tensor.data.has_crc for tensor in contents.tensors.values())
    if problems or covered:
        return Check.of(f"{name} passes its CRCs", problems, counted(covered, "tensor"))
    return Check(f"{name} passes its CRCs", "not run", f"this {source.container.format} file has none")


def _folder_problems(origin: Origin) -> list[str]:
    """Check the tensors of a version's folder, whose file table was checked when it was opened."""
    with closing(origin.as_stored()) as held:
        return origin_problems(held)


def file_problems(folder: VersionFiles, files: Files, paths: Mapping[str, str]) -> list[str]:
    """List the files that differ from their recorded hashes, apart from tensor data.

    `paths` maps each path in `files` to its path in the version.
    """
    return [
        f"file {stored_as} differs" for path, stored_as in paths.items() if not folder.matches(stored_as, files, path)
    ]


def require_intact(origin: Origin, problems: Sequence[str]) -> None:
    if problems:
        raise CheckError(
            listed(f"{origin.label} is corrupt", map(ended, problems)),
            "its stored files have been changed or damaged; restore them from a good copy.",
        )


def _is_corrupt(tensor: Tensor) -> bool:
    try:
        tensor.sha256()
    except CheckError:
        return True
    return False
