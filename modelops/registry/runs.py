"""MLflow runs: starting, finding and filling them."""

import json
import re
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from modelops.records.export_manifest import Input
from modelops.records.job_key import job_key
from modelops.registry.artifacts.locate import artifact_location
from modelops.registry.client.experiments import WRITE_RIGHT
from modelops.registry.client.failures import DeniedError, NotFoundError
from modelops.registry.client.store import Store
from modelops.registry.client.versions import paged
from modelops.storage.transfer import upload_files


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
        store.create()
        shown = {"mlflow.user": provenance["user"], "mlflow.source.name": "modelops", "mlflow.source.type": "LOCAL"}
        own = {f"modelops.{key}": value[:5000] for key, value in provenance.items() if key not in ("user", "time")}
        own["modelops.version"] = own.pop("modelops.modelops", "unknown")
        experiment_id = store.experiment_id
        with store.client(f"create a run in the experiment '{store.experiment.name}'", WRITE_RIGHT) as client:
            return cls.of(
                store, client.create_run(experiment_id, tags=shown | own | dict(run_tags), run_name=name[:250])
            )

    @classmethod
    def find(cls, store: Store, run_id: str | None) -> "Run | None":
        """Look up a run. Returns None if it has been deleted, or is in an experiment that this user may not read."""
        try:
            with store.client("find the run") as client:
                found = client.get_run(run_id) if run_id else None
        except (NotFoundError, DeniedError):
            return None
        return cls.of(store, found) if found is not None and found.info.lifecycle_stage == "active" else None

    def log(
        self,
        metrics: Mapping[str, float],
        params: Mapping[str, object] | None = None,
        run_tags: Mapping[str, str] | None = None,
        model_id: str | None = None,
    ) -> None:
        with self.store.client("log the metrics", f"EDIT on experiment {self.experiment_id}") as client:
            from mlflow.entities import Metric, Param, RunTag

            now = int(time.time() * 1000)
            client.log_batch(
                self.id,
                [Metric(safe_key(key), float(value), now, 0, model_id=model_id) for key, value in metrics.items()],
                [Param(safe_key(key), param_text(value)) for key, value in (params or {}).items()],
                [RunTag(key, value) for key, value in (run_tags or {}).items()],
                synchronous=True,
            )

    def tag(self, key: str, value: str) -> None:
        right = f"EDIT on experiment {self.experiment_id}"
        self.store.upsert("tag the run", lambda client: client.set_tag(self.id, key, value, synchronous=True), right)

    def log_inputs(self, inputs: Iterable[Input], model_id: str | None = None) -> None:
        from mlflow.entities import Dataset, DatasetInput, InputTag, LoggedModelInput

        datasets = []
        for item in inputs:
            kind = "http" if item.uri.startswith("http") else "s3" if item.uri.startswith("s3:") else "local"
            source = json.dumps({"url" if kind == "http" else "uri": item.uri})
            # MLflow keeps the first source that it sees for a name and digest, so the digest covers the place.
            dataset = Dataset(item.name[-500:], job_key(item.uri, item.identity)[:32], kind, source)
            datasets.append(DatasetInput(dataset, [InputTag("mlflow.data.context", item.role)]))
        if model_id:
            # The link to a logged model needs EDIT on that model's experiment, and the model must still exist.
            with suppress(DeniedError, NotFoundError):
                models = [LoggedModelInput(model_id)]
                self.store.upsert("log the inputs", lambda client: client.log_inputs(self.id, datasets, models))
                return
        self.store.upsert("log the inputs", lambda client: client.log_inputs(self.id, datasets))

    def log_files(self, files: Mapping[str, bytes]) -> None:
        upload_files(files, artifact_location(self.store, self.artifact_uri))

    def end(self, status: Literal["FINISHED", "FAILED", "KILLED"]) -> None:
        with self.store.client("end the run") as client:
            client.set_terminated(self.id, status)


def safe_key(name: str) -> str:
    return re.sub(r"[^\w.\- ]", "_", name)[:250]


def param_text(value: object) -> str:
    return (value if isinstance(value, str) else json.dumps(value, default=str))[:6000]


def search_runs(store: Store, *conditions: str, everywhere: bool = False) -> list[Run]:
    """The runs that meet any of the conditions, oldest first, in our experiment or in all of them."""
    with store.client("search the runs") as client:
        if everywhere:
            experiments = [
                found.experiment_id for found in paged(lambda token: client.search_experiments(page_token=token))
            ]
        else:
            experiments = [store.experiment_id]
        found = [
            Run.of(store, run)
            for condition in conditions
            for run in paged(partial(_search_page, client, experiments, condition))
        ]
        return sorted({run.id: run for run in found}.values(), key=lambda run: run.started)


def _search_page(client: Any, experiments: list[str], condition: str, token: str | None) -> Any:
    return client.search_runs(experiments, condition, order_by=["attributes.start_time ASC"], page_token=token)
