"""The last stage of an export: a run or a folder, new or reused."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

from modelops.core.errors import CheckError, InputError
from modelops.core.keys import job_key
from modelops.core.limits import MAX_STRUCTURE_BYTES
from modelops.core.refs import VersionRef, parse_ref
from modelops.exports.export import Export, Exporter
from modelops.exports.folder import write_folder
from modelops.exports.manifest import MANIFEST, PREVIEW, ExportManifest
from modelops.pipeline.resolve import local_output
from modelops.registry.artifacts import artifact_location
from modelops.registry.store import Store
from modelops.registry.versions import Version, get_version
from modelops.storage.scratch import scratch_folder


@dataclass(frozen=True, kw_only=True)
class Exported:
    status: Literal["created", "reused", "written"]
    kind: str
    """`features` or `poses`."""
    run_id: str | None = None
    output: Path | None = None
    model: str | None
    """Such as `lstm@v3`."""
    summary: str
    metrics: Mapping[str, float]
    not_run: Mapping[str, str]
    """The reason for each metric that was not measured."""
    warnings: Sequence[str]


@dataclass(frozen=True)
class Destination:
    store: Store
    model: Version | None
    folder: Path | None
    overwrite: bool
    force: bool

    @classmethod
    def of(
        cls, store: Store, model: str | None, output: str | os.PathLike[str] | None, overwrite: bool, force: bool
    ) -> "Destination":
        if overwrite and output is None:
            raise InputError(
                "--overwrite needs --output.", "to make a new run where one could be reused, pass --force."
            )
        folder = None if output is None else local_output(output)
        if model is None:
            return cls(store, None, folder, overwrite, force)
        if not isinstance(ref := parse_ref(model), VersionRef):
            raise InputError(
                f"--model takes a registry version, and '{ref}' is not one.", "write NAME@v1 or NAME@ALIAS."
            )
        return cls(store, get_version(store, ref), folder, overwrite, force)

    def deliver(self, exporter: Exporter, source_version: Version | None) -> Exported:
        """An export of a version's own file is tied to that version, unless another was named."""
        model = self.model or source_version
        export = Export(exporter, model.ref if model else None, model.id if model else None)
        if self.folder is None:
            return _as_run(self.store, export, model, self.force)
        manifest, is_new = write_folder(export, self.folder, overwrite=self.overwrite, force=self.force)
        return _result("written" if is_new else "reused", manifest, output=self.folder)


def _as_run(store: Store, export: Export, model: Version | None, force: bool) -> Exported:
    from modelops.pipeline.export_upload import upload
    from modelops.registry.export_runs import ExportJob, find_export, publish_export, settle_export
    from modelops.registry.runs import Input

    run, is_new = None if force or not store.exists else find_export(store, export.key()), False
    if run is None:
        # The whole export is made before its run, so that bad input leaves nothing in the store.
        with scratch_folder() as scratch:
            manifest = export.write(scratch / "export")
            job = ExportJob(
                kind=manifest.kind,
                job=job_key(manifest.key, os.urandom(16).hex()) if force else manifest.key,
                work=manifest.key,
                model=model,
                summary=manifest.account.summary,
                params=manifest.settings,
                metrics=manifest.account.metrics,
                warnings=manifest.account.warnings,
                inputs=[Input(item.name, item.uri, item.identity, item.role) for item in manifest.inputs],
                manifest=MANIFEST,
                picture=PREVIEW if PREVIEW in manifest.files else None,
            )
            if (run := find_export(store, job.job)) is None:
                run, is_new = publish_export(store, job, partial(upload, scratch / "export"))
    else:
        manifest = _stored_manifest(store, run.id, run.artifact_uri)
    return _result("created" if is_new else "reused", manifest, run_id=run.id, chores=settle_export(run, model))


def _stored_manifest(store: Store, run_id: str, artifact_uri: str) -> ExportManifest:
    file = artifact_location(store, artifact_uri).child(MANIFEST)
    try:
        return ExportManifest.from_json(file.read_bytes(MAX_STRUCTURE_BYTES), str(file))
    except (InputError, CheckError) as error:
        raise CheckError(
            f"run {run_id} made this export, but it cannot be reused: {error.message}",
            "delete that run, or pass --force to make another.",
        ) from None


def _result(
    status: Literal["created", "reused", "written"],
    manifest: ExportManifest,
    *,
    run_id: str | None = None,
    output: Path | None = None,
    chores: Sequence[str] = (),
) -> Exported:
    account = manifest.account
    return Exported(
        status=status,
        kind=manifest.kind,
        run_id=run_id,
        output=output,
        model=manifest.model,
        summary=account.summary,
        metrics=account.metrics,
        not_run=account.not_run,
        warnings=[*account.warnings, *chores],
    )
