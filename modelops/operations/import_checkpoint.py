"""`modelops import`: register a checkpoint file exactly as it is."""

import os
import posixpath
from collections.abc import Iterable
from dataclasses import replace

from modelops.core.arguments import checked_arguments
from modelops.core.keys import job_key
from modelops.core.ledger import sidecar_hashes
from modelops.pipeline.register import Registration
from modelops.pipeline.request import Request
from modelops.pipeline.resolve import RefLike
from modelops.pipeline.results import Result
from modelops.pipeline.sidecars import read_given
from modelops.pipeline.source import open_source
from modelops.pipeline.write import copy_checked
from modelops.registry import tags
from modelops.registry.destination import require_registrable
from modelops.registry.drafts import draft_version
from modelops.registry.runs import search_runs
from modelops.registry.store import Store


@checked_arguments
def import_checkpoint(
    source: RefLike,
    name: str,
    *,
    sidecars: Iterable[str | os.PathLike[str]] = (),
    alias: str | None = None,
    file: str | None = None,
    force: bool = False,
    drop_unknown: bool = False,
    keep_classes: str | Iterable[str] = (),
    tracking_uri: str | None = None,
) -> Result:
    """Store the bytes of `source`, a checkpoint or a model folder, unchanged, as a new version of the model `name`.

    The same contents under the same name give the existing version, unless `force` is set. `keep_classes` are
    glob patterns for classes whose values are read as inert records; the version records the names that they match.
    """
    request, store = Request(given=read_given(sidecars), name=name, alias=alias, force=force), Store.at(tracking_uri)
    with open_source(store, source, file, drop_unknown, keep_classes, "import") as opened:
        checkpoint = opened.checkpoint.with_sidecars(request.given)
        require_registrable(store, name)  # before the whole file is read for its hash
        hashes, kept = sidecar_hashes(checkpoint.sidecars), checkpoint.reading.kept_classes
        etag = None if opened.model else opened.files.open(opened.entry).identity
        origin = None if etag is None else job_key(opened.origin.ref, opened.file, etag, hashes, name, *kept)
        work = _earlier_work(store, origin) or job_key("import", opened.file_sha256, hashes, name, *kept)
        registration = Registration(store, opened, request, name, work)
        if reused := registration.reuse():
            return reused
        job = registration.job("import", posixpath.basename(opened.entry), checkpoint, opened.packing)
        with draft_version(store, replace(job, run_tags={tags.ORIGIN: origin} if origin else {})) as draft:
            written = copy_checked(opened, request.given, draft.folder)
            version = draft.commit(written)
        return registration.finish(draft, version, written.ledger)


def _earlier_work(store: Store, origin: str | None) -> str | None:
    """The key of an import that read this very object, which saves hashing it again."""
    runs = search_runs(store, f"tags.`{tags.ORIGIN}` = '{origin}'") if origin and store.exists else []
    return runs[0].tags[tags.WORK] if runs else None
