"""Making an export's run: complete or not at all, and once however many try.

Everything is uploaded and logged first. An election then picks one of the job's complete runs,
and setting that one FINISHED commits it. The others lose their files and end KILLED.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from modelops.core.errors import ModelopsError
from modelops.core.text import number_text
from modelops.registry import tags
from modelops.registry.artifacts import artifact_location
from modelops.registry.export_election import elect
from modelops.registry.pages import markdown as md
from modelops.registry.pages.backlinks import update_backlinks
from modelops.registry.provenance import ownership, provenance
from modelops.registry.runs import Input, Run, abandoned_runs, search_runs
from modelops.registry.store import Store
from modelops.registry.versions import Version
from modelops.storage.location import Location
from modelops.storage.scratch import sweep_scratch

_NOTE_ROOM = 7500


@dataclass(frozen=True)
class ExportJob:
    kind: str
    job: str
    work: str
    model: Version | None
    summary: str
    params: Mapping[str, object]
    metrics: Mapping[str, float]
    warnings: Sequence[str]
    inputs: Sequence[Input]
    manifest: str
    picture: str | None


def find_export(store: Store, job: str) -> Run | None:
    condition = f"tags.`{tags.JOB}` = '{job}' AND attributes.status = 'FINISHED'"
    return next(iter(search_runs(store, condition)), None) if store.exists else None


def publish_export(store: Store, job: ExportJob, upload: Callable[[Location], None]) -> tuple[Run, bool]:
    """The job's FINISHED run, and whether it is the one that this call made."""
    with ownership() as owner:
        run_tags = {tags.EXPORT: job.kind, tags.JOB: job.job, tags.WORK: job.work, tags.OWNER: owner}
        if job.model is not None:
            run_tags |= {tags.PARENT: job.model.ref, tags.PARENT_ID: job.model.id}
        name = f"{job.kind} export" + (f" for {job.model.ref}" if job.model else "")
        run = Run.start(store, name, provenance(), run_tags)
        is_candidate = False
        try:
            upload(artifact_location(store, run.artifact_uri))
            _describe(run, job)
            is_candidate = True
            winner = elect(run, job.job)
            if winner.status != "FINISHED":
                winner.end("FINISHED")
        except BaseException as error:
            _give_up(run, "FAILED" if isinstance(error, Exception) else "KILLED", keep_files=is_candidate)
            raise
        if winner.id != run.id:
            _give_up(run, "KILLED", keep_files=False)
        return winner, winner.id == run.id


def settle_export(run: Run, model: Version | None) -> list[str]:
    """The tidying after a commit. It is safe to repeat, so a rerun finishes it. Returns warnings."""
    sweep_scratch()
    warnings = []
    try:
        _sweep(run)
    except ModelopsError as error:
        warnings.append(f"The export is complete, but earlier attempts could not be cleaned up: {error.message}")
    if model is not None:
        try:
            update_backlinks(run.store, model)
        except ModelopsError as error:
            warnings.append(f"The export is complete, but the page of {model.ref} does not list it: {error.message}")
    return warnings


def _describe(run: Run, job: ExportJob) -> None:
    inputs, model = list(job.inputs), job.model
    if model is not None:
        inputs.append(Input(model.ref, f"models:/{model.name}/{model.number}", model.id, "model"))
    run.log_inputs(inputs, model.model_id if model else None)
    params = {"export": job.kind, **job.params, "model": model.ref if model else None}
    given = {key: value for key, value in params.items() if value is not None}
    run.log(job.metrics, given, {"mlflow.note.content": _note(run, job)})


def _note(run: Run, job: ExportJob) -> str:
    links = [md.link("Manifest", md.run_url(run.experiment_id, run.id, job.manifest))]
    if job.model is not None:
        links.insert(0, f"**Model:** {md.link(job.model.ref, md.version_url(job.model.name, job.model.number))}")
    parts = [md.text(f"Exported {job.summary}"), " · ".join(links)]
    if job.picture is not None:
        parts.append(md.image("Preview", run.id, job.picture))
    rows = ((md.text(name), number_text(value)) for name, value in job.metrics.items())
    parts.append(md.table(("Metric", "Value"), rows, padded=True))
    page = "\n\n".join([*parts, *(f"**Warning:** {md.text(text)}" for text in job.warnings)])
    return page if len(page) <= _NOTE_ROOM else "\n\n".join([*parts, "**There are warnings** in the manifest."])


def _give_up(run: Run, status: Literal["FAILED", "KILLED"], *, keep_files: bool) -> None:
    """Whatever cannot be cleaned up now is swept once a rerun succeeds."""
    if not keep_files:
        with suppress(ModelopsError):
            _discard(run)
    with suppress(ModelopsError):
        # A candidate may have won and been finished, by another process or by a call whose reply was lost.
        if (now := Run.find(run.store, run.id)) is not None and now.status == "RUNNING":
            run.end(status)


def _discard(run: Run) -> None:
    # The tag goes first, so that no later election picks a run without files.
    run.log({}, run_tags={tags.DISCARDED: "true"})
    artifact_location(run.store, run.artifact_uri).remove()


def _sweep(winner: Run) -> None:
    store, work, job = winner.store, winner.tags[tags.WORK], winner.tags[tags.JOB]
    for listed, is_dead in abandoned_runs(store, work, job, winner.id):
        # Its process may have finished it and gone between the search and the check for life.
        run = Run.find(store, listed.id)
        if run is None or run.status == "FINISHED":
            continue
        if run.status == "RUNNING":
            run.end("KILLED")
        # After --force, the unforced job is still undecided, and its dead candidates can still win.
        if is_dead and (job == work or run.tags[tags.JOB] != work):
            _discard(run)
        else:
            artifact_location(store, run.artifact_uri).abort_uploads()
