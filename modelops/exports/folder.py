"""Writing an export to a local folder atomically, so that it is never lost or seen half written."""

import os
import re
from contextlib import closing, suppress
from pathlib import Path

from modelops.base.errors import CheckError, InputError
from modelops.base.limits import MAX_STRUCTURE_BYTES
from modelops.base.text import some
from modelops.exports.export import Export
from modelops.records.export_manifest import MANIFEST, ExportManifest
from modelops.storage.atomic import turn_at
from modelops.storage.files import Files
from modelops.storage.local import LocalLocation, os_errors
from modelops.storage.publish import folder_in_the_way, staged_for
from modelops.storage.scratch import sweep_scratch

_OURS = re.compile(
    r"manifest\.json|preview\.png|batches(/[^/]+\.bin)?|(generated|reference)(/[^/]+\.npz)?|(.*/)?\.DS_Store"
)


def write_folder(export: Export, path: Path, *, overwrite: bool, force: bool) -> tuple[ExportManifest, bool]:
    """Write the export to `path` unless it is already there. Returns its manifest, and whether this call wrote it."""
    # If `path` is a symbolic link, the folder that it points to is replaced.
    target = Path(os.path.realpath(path))

    def standing() -> ExportManifest | None:
        """Return the existing export if it can be reused, or None to write one. Raises if something is in the way."""
        found = _existing(path)
        if found is None or overwrite:
            return None
        if force or found.key != export.key():
            state = "an export" if force else "an export of other inputs or settings"
        elif changed := _changed_files(target, found):
            state = f"an export that has been changed since ({some(changed, 3)})"
        else:
            return found
        raise InputError(
            f"{path} already exists, and holds {state}.", "pass --overwrite to replace it, or choose another output."
        )

    with os_errors("write", path):
        with turn_at(target):
            kept = standing()
        if kept is not None:
            sweep_scratch(target.parent)
            return kept, False
        with staged_for(target) as staged:
            manifest = export.write(staged.path)
            is_new = staged.replace_target(lambda: standing() is None)
        return (manifest if is_new else standing() or manifest), is_new


def _existing(shown: Path) -> ExportManifest | None:
    """The manifest of the export at `shown`, or None if nothing is there. Anything else is refused."""
    if (target := folder_in_the_way(shown)) is None or not (names := os.listdir(target)):
        return None
    hint = "--overwrite replaces only an export of modelops; choose another output, or clear this one yourself."
    file, manifest = LocalLocation(target / MANIFEST), None
    if file.path.is_file():
        with suppress(CheckError):
            manifest = ExportManifest.from_json(file.read_bytes(MAX_STRUCTURE_BYTES), str(file))
    if manifest is None:
        raise InputError(f"{shown} already exists, and is not an export: it holds {some(sorted(names))}.", hint)
    entries = sorted(path.relative_to(target).as_posix() for path in target.rglob("*"))
    if others := [name for name in entries if not _OURS.fullmatch(name)]:
        raise InputError(f"{shown} holds files that are no part of its export: {some(others)}.", hint)
    return manifest


def _changed_files(target: Path, manifest: ExportManifest) -> list[str]:
    with closing(Files(LocalLocation(target))) as files:
        found = {path: files.sha256(path) for path in files.paths if path != MANIFEST and ".DS_Store" not in path}
    return [name for name in {**manifest.files, **found} if manifest.files.get(name) != found.get(name)]
