"""Making a version: complete or not at all, and once however many try.

Everything is written first, under a new run and logged model. One `create_model_version` call then
commits it. MLflow cannot make that call conditional, so racing writers each commit, look for the
lowest version with the job's key, and withdraw their own if it is not that one.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from modelops.base.errors import CheckError, ModelopsError, StoreError
from modelops.base.text import without_credentials
from modelops.checkpoint.findings import Check, Note, Picture, failures_in, pictures_in, require_passed
from modelops.engine.ledger import Ledger
from modelops.records.export_manifest import Input
from modelops.records.file_table import StoredFile
from modelops.records.lineage import Record
from modelops.records.written import Written
from modelops.registry.artifacts.locate import artifact_location
from modelops.registry.artifacts.version_files import MANIFEST, model_files
from modelops.registry.client import tags
from modelops.registry.client.failures import DeniedError
from modelops.registry.client.store import Store
from modelops.registry.client.versions import Version, edit_on, job_versions, other_parent_tag
from modelops.registry.pages import report
from modelops.registry.publish.attempts import Attempt, attempt, refresh_pages
from modelops.registry.publish.destination import create_model, links_to, require_registrable
from modelops.registry.runs import Run, param_text, safe_key
from modelops.storage.location import Location
from modelops.storage.names import EscapedNames
from modelops.storage.transfer import staging, upload_folder

_UPLOADED = Note("The checks read a local copy. The upload was checked by the names and sizes of its files.")


@dataclass(frozen=True)
class Job:
    """What is known about a new version before any data is written."""

    record: Record
    work: str
    """The job key without the nonce of `--force`."""
    parent: Version | None
    parent_label: str
    given: Mapping[str, bytes]
    prefix: str
    """Where the checkpoint goes: in `data/`, or at the top for an MLflow model that keeps its own layout."""
    other_parents: Sequence[Version | None] = ()
    """The other parents' versions, in the record's order, with None for a parent that is not a version."""
    planned_ledger: Ledger | None = None
    tags: Mapping[str, str] = field(default_factory=dict)
    run_tags: Mapping[str, str] = field(default_factory=dict)


@contextmanager
def draft_version(store: Store, job: Job) -> Iterator["Draft"]:
    """A run and a logged model to write a version into. If the block fails, only the run and its report stay."""
    record = job.record
    is_known = job.parent is not None and job.parent.name == record.name
    is_new_model = not require_registrable(store, record.name, is_known=is_known)
    run_tags = {tags.JOB: record.job, tags.WORK: job.work, **_parent_tags(job), **job.run_tags}
    with attempt(store, f"{record.name}: {record.made_by}", record.provenance, run_tags) as own:
        draft = None
        try:
            model = _create_logged_model(own.run, record)
            links = links_to(store, model)
            target = EscapedNames(artifact_location(store, model.artifact_location))
            with staging(target) as staged:
                yield (draft := Draft(job, own, model, links, target, staged, is_new_model, record))
        except Exception as error:
            if isinstance(error, CheckError):
                error.run_id = own.run.id
            if not (own.may_have_won or (draft and draft.record.failures)):
                reason = error.message if isinstance(error, ModelopsError) else repr(error)
                failed = replace(record, checks=(Check("the job ran to its end", "failed", reason),))
                with suppress(Exception):  # whatever keeps the report from being written must not hide the cause
                    _fill_run(own.run, job, failed, job.planned_ledger)
                    if not getattr(error, "retryable", False):  # an outage says nothing about the parent
                        _list_as_failed(own.run, job, failed)
            raise


@dataclass
class Draft:
    job: Job
    _attempt: Attempt
    _model: Any
    """MLflow's `LoggedModel`."""
    _links: Mapping[str, str]
    """The ids that the version is registered with."""
    _target: Location
    _staged: Location
    _is_new_model: bool
    record: Record
    """The version's record. Its findings and digests are filled in by `commit`."""

    @property
    def run(self) -> Run:
        return self._attempt.run

    @property
    def folder(self) -> Location:
        """Where the checkpoint is to be written."""
        return self._staged.child(self.job.prefix.rstrip("/")) if self.job.prefix else self._staged

    def commit(self, written: Written) -> Version:
        """Register the version and return it, or another run's if that won a race.

        Raises `CheckError` if a check failed.
        """
        job, run, pictures = self.job, self.run, pictures_in(written.findings)
        notes = [] if self._staged is self._target or failures_in(written.findings) else [_UPLOADED]
        record = self.record = replace(
            self.record.with_findings([*written.findings, *notes]), evaluated=tuple(written.evaluated)
        )
        if record.failures:
            _fill_run(run, job, record, written.ledger, pictures)
            with suppress(ModelopsError):
                _list_as_failed(run, job, record)
            hint = f"no version was made. The report is in run {run.id}."
            require_passed(record.checks, f"{job.parent_label} did not pass", hint)
        assert written.manifest is not None
        record = self.record = record.with_digests(written.manifest.digest, written.parent_digests)
        model_id, place = self._model.model_id, self._model.artifact_location
        ids = {
            "run_id": run.id,
            "model_id": model_id,
            "model_uuid": model_id,
            "artifact_path": without_credentials(place),
        }
        files = model_files(record, written, job.prefix, job.given, ids)
        for path, content in files.items():
            self._staged.child(path).write_bytes(content)
        sizes = {job.prefix + name: file.size for name, file in written.files.items()}
        sizes |= {path: len(content) for path, content in files.items()}
        return self._publish(sizes, StoredFile.of(files[MANIFEST]).sha256, written.ledger, pictures)

    def commit_copy(self, record: Record, sizes: Mapping[str, int], fingerprint: str) -> Version:
        """Like `commit`, for a `folder` that holds a whole version already. Its page shows `record`."""
        self.record = record if self._staged is self._target else replace(record, notes=(*record.notes, _UPLOADED.text))
        return self._publish(sizes, fingerprint, None, ())

    def _publish(
        self, sizes: Mapping[str, int], fingerprint: str, ledger: Ledger | None, pictures: Sequence[Picture]
    ) -> Version:
        run, record = self.run, self.record
        upload_folder(self._staged, self._target, sizes)
        _fill_run(run, self.job, record, ledger, pictures, self._model.model_id)
        standing = self._results() or self._register(pictures, fingerprint)
        if all(version.run_id != run.id for version in standing):
            self._attempt.concede()
        elif standing[0].run_id == run.id:
            with suppress(ModelopsError):  # the report can name the version only now, and is usable without that
                run.log_files({"report.md": report.report(record, ledger, run, pictures, standing[0]).encode()})
        return standing[0]

    def _results(self) -> list[Version]:
        return job_versions(self.run.store, self.record.name, self.record.job, self.job.parent)

    def _register(self, pictures: Sequence[Picture], manifest_sha256: str) -> list[Version]:
        """Create the version. Gives the job's versions, lowest first, without our own if that was withdrawn."""
        store, record, name = self.run.store, self.record, self.record.name
        own_tags = {tags.LAYOUT: record.layout, tags.DIGEST: record.digest, tags.JOB: record.job}
        own_tags[tags.MANIFEST] = manifest_sha256
        if "run_id" not in self._links:
            own_tags[tags.RUN] = self.run.id
        if self._is_new_model:
            create_model(store, name)
        self._attempt.may_have_won = True
        failure: ModelopsError = StoreError(f"the new version of {name} was deleted as soon as it was made.")
        try:
            with store.client("create the version", edit_on(name)) as client:
                client.create_model_version(
                    name,
                    # Given `models:/ID`, MLflow would look the model up in the process-wide store instead of this one.
                    self._model.artifact_location,
                    run_id=self._links.get("run_id"),
                    model_id=self._links.get("model_id"),
                    tags={**self.job.tags, **_parent_tags(self.job), **own_tags},
                    description=report.description(record, self.run, pictures),
                    await_creation_for=0,
                )
        except ModelopsError as error:
            failure = error  # the server may have acted before its reply was lost, so only a search can tell
        if not (found := self._results()):
            self._attempt.may_have_won = failure.retryable  # after an outage, the call may still arrive
            raise failure
        for version in found[1:]:
            if version.run_id == self.run.id:
                # Deleting needs MANAGE. Without it the duplicate stays, and so must its files.
                with suppress(DeniedError), store.client("withdraw a duplicate version") as client:
                    client.delete_model_version(name, str(version.number))
                    found.remove(version)
        return found


def finish_run(version: Version, run: Run) -> None:
    """End the run that made `version`, which its own process may not have lived to do."""
    if version.model_id and not (run.store.is_server and run.store.registry_uri == run.store.tracking_uri):
        # A server that has both stores writes this tag itself. The UI needs it to link the logged model to its version.
        with run.store.client("tag the logged model") as client:
            link = json.dumps([{"name": version.name, "version": version.number}])
            client.set_logged_model_tags(version.model_id, {"mlflow.modelVersions": link})
    run.tag(tags.MADE, f"{version.id} {version.ref}")
    run.end("FINISHED")


def _create_logged_model(run: Run, record: Record) -> Any:
    name = re.sub(r"""[/:.%"']""", "_", record.name)
    params = {key: param_text(value) for key, value in _params(record).items()}
    with run.store.client("create the logged model") as client:
        return client.create_logged_model(run.experiment_id, name, source_run_id=run.id, params=params)


def _fill_run(
    run: Run,
    job: Job,
    record: Record,
    ledger: Ledger | None,
    pictures: Sequence[Picture] = (),
    model_id: str | None = None,
) -> None:
    """Log what a reviewer reads, and the logged model if one is to become a version."""
    files = report.run_files(record, ledger, run, pictures)
    run.log_files(files)
    tables = json.dumps([{"path": "ledger.json", "type": "table"}] if "ledger.json" in files else [])
    shown = {"mlflow.note.content": report.run_note(record, run), "mlflow.loggedArtifacts": tables}
    run.log(record.metrics, _params(record), shown, model_id)
    parents = [
        (record.parent, record.parent_identity),
        *((line.parent, line.identity) for line in record.other_parents),
    ]
    for (parent, identity), version in zip(parents, (job.parent, *job.other_parents), strict=True):
        uri = parent.label if version is None else f"models:/{version.name}/{version.number}"
        run.log_inputs([Input("parent", parent.label, uri, identity)], version.model_id if version else None)
    if model_id is not None:
        with run.store.client("log the model") as client:
            from mlflow.entities import LoggedModelOutput

            client.log_outputs(run.id, [LoggedModelOutput(model_id, 0)])
            client.finalize_logged_model(model_id, "READY")


def _list_as_failed(run: Run, job: Job, record: Record) -> None:
    parents = list(filter(None, [job.parent, *job.other_parents]))
    listed = {tags.LISTED + parent.id: tags.A_FAILURE for parent in parents}
    run.log({}, run_tags={tags.SUMMARY: report.failure_text(record.failures)[:2000], **listed})
    refresh_pages(run.store, parents)


def _parent_tags(job: Job) -> dict[str, str]:
    base = {tags.PARENT: job.record.parent.label[:5000]} | ({tags.PARENT_ID: job.parent.id} if job.parent else {})
    others = (line.parent for line in job.record.other_parents)
    return base | {other_parent_tag(parent.ref, parent.version_id): parent.ref[:5000] for parent in others}


def _params(record: Record) -> dict[str, object]:
    params: dict[str, object] = {"parent": record.parent.label, "steps": record.made_by, "layout": record.layout}
    names = [step["step"] for step in record.steps]
    for index, step in enumerate(record.steps, 1):
        prefix = step["step"] if names.count(step["step"]) == 1 else f"{index}.{step['step']}"
        params |= {safe_key(f"{prefix}.{key}"): value for key, value in step["params"].items() if value is not None}
    return params
