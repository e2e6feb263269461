"""`modelops import`: register a checkpoint file exactly as it is."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import closing
from dataclasses import replace

from modelops.core.checkpoint import Checkpoint
from modelops.core.errors import InputError, StoreError
from modelops.core.findings import Check, Finding, Metric, warning
from modelops.core.keys import job_key
from modelops.core.ledger import Contents
from modelops.core.manifest import Manifest
from modelops.core.record import Record
from modelops.core.refs import check_alias, check_model_name
from modelops.core.runner import layout_findings, non_finite_findings
from modelops.pipeline import register
from modelops.pipeline.behaviour import Validation, bundle_of
from modelops.pipeline.resolve import RefLike, copy_file
from modelops.pipeline.results import Result
from modelops.pipeline.sidecars import read_given
from modelops.pipeline.source import Source, index, open_source
from modelops.registry import tags
from modelops.registry.provenance import provenance
from modelops.registry.publish import Job, Staged
from modelops.registry.runs import search_runs
from modelops.registry.store import Store
from modelops.registry.versions import Version, find_job
from modelops.storage.location import Location


def import_checkpoint(
    source: RefLike,
    name: str,
    *,
    sidecars: Iterable[str | os.PathLike[str]] = (),
    alias: str | None = None,
    file: str | None = None,
    force: bool = False,
    drop_unknown: bool = False,
    tracking_uri: str | None = None,
) -> Result:
    """Store the bytes of `source`, unchanged, as a new version of the model `name`.

    The same contents under the same name give the existing version, unless `force` is set.
    """
    check_model_name(name)
    if alias is not None:
        check_alias(alias)
    given, store = read_given(sidecars), Store.at(tracking_uri)
    with open_source(store, source, file, drop_unknown) as opened:
        files = {**opened.checkpoint.sidecars, **given}
        hashes = {file_name: hashlib.sha256(content).hexdigest() for file_name, content in files.items()}
        etag = opened.opened.identity
        origin = None if etag is None else job_key(opened.ref, opened.file, etag, hashes, name)
        work = _earlier_work(store, origin) or job_key("import", opened.file_sha256, hashes, name)
        version = None if force else find_job(store, name, work)
        if version is None:
            record = Record(
                operation="import",
                name=name,
                job=job_key(work, os.urandom(16).hex()) if force else work,
                ancestors=opened.ancestors(),
                parent_file=opened.file,
                parent_identity=opened.identity,
                given_sidecars=tuple(given),
                layout=opened.checkpoint.layout.name,
                file_sha256=opened.file_sha256,
                provenance=provenance(),
            )
            run_tags = {} if origin is None else {tags.ORIGIN: origin}
            job = Job(record, work, opened.version, opened.location.name, files, given, run_tags=run_tags)
            version, result = _create(store, opened, job)
        else:
            result = register.reuse(store, opened, version, work, Validation())
    return register.with_alias(store, version, result, alias)


def _earlier_work(store: Store, origin: str | None) -> str | None:
    """The key of an import that read this very object, which saves hashing it again."""
    runs = search_runs(store, f"tags.`{tags.ORIGIN}` = '{origin}'") if origin and store.exists else []
    return runs[0].tags[tags.WORK] if runs else None


def _create(store: Store, source: Source, job: Job) -> tuple[Version, Result]:
    def write(target: Location) -> Staged:
        with target.create() as sink:
            if copy_file(source.opened, sink, "Copying") != job.record.file_sha256:
                raise StoreError(f"{source.label} changed while it was being read.", "run it again.")
        # The digest is taken from the stored copy, so that it describes what was really written.
        with closing(target.open()) as file:
            return _fingerprint(source, job.record, index(file, source.drop_unknown)[0], job.sidecars)

    return register.create(store, source, job, write)


def _fingerprint(source: Source, record: Record, copy: Checkpoint, sidecars: Mapping[str, bytes]) -> Staged:
    stored = replace(copy, sidecars=sidecars)
    contents = Contents.of(stored)
    as_found = replace(contents, sidecars=Contents.of(source.checkpoint).sidecars)
    intact = source.check_intact(as_found)
    if intact.outcome == "failed":
        return Staged(record.with_findings([intact]), None)
    findings = [
        *stored.findings,
        *map(warning, source.flavour_warnings()),
        intact,
        Check("the stored copy reads back", "passed", "every tensor was read from it and hashed"),
        *_as_advice(stored.without_unknown()),
        Metric("tensors", len(contents.tensors)),
        *non_finite_findings(contents),
    ]
    bundle, note = bundle_of(stored, is_torch_file=source.is_torch_file)
    manifest = Manifest.of(contents)
    record = replace(record, digest=manifest.digest, ancestors=source.ancestors(Manifest.of(as_found).digest))
    return Staged(record.with_findings([*findings, note]), None, manifest, (), bundle)


def _as_advice(checkpoint: Checkpoint) -> Iterator[Finding]:
    """The layout's checks. Importing is how a faulty checkpoint comes to be mended, so they only warn."""
    try:
        for finding in layout_findings(checkpoint):
            if isinstance(finding, Check) and finding.outcome == "failed":
                yield warning(f"It fails the check '{finding.name}': {finding.detail}")
            else:
                yield finding
    except InputError as error:
        yield warning(f"Its layout could not be checked: {error.message}")
