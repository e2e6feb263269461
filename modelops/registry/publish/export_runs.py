"""Making an export's run: complete or not at all, and once however many try.

Everything is uploaded and logged first. An election then picks one of the job's complete runs,
and setting that one FINISHED commits it. The others lose their files and end KILLED.
"""

from pathlib import Path

from modelops.base.text import counted, some, without_credentials
from modelops.records.export_manifest import MANIFEST, PREVIEW, ExportManifest, Input
from modelops.registry.artifacts.locate import artifact_location
from modelops.registry.client import tags
from modelops.registry.client.provenance import provenance
from modelops.registry.client.store import Store
from modelops.registry.client.versions import Version
from modelops.registry.pages import markdown as md
from modelops.registry.publish.attempts import attempt
from modelops.registry.publish.export_election import elect
from modelops.registry.runs import Run, search_runs
from modelops.storage.local import LocalLocation
from modelops.storage.transfer import upload_folder


def find_export(store: Store, job: str) -> Run | None:
    condition = f"tags.`{tags.JOB}` = '{job}' AND attributes.status = 'FINISHED'"
    return next(iter(search_runs(store, condition)), None) if store.exists else None


def publish_export(
    store: Store, folder: Path, export: ExportManifest, job: str, model: Version | None
) -> tuple[Run, bool]:
    """Upload the export in `folder`. Returns the job's FINISHED run, and whether it is the one that this call made."""
    run_tags = {tags.EXPORT: export.kind, tags.JOB: job, tags.WORK: export.key}
    if model is not None:
        run_tags |= {tags.PARENT: model.ref, tags.PARENT_ID: model.id}
    name = f"{export.kind} export" + (f" for {model.ref}" if model else "")
    with attempt(store, name, provenance(), run_tags) as own:
        made = LocalLocation(folder)
        upload_folder(made, artifact_location(store, own.run.artifact_uri), made.files() or {})
        _describe(own.run, export, model)
        own.may_have_won = True
        winner = elect(own.run, job)
        if winner.status != "FINISHED":
            winner.end("FINISHED")
        if winner.id != own.run.id:
            own.concede()
    return winner, winner.id == own.run.id


def _describe(run: Run, export: ExportManifest, model: Version | None) -> None:
    inputs = list(export.inputs)
    if model is not None:
        inputs.append(Input("model", model.ref, f"models:/{model.name}/{model.number}", model.id))
    run.log_inputs(inputs, model.model_id if model else None)
    params = {"export": export.kind, **export.settings, "model": model.ref if model else None}
    given = {key: value for key, value in params.items() if value is not None}
    read = without_credentials(some((item.name[-100:] for item in export.inputs), 3))
    run.log(export.account.metrics, given, {"mlflow.note.content": _note(run, export, model), tags.SUMMARY: read})


def _note(run: Run, export: ExportManifest, model: Version | None) -> str:
    """The run's description, kept to two lines because the UI folds a longer one away."""
    links = [md.link("Preview", md.run_url(run.experiment_id, run.id, PREVIEW))] if PREVIEW in export.files else []
    links.append(md.link("Manifest", md.run_url(run.experiment_id, run.id, MANIFEST)))
    if model is not None:
        links.insert(0, f"**Model:** {md.version_link(model.name, model.number, model.run_id)}")
    if warnings := export.account.warnings:
        links.append(f"**{counted(len(warnings), 'warning')}** in the manifest")
    return f"{' · '.join(links)}\n\n{md.text(f'Exported {export.account.summary}')}"
