"""Checking that a stored version is intact, either from its file listing or by reading every byte.

Missing or changed files count as damage. If the storage fails or cannot be reached, an error is raised instead.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from modelops.base.errors import CheckError, InputError, MissingError, StoreError, listed
from modelops.base.text import counted, ended
from modelops.checkpoint.findings import Check
from modelops.engine.ledger import Contents
from modelops.jobs.check.integrity import (
    READ_ANEW,
    check_source,
    content_problems,
    is_intact_import,
    manifest_as_recorded,
)
from modelops.jobs.source.resolve import Origin
from modelops.jobs.source.source import Source
from modelops.records.file_table import size_problems
from modelops.registry.artifacts.version_files import RESTORE, VersionFiles
from modelops.storage.local import LocalLocation

EXPECTED = "the fingerprint is the expected one"
_ABOUT_AN_ENTRY = re.compile(r"(?:tensor|value) (.*) (?:differs|is missing|is unexpected|fails its CRC)")
_DIGEST = "the stored bytes match the recorded digest"
_FILES = "every stored file matches the file table"
_WRONG_TAG = "the version's digest tag does not match its files"
_UNCHECKED = "MLmodel, lineage.json, given/, the environment files and the bytes around a written checkpoint's tensors"


class DamageError(CheckError):
    """A version's files are not as they were stored."""

    def __init__(self, ref: str, problems: Sequence[str], hint: str | None = None) -> None:
        super().__init__(listed(f"{ref} failed verification", map(ended, problems)), hint)
        self.problems = problems


@dataclass(frozen=True, kw_only=True)
class Verification:
    """The result of `verify`: whether the stored files are intact, and each problem found."""

    ref: str
    ok: bool
    problems: Sequence[str]
    digest: str | None = None
    """The digest that was recorded for the version, or None if there is none."""
    fingerprint: str | None = None
    """The SHA-256 of the version's manifest, which covers its files. None if it has no manifest."""
    checks: Sequence[Check] = ()
    warnings: Sequence[str] = ()


def verify_origin(origin: Origin, file: str | None) -> Verification:
    """Read every stored byte against what was recorded."""
    if not origin.has_records:
        return _verify_unrecorded(origin, file)
    of_files: list[str] = []
    of_contents: list[str] = []
    warnings: list[str] = []
    digest, fingerprint, files_check = None, None, None
    with _noting_damage(origin, of_files):
        folder = _folder_of(origin)
        fingerprint = folder.fingerprint
        of_files += folder.problems()
        files_check = Check.of(_FILES, of_files, counted(len(origin.files.sizes), "file"))
        if folder.manifest.files is None and not of_files:
            files_check = Check(_FILES, "not run", f"release 1 wrote none, so nothing vouches for {_UNCHECKED}")
            warnings.append(f"{origin.label} has no file table, so these could not be checked: {_UNCHECKED}.")
    with _noting_damage(origin, of_contents):
        digest = origin.recorded_digest
        of_contents += _content_problems(origin, warnings)
    problems = list(dict.fromkeys([*of_files, *of_contents]))
    checks = [Check.of(_DIGEST, of_contents), files_check or Check.of(_FILES, of_files)]
    return Verification(
        ref=origin.label,
        ok=not problems,
        problems=problems,
        digest=digest,
        fingerprint=fingerprint,
        checks=checks,
        warnings=warnings,
    )


def passed_checks(folder: VersionFiles) -> list[Check]:
    """The checks that `verify_origin` gives for an intact version with a file table."""
    return [Check(_DIGEST, "passed"), Check(_FILES, "passed", counted(len(folder.sizes()), "file"))]


def fingerprint_problems(found: str | None, expected: str | None) -> list[str]:
    if expected is None or expected.strip().lower() == found:
        return []
    return [f"its fingerprint is {found}, not '{expected}'" if found else "it has no manifest, and so no fingerprint"]


def require_sound(origin: Origin, file: str | None = None, hint: str | None = RESTORE) -> Verification:
    """Raises `DamageError` unless every stored byte is as recorded."""
    if not (found := verify_origin(origin, file)).ok:
        raise DamageError(origin.label, found.problems, hint)
    return found


def require_listed(origin: Origin) -> VersionFiles:
    """Raises `DamageError` unless a version's record is intact and its files are there, with their sizes."""
    problems: list[str] = []
    with _noting_damage(origin, problems):
        folder = _folder_of(origin)
        expected = folder.expected_sizes()
        problems += size_problems(expected, origin.files.sizes_with(expected))
        if not problems and {folder.record.digest, folder.flavour.digest, folder.manifest.digest} == {
            origin.recorded_digest
        }:
            return folder
    raise DamageError(origin.label, problems or [_WRONG_TAG])


def _folder_of(origin: Origin) -> VersionFiles:
    assert origin.folder is not None
    return origin.folder


@contextmanager
def _noting_damage(origin: Origin, problems: list[str]) -> Iterator[None]:
    try:
        yield
    except (CheckError, MissingError) as error:
        root, is_logged_model = origin.root, origin.version and origin.version.model_id
        # A logged model is EXPERIMENT/models/ID/artifacts. Where the experiment's folder is gone, so is the storage.
        if is_logged_model and isinstance(root, LocalLocation) and not any(map(Path.is_dir, root.path.parents[:3])):
            raise StoreError(
                f"the files of {origin.label} are out of reach: there is no folder {root.path.parents[2]}.",
                "mount it or, if the store was moved, put its files back there; `modelops doctor` says more.",
            ) from error
        problems.append(error.message)


def _content_problems(origin: Origin, warnings: list[str]) -> list[str]:
    folder = _folder_of(origin)
    prefix = folder.prefix  # read here, since a later format is no damage, and its refusal must not be caught below
    try:
        source = Source.pick(origin, None, drop_unknown=True)
        contents = Contents.of(source.checkpoint)
        problems = content_problems(origin, contents)
    except InputError as error:
        if not is_intact_import(origin) or isinstance(error, MissingError):
            return [error.message]
        warnings.append(f"The file of {origin.label} is as it was imported, but is no longer read: {error.message}")
        return []
    if source.checkpoint.has_unknown and folder.record.operation == "transform":
        problems.append(f"file {source.container.entry} names Python code that modelops did not write there")
    changed = [found[1] for problem in problems if (found := _ABOUT_AN_ENTRY.fullmatch(problem))]
    if changed:
        return [*(f"file {prefix}{source.container.file_of(path)} differs" for path in changed), *problems]
    if not problems and folder.manifest.digest != origin.recorded_digest:  # or the fingerprint would vouch for nothing
        return [_WRONG_TAG]
    if not problems and manifest_as_recorded(origin, contents).digest != origin.recorded_digest:
        warnings.append(f"{origin.label} is intact: {READ_ANEW}.")
    return problems


def _verify_unrecorded(origin: Origin, file: str | None) -> Verification:
    try:
        source = Source.pick(origin, file, drop_unknown=True, purpose="use")
        contents = Contents.of(source.checkpoint)
        problems = content_problems(origin, contents)
    except CheckError as error:
        return Verification(ref=origin.label, ok=False, problems=[error.message])
    return Verification(
        ref=origin.label,
        ok=not problems,
        problems=problems,
        checks=[Check(_DIGEST, "not run", "there is none"), check_source(source, contents)],
        warnings=[f"{origin.label} has no recorded digest, so only its structure and any CRCs were checked."],
    )
