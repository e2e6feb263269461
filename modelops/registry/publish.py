"""Making a version: complete or not at all, and once however many try.

Everything is written first, under a new run and logged model. One `create_model_version` call then
commits it. MLflow cannot make that call conditional, so racing writers each commit, look for the
lowest version with the job's key, and withdraw their own if it is not that one.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace

from modelops.core.bundle import Bundle
from modelops.core.errors import ModelopsError, StoreError
from modelops.core.findings import Check, Picture
from modelops.core.ledger import Ledger
from modelops.core.manifest import Manifest
from modelops.core.record import Record
from modelops.registry import tags
from modelops.registry.artifacts import staging
from modelops.registry.model_folder import data_path, model_files
from modelops.registry.pages import report
from modelops.registry.pages.backlinks import update_backlinks
from modelops.registry.provenance import ownership
from modelops.registry.runs import Input, Run, param_text, safe_key, sweep
from modelops.registry.store import AlreadyExistsError, Store
from modelops.registry.versions import Version, find_job, job_versions
from modelops.storage.location import Location
from modelops.storage.scratch import sweep_scratch


@dataclass(frozen=True)
class Job:
    """A version to be made. Its record is as far as it is known before any data moves."""

    record: Record
    work: str
    parent: Version | None
    file_name: str
    sidecars: Mapping[str, bytes]
    given: Mapping[str, bytes]
    ledger: Ledger | None = None
    tags: Mapping[str, str] = field(default_factory=dict)
    run_tags: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Staged:
    """What writing and checking the checkpoint found. It is not committed if the record has a failed check."""

    record: Record
    ledger: Ledger | None
    manifest: Manifest | None = None
    pictures: Sequence[Picture] = ()
    bundle: Bundle | None = None


@dataclass(frozen=True)
class Published:
    staged: Staged
    run: Run
    version: Version | None
    """None after a failed check. It is another run's version if that one won a race."""


def publish(store: Store, job: Job, write: Callable[[Location], Staged]) -> Published:
    """Call `write` with the place for the checkpoint, and commit the result if its checks passed."""
    record = job.record
    with ownership() as owner:
        run_tags = {tags.JOB: record.job, tags.WORK: job.work, tags.OWNER: owner, **_parent_tags(job), **job.run_tags}
        run = Run.start(store, f"{record.name}: {record.made_by}", record.provenance, run_tags)
        with _failing_cleanly(run, job):
            model_id, staged = _stage(run, job, write)
            _review(run, job, staged, model_id)
            winner = None if staged.record.failures else find_job(store, record.name, record.job)
        if staged.record.failures:
            _give_up(run, failed=True)
            return Published(staged, run, None)
        if winner is None:
            winner = _commit(run, job, staged, model_id)
        if winner.run_id != run.id:
            _give_up(run, failed=False)
        return Published(staged, run, winner)


def settle(store: Store, version: Version, run: Run | None, work: str, parent: Version | None) -> list[str]:
    """The tidying after a commit. It is safe to repeat, so a rerun finishes it. Returns warnings."""
    chores: dict[str, Callable[[], None]] = {
        "finish its run": lambda: _finish(store, version, run),
        "clean up after earlier attempts": lambda: sweep(store, work, version.tags[tags.JOB], version.run_id),
    }
    if parent is not None:
        chores[f"list the children of {parent.ref} on its page"] = lambda: update_backlinks(store, parent)
    sweep_scratch()
    warnings = []
    for chore, do in chores.items():
        try:
            do()
        except ModelopsError as error:
            warnings.append(f"{version.ref} is complete, but modelops could not {chore}: {error.message}")
    return warnings


class _ChecksFailedError(Exception):
    """Leaves the staging block, so that nothing is uploaded."""


def _stage(run: Run, job: Job, write: Callable[[Location], Staged]) -> tuple[str, Staged]:
    params = {key: param_text(value) for key, value in _params(job.record).items()}
    with run.store.client("create the logged model") as client:
        name = re.sub(r"""[/:.%"']""", "_", job.record.name)
        model = client.create_logged_model(run.experiment_id, name, source_run_id=run.id, params=params)
    with suppress(_ChecksFailedError), staging(run.store, model.artifact_location) as folder:
        staged = write(folder.child(data_path(job.file_name)))
        if staged.manifest is None or staged.record.failures:
            raise _ChecksFailedError
        ids = {"run_id": run.id, "model_id": model.model_id}
        files = model_files(staged.record, staged.manifest, job.file_name, job.sidecars, job.given, staged.bundle, ids)
        for path, content in files.items():
            folder.child(path).write_bytes(content)
    return model.model_id, staged


def _review(run: Run, job: Job, staged: Staged, model_id: str | None) -> None:
    """Fill the run with what a reviewer reads."""
    record = staged.record
    model_id = None if record.failures else model_id
    files = report.run_files(record, staged.ledger, run, staged.pictures)
    run.log_files(files)
    tables = json.dumps([{"path": "ledger.json", "type": "table"}] if "ledger.json" in files else [])
    run.log(
        record.metrics,
        _params(record),
        {"mlflow.note.content": report.run_note(record, run), "mlflow.loggedArtifacts": tables},
        model_id,
    )
    uri = record.parent.ref if job.parent is None else f"models:/{job.parent.name}/{job.parent.number}"
    run.log_inputs(
        [Input(record.parent.ref, uri, record.parent_identity, "parent")], job.parent.model_id if job.parent else None
    )
    if model_id is not None:
        with run.store.client("log the model") as client:
            from mlflow.entities import LoggedModelOutput

            client.log_outputs(run.id, [LoggedModelOutput(model_id, 0)])
            client.finalize_logged_model(model_id, "READY")


@contextmanager
def _failing_cleanly(run: Run, job: Job) -> Iterator[None]:
    try:
        yield
    except BaseException as error:
        if isinstance(error, Exception):
            reason = error.message if isinstance(error, ModelopsError) else repr(error)
            record = replace(job.record, checks=(*job.record.checks, Check("the job ran to its end", "failed", reason)))
            with suppress(ModelopsError):
                _review(run, job, Staged(record, job.ledger), None)
        _give_up(run, failed=isinstance(error, Exception))
        raise


def _give_up(run: Run, *, failed: bool) -> None:
    # Whatever cannot be cleaned up now is swept once a rerun succeeds.
    with suppress(ModelopsError):
        run.discard_models()
    with suppress(ModelopsError):
        run.end("FAILED" if failed else "KILLED")


def _commit(run: Run, job: Job, staged: Staged, model_id: str) -> Version:
    store, record, name = run.store, staged.record, staged.record.name
    own_tags = {**_parent_tags(job), tags.LAYOUT: record.layout, tags.DIGEST: record.digest, tags.JOB: record.job}
    failure: ModelopsError = StoreError(f"the new version of {name} was deleted as soon as it was made.")
    try:
        with suppress(AlreadyExistsError), store.client(f"register the model {name}") as client:
            client.create_registered_model(name)
        with store.client("create the version") as client, store.as_global():
            client.create_model_version(
                name,
                f"models:/{model_id}",
                run_id=run.id,
                model_id=model_id,
                tags={**job.tags, **own_tags},
                description=report.description(record, run, staged.pictures),
                await_creation_for=0,
            )
    except ModelopsError as error:
        failure = error  # the server may have acted before its reply was lost, so only a search can tell
    found = job_versions(store, name, record.job)
    if not found:
        # The request may still be under way, so its files stay until a rerun sweeps them.
        with suppress(ModelopsError):
            run.end("FAILED")
        raise failure
    for version in found[1:]:
        if version.run_id == run.id:
            with store.client("withdraw a duplicate version") as client:
                client.delete_model_version(name, str(version.number))
    return found[0]


def _finish(store: Store, version: Version, run: Run | None) -> None:
    if run is None or run.status == "FINISHED":
        return
    if version.model_id and not store.is_server:
        # A server writes this tag itself. The UI needs it to link the logged model to its version.
        with store.client("tag the logged model") as client:
            link = json.dumps([{"name": version.name, "version": version.number}])
            client.set_logged_model_tags(version.model_id, {"mlflow.modelVersions": link})
    run.log({}, run_tags={tags.MADE: f"{version.id} {version.ref}"})
    run.end("FINISHED")


def _parent_tags(job: Job) -> dict[str, str]:
    return {tags.PARENT: job.record.parent.ref[:5000]} | ({tags.PARENT_ID: job.parent.id} if job.parent else {})


def _params(record: Record) -> dict[str, object]:
    params: dict[str, object] = {"parent": record.parent.ref, "steps": record.made_by}
    names = [step["step"] for step in record.steps]
    for index, step in enumerate(record.steps, 1):
        prefix = step["step"] if names.count(step["step"]) == 1 else f"{index}.{step['step']}"
        params |= {safe_key(f"{prefix}.{key}"): value for key, value in step["params"].items() if value is not None}
    return params
