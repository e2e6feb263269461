"""Copying all of a version's files, and checking them on the way."""

from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import replace

from modelops.base.errors import CheckError, InputError
from modelops.engine.ledger import Contents
from modelops.jobs.check.verification import DamageError, Verification, passed_checks, require_sound
from modelops.jobs.source.resolve import Origin
from modelops.jobs.source.source import Source
from modelops.records.file_table import StoredFile
from modelops.records.manifest import Manifest, TensorHash
from modelops.registry.artifacts.version_files import DATA, MANIFEST, RESTORE, VersionFiles
from modelops.storage.location import Location
from modelops.tensors.scanning import distinct


def copy_checked(origin: Origin, stored: VersionFiles, folder: Location) -> Verification:
    """Copy the version's files into `folder`. Raises `DamageError` unless what arrives would pass `verify`.

    The hashes that are taken on the way usually prove that. Where they do not, the copy is read back.
    """
    table, arrived, span_hashes = stored.manifest.files or {}, {}, []
    for path in stored.sizes():
        spans = table[path].tensor_spans if path in table else ()
        arrived[path], hashes = stored.files.copy(path, folder.child(path), spans)
        span_hashes += hashes
    if arrived.pop(MANIFEST).sha256 != stored.fingerprint:
        raise DamageError(origin.label, [f"file {MANIFEST} changed while it was being read"], RESTORE)
    with suppress(InputError, CheckError):
        if arrived == table and _has_recorded_contents(origin, stored, table, span_hashes):
            return Verification(ref=origin.label, ok=True, problems=(), checks=passed_checks(stored))
    with closing(replace(origin, root=folder, pinned=origin.label)) as copy:
        return require_sound(copy)


def _has_recorded_contents(
    origin: Origin, stored: VersionFiles, table: Mapping[str, StoredFile], span_hashes: Sequence[str]
) -> bool:
    """Whether files that match the table, with these hashes of their tensor spans, have the recorded digest."""
    with_spans = sum(bool(entry.tensor_spans) for entry in table.values())
    if stored.record.operation == "import" and not with_spans:
        flavour, whole = stored.flavour, {path: entry.sha256 for path, entry in table.items()}
        prefix = stored.prefix if flavour.folder else f"{DATA}/"
        recorded = {prefix + name: sha256 for name, sha256 in stored.manifest.sidecars.items()}
        entry = {} if flavour.folder else {flavour.checkpoint: stored.record.file_sha256}
        return {**recorded, **entry}.items() <= whole.items()
    contents = Contents.of(Source.pick(origin, None, drop_unknown=True).checkpoint)
    # Within one file, the tensors and the spans are in the same order.
    in_order = [tensor.data for tensor in distinct(contents.tensors.values())]
    if with_spans != 1 or len(in_order) != len(span_hashes) or contents.checkpoint.has_unknown:
        return False
    hashes = dict(zip(in_order, span_hashes, strict=True))
    tensors = {
        path: TensorHash(item.dtype.name, item.shape, hashes[item.data]) for path, item in contents.tensors.items()
    }
    return Manifest(tensors, contents.values, contents.file_hashes()).digest == stored.manifest.digest
