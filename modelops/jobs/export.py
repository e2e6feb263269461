"""An export, from its inputs to a run or a folder, new or reused."""

import hashlib
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from modelops.base.errors import CheckError, InputError
from modelops.base.limits import MAX_SIDECAR_BYTES, MAX_STRUCTURE_BYTES
from modelops.base.text import some
from modelops.exports.export import Export, Exporter
from modelops.exports.features.batches import Batching, FeatureExporter
from modelops.exports.features.config import parse_config
from modelops.exports.features.recipe import KaldiRecipe
from modelops.exports.folder import write_folder
from modelops.exports.poses.chunks import Chunking, PoseExporter, PoseFile
from modelops.jobs.export_inputs import InputFile, RecipeRoot, find_config, find_poses, find_reference
from modelops.jobs.source.resolve import RefLike, resolve_version
from modelops.jobs.write.output import local_output
from modelops.records.export_manifest import MANIFEST, ExportManifest, Input
from modelops.records.file_table import size_problems
from modelops.records.job_key import job_key
from modelops.registry.artifacts.locate import artifact_location
from modelops.registry.client import tags
from modelops.registry.client.store import Store
from modelops.registry.client.versions import Version
from modelops.registry.publish.attempts import tidy_up
from modelops.registry.publish.export_runs import find_export, publish_export
from modelops.storage.scratch import scratch_folder


@dataclass(frozen=True, kw_only=True)
class Exported:
    """The result of `export_features` or `export_poses`: the run or folder that holds the export, and its metrics."""

    status: Literal["created", "reused", "written"]
    kind: str
    """`features` or `poses`."""
    run_id: str | None = None
    output: Path | None = None
    model: str | None
    """The version that the export belongs to, such as `lstm@v3`, or None."""
    summary: str
    metrics: Mapping[str, float]
    not_run: Mapping[str, str]
    """The reason for each metric that was not measured."""
    warnings: Sequence[str]


@dataclass(frozen=True)
class Destination:
    """Where an export goes (a run, unless `folder` is set), and the model version that it belongs to."""

    model: Version | None = None
    folder: Path | None = None
    overwrite: bool = False
    force: bool = False

    @classmethod
    def of(
        cls, store: Store, model: str | None, output: str | os.PathLike[str] | None, overwrite: bool, force: bool
    ) -> "Destination":
        if overwrite and output is None:
            raise InputError(
                "--overwrite needs --output.", "to make a new run where one could be reused, pass --force."
            )
        folder = None if output is None else local_output(output)
        return cls(None if model is None else resolve_version(store, model, "be --model"), folder, overwrite, force)


def run_feature_export(
    store: Store,
    conf: RefLike | Version,
    file: str | None,
    batching: Batching,
    to: Destination,
    root: RefLike | None = None,
) -> Exported:
    found = find_config(store, conf, file, root)
    content = found.location.read_bytes(MAX_SIDECAR_BYTES)
    config = parse_config(content, found.name)
    read = Input("config", found.name, found.location.uri, f"sha256:{hashlib.sha256(content).hexdigest()}")
    with closing(KaldiRecipe(config, read, RecipeRoot.of(store, root, found, config.valid_scp_path))) as recipe:
        return _deliver(store, FeatureExporter(recipe, batching), found, to)


def run_pose_export(
    store: Store,
    source: RefLike | Version,
    file: str | None,
    chunking: Chunking,
    to: Destination,
    reference: RefLike | None = None,
    reading: Store | None = None,
) -> Exported:
    """Export poses.

    The inputs are looked up in `reading`, if given, which may have a narrower read fence than `store`.
    """
    found = find_poses(reading or store, source, file)
    inputs = [found]
    if reference is not None:
        inputs.append(find_reference(reading or store, reference, found, own_files_first=isinstance(source, Version)))
    with ExitStack() as opened:
        poses, *references = (
            PoseFile(opened.enter_context(closing(item.location.open())), item.name, item.location.uri)
            for item in inputs
        )
        return _deliver(store, PoseExporter(poses, chunking, *references), found, to)


def _deliver(store: Store, exporter: Exporter, source: InputFile, to: Destination) -> Exported:
    """Write the export to a folder or a run.

    It belongs to the version named in `to`, or else to its source's version.
    """
    model = to.model or source.origin.version
    export = Export(exporter, model.ref if model else None, model.id if model else None)
    if to.folder is None:
        return _as_run(store, export, model, to.force)
    manifest, is_new = write_folder(export, to.folder, overwrite=to.overwrite, force=to.force)
    return _result("written" if is_new else "reused", manifest, output=to.folder)


def _as_run(store: Store, export: Export, model: Version | None, force: bool) -> Exported:
    if store.exists:
        store.experiments.find()  # refuses, before any input is read, an experiment that would not take the run
    run, is_new = None if force or not store.exists else find_export(store, export.key()), False
    if run is None:
        # The whole export is made before its run, so that bad input leaves nothing in the store.
        with scratch_folder() as scratch:
            manifest = export.write(scratch / "export")
            job = job_key(manifest.key, os.urandom(16).hex()) if force else manifest.key
            if (run := find_export(store, job)) is None:
                run, is_new = publish_export(store, scratch / "export", manifest, job, model)
    if not is_new:
        manifest = _stored_manifest(store, run.id, run.artifact_uri)
    chores = tidy_up(store, None, manifest.key, run.tags[tags.JOB], [model])
    return _result("created" if is_new else "reused", manifest, run_id=run.id, chores=chores)


def _stored_manifest(store: Store, run_id: str, artifact_uri: str) -> ExportManifest:
    """Read the manifest of a finished export. Raises `CheckError` if a file is missing or has the wrong size."""
    folder = artifact_location(store, artifact_uri)
    try:
        manifest = ExportManifest.from_json(
            folder.child(MANIFEST).read_bytes(MAX_STRUCTURE_BYTES), str(folder.child(MANIFEST))
        )
        if problems := size_problems({path: manifest.sizes.get(path) for path in manifest.files}, folder.files() or {}):
            raise CheckError(f"{some(problems)}.")
        return manifest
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
