"""`modelops import`: register a checkpoint file exactly as it is."""

import os
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from dataclasses import replace

from modelops.base.arguments import checked_arguments
from modelops.base.errors import InputError
from modelops.base.forms import several
from modelops.base.progress import meanwhile
from modelops.base.refs import VersionRef
from modelops.checkpoint.checkpoint import UNKNOWN
from modelops.engine.family import is_called
from modelops.engine.ledger import sidecar_hashes
from modelops.jobs.check.copies import write_import
from modelops.jobs.plugins.own_steps import PluginLike
from modelops.jobs.plugins.working_folder import Anchor
from modelops.jobs.register import Registration
from modelops.jobs.results import Result
from modelops.jobs.source.resolve import RefLike
from modelops.jobs.source.source import open_source
from modelops.jobs.source.wrapping import check_task, wrapping_for
from modelops.jobs.spec import CallSpec
from modelops.records.job_key import job_key
from modelops.registry.client.store import Store
from modelops.registry.client.tags import LAYOUT, ORIGIN, WORK
from modelops.registry.client.versions import get_version, tag_version
from modelops.registry.publish.destination import require_registrable
from modelops.registry.runs import search_runs


@checked_arguments
def import_checkpoint(
    source: RefLike,
    name: str,
    *,
    sidecars: Iterable[str | os.PathLike[str]] = (),
    alias: str | None = None,
    tags: Mapping[str, str] | None = None,
    file: str | None = None,
    layout: str | None = None,
    task: str | None = None,
    plugins: PluginLike | Iterable[PluginLike] = (),
    force: bool = False,
    drop_unknown: bool = False,
    keep_classes: str | Iterable[str] = (),
    accept: str | Iterable[str] = (),
    tracking_uri: str | None = None,
) -> Result:
    """Register a checkpoint or a model folder as a new version, storing its bytes unchanged.

    Importing the same contents under the same name again returns the existing version.

    Args:
        source: The checkpoint or folder: a path, a URI or a version.
        name: The model to register it under.
        sidecars: Small files to store with it, such as a config.
        alias: An alias to point at the version.
        tags: Tags for the version. A new one is created with them.
        file: Which checkpoint to read, if `source` holds several.
        layout: The source's layout, such as `v2`, if its keys fit several of a family's.
        task: A text pipeline of transformers, such as `text-classification`. The folder is then stored inside an
            MLflow model for that task, which loads with `mlflow.pyfunc`. This needs the extra `hf`.
        plugins: YAML files that declare a team's own families.
        force: Make a new version even if these contents were imported before.
        drop_unknown: Ignore values of classes that modelops does not know. The stored file still has them.
        keep_classes: Glob patterns for such classes to read as inert records instead. The version records the class
            names that match.
        accept: Checks that may fail, by the ids that their refusals give.
        tracking_uri: The MLflow store. By default, `MLFLOW_TRACKING_URI` or else `./mlflow.db`.

    Raises:
        InputError: `source` cannot be read as a checkpoint, or the name or the alias is invalid.
        CheckError: The source is damaged, or the copy failed a check.
        StoreError: The registry or the storage failed.
    """
    sidecars = several(sidecars)  # the items of an iterable cannot be checked until it is read
    if not all(isinstance(path, str | os.PathLike) for path in sidecars):
        raise InputError(f"import_checkpoint(): `sidecars` must be paths, not {sidecars!r:.80}.")
    spec, store = CallSpec.of(locals(), Anchor(None)), Store.at(tracking_uri)
    if task is not None:
        check_task(task)
    with open_source(store, source, file, drop_unknown, spec.keep_classes, "import") as found:
        opened = found.knowing(spec.plugins.catalogue, layout)
        checkpoint = opened.checkpoint.with_sidecars(spec.sidecars)
        hashes, kept = sidecar_hashes(checkpoint.sidecars), checkpoint.reading.kept_classes
        container, wrapping = opened.container, wrapping_for(task, opened, checkpoint, name)
        etag = container.etag()
        origin = None if etag is None else job_key(opened.origin.ref, opened.file, etag, hashes, name, *kept)
        # Without an ETag the hash is sure to be needed, and opening the store takes as long as hashing 3 GB.
        with nullcontext() if origin else meanwhile(container.sha256):
            require_registrable(store, name)
        kind = "import" if task is None else f"import for {task}"
        work = _earlier_work(store, origin) or job_key(kind, container.sha256(), hashes, name, *kept)
        registration = Registration(store, opened, spec, name, work)
        if reused := registration.reuse():
            return _with_layout(store, reused, checkpoint.layout.name, is_told=layout is not None)
        job = registration.job("import", checkpoint, wrapping.arrangement)
        job = replace(job, run_tags={ORIGIN: origin} if origin else {})
        with registration.draft(job, checkpoint, wrapping.arrangement) as (folder, commit):
            return commit(write_import(opened, spec.sidecars, folder, wrapping))


def _with_layout(store: Store, reused: Result, layout: str, *, is_told: bool) -> Result:
    """Tag an earlier import with its layout, if that was not known then."""
    if reused.layout == layout or layout == UNKNOWN.name:
        return reused
    version = get_version(store, VersionRef(str(reused.name), int(reused.version or 0)))
    tagged = version.tags.get(LAYOUT, UNKNOWN.name)
    if tagged == UNKNOWN.name:
        tag_version(store, version, LAYOUT, tagged := layout)
    elif is_told and not is_called(layout, tagged):
        hint = f"leave --layout out or, if its tag {LAYOUT} is wrong, correct that."
        raise InputError(f"these files were imported as {version.ref}, which is {tagged}, and not {layout}.", hint)
    return replace(reused, layout=tagged, source_layout=tagged)


def _earlier_work(store: Store, origin: str | None) -> str | None:
    """Return the work key of an earlier import of the same stored object, which saves hashing it again."""
    runs = search_runs(store, f"tags.`{ORIGIN}` = '{origin}'") if origin and store.exists else []
    return runs[0].tags[WORK] if runs else None
