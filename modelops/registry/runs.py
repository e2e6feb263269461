"""MLflow runs: starting one for a job, filling it, and cleaning up after those that died."""

import json
import re
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from modelops.core.keys import job_key
from modelops.registry import tags
from modelops.registry.artifacts import artifact_location, staging
from modelops.registry.provenance import is_alive
from modelops.registry.store import NotFoundError, Store
from modelops.registry.versions import paged, search_versions

_DAY_MS = 24 * 3600 * 1000


@dataclass(frozen=True)
class Input:
    """Something that a run read, shown in the UI as a dataset."""

    name: str
    uri: str
    identity: str
    context: str


@dataclass(frozen=True)
class Run:
    store: Store
    id: str
    experiment_id: str
    artifact_uri: str
    status: str
    started: int
    tags: Mapping[str, str]
    metrics: Mapping[str, float]
    params: Mapping[str, str]

    @classmethod
    def of(cls, store: Store, found: Any) -> "Run":
        info, data = found.info, found.data
        return cls(
            store,
            info.run_id,
            info.experiment_id,
            info.artifact_uri,
            info.status,
            info.start_time,
            data.tags,
            data.metrics,
            data.params,
        )

    @classmethod
    def start(cls, store: Store, name: str, provenance: Mapping[str, str], run_tags: Mapping[str, str]) -> "Run":
        """`run_tags` should hold the job, work and owner tags, by which `sweep` finds and judges the run."""
        store.create()
        shown = {"mlflow.user": provenance["user"], "mlflow.source.name": "modelops", "mlflow.source.type": "LOCAL"}
        own = {f"modelops.{key}": value[:5000] for key, value in provenance.items() if key not in ("user", "time")}
        own["modelops.version"] = own.pop("modelops.modelops", "unknown")
        experiment_id = store.experiment_id
        with store.client("create the run") as client:
            return cls.of(
                store, client.create_run(experiment_id, tags=shown | own | dict(run_tags), run_name=name[:250])
            )

    @classmethod
    def find(cls, store: Store, run_id: str | None) -> "Run | None":
        try:
            with store.client("find the run") as client:
                found = client.get_run(run_id) if run_id else None
        except NotFoundError:
            return None
        return cls.of(store, found) if found is not None and found.info.lifecycle_stage == "active" else None

    def log(
        self,
        metrics: Mapping[str, float],
        params: Mapping[str, object] | None = None,
        run_tags: Mapping[str, str] | None = None,
        model_id: str | None = None,
    ) -> None:
        with self.store.client("log the metrics") as client:
            from mlflow.entities import Metric, Param, RunTag

            now = int(time.time() * 1000)
            client.log_batch(
                self.id,
                [Metric(safe_key(key), float(value), now, 0, model_id=model_id) for key, value in metrics.items()],
                [Param(safe_key(key), param_text(value)) for key, value in (params or {}).items()],
                [RunTag(key, value) for key, value in (run_tags or {}).items()],
                synchronous=True,
            )

    def log_inputs(self, inputs: Iterable[Input], model_id: str | None = None) -> None:
        from mlflow.entities import Dataset, DatasetInput, InputTag, LoggedModelInput

        datasets = []
        for item in inputs:
            kind = "http" if item.uri.startswith("http") else "s3" if item.uri.startswith("s3:") else "local"
            source = json.dumps({"url" if kind == "http" else "uri": item.uri})
            # MLflow keeps the first source that it sees for a name and digest, so the digest covers the place.
            dataset = Dataset(item.name[-500:], job_key(item.uri, item.identity)[:32], kind, source)
            datasets.append(DatasetInput(dataset, [InputTag("mlflow.data.context", item.context)]))
        models = [LoggedModelInput(model_id)] if model_id else None
        self.store.upsert("log the inputs", lambda client: client.log_inputs(self.id, datasets, models))

    def log_files(self, files: Mapping[str, bytes]) -> None:
        with staging(self.store, self.artifact_uri) as folder:
            for name, content in files.items():
                folder.child(name).write_bytes(content)

    def end(self, status: Literal["FINISHED", "FAILED", "KILLED"]) -> None:
        with self.store.client("end the run") as client:
            client.set_terminated(self.id, status)

    def discard_models(self, *, keep_files: bool = False) -> None:
        """Delete the logged models of a run that made no version. With `keep_files`, only cancel their uploads."""
        with self.store.client("clean up after a run") as client:
            for model in client.search_logged_models([self.experiment_id], f"source_run_id = '{self.id}'"):
                location = artifact_location(self.store, model.artifact_location)
                if keep_files:
                    location.abort_uploads()
                else:
                    location.remove()
                    client.delete_logged_model(model.model_id)


def safe_key(name: str) -> str:
    return re.sub(r"[^\w.\- ]", "_", name)[:250]


def param_text(value: object) -> str:
    return (value if isinstance(value, str) else json.dumps(value, default=str))[:6000]


def search_runs(store: Store, condition: str, *, everywhere: bool = False) -> list[Run]:
    """The matching runs, oldest first, in our experiment or in all of them."""
    with store.client("search the runs") as client:
        if everywhere:
            experiments = [
                found.experiment_id for found in paged(lambda token: client.search_experiments(page_token=token))
            ]
        else:
            experiments = [store.experiment_id]
        order = ["attributes.start_time ASC"]
        found = paged(lambda token: client.search_runs(experiments, condition, order_by=order, page_token=token))
        return [Run.of(store, run) for run in found]


def abandoned_runs(store: Store, work: str, job: str, winner: str | None) -> list[tuple[Run, bool]]:
    """Other attempts at work that is now done, each with whether it is certain that nobody is still at it."""
    found = []
    for run in search_runs(store, f"tags.`{tags.WORK}` = '{work}' AND attributes.status != 'FINISHED'"):
        alive = is_alive(run.tags.get(tags.OWNER, ""))
        if alive is None and (run.status == "FAILED" or time.time() * 1000 - run.started > _DAY_MS):
            alive = False
        # On another machine it may be alive. If its job is this very job, it has lost the race anyway.
        if run.id != winner and (alive is False or (alive is None and run.tags.get(tags.JOB) == job)):
            found.append((run, alive is False))
    return found


def sweep(store: Store, work: str, job: str, winner: str | None) -> None:
    """End the runs that earlier attempts left, and delete the half-made models that no version points to."""
    for run, is_dead in abandoned_runs(store, work, job, winner):
        has_version = bool(search_versions(store, f"run_id = '{run.id}'"))
        if not has_version:
            run.discard_models(keep_files=not is_dead)
        if run.status == "RUNNING":
            run.end("FINISHED" if has_version else "KILLED")
