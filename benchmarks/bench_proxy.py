"""Jasper 10x5dr behind the artifact proxy, with its files on S3 and on the server's disk. The client has no keys."""

import os
from collections.abc import Iterator
from pathlib import Path

from benchmarks.bench_registry import race
from benchmarks.harness import MODELOPS, Contender, Row, interleave, ratio_row, time_process
from benchmarks.jasper_file import write_full_jasper
from modelops.registry.client.store import Store
from modelops.storage.s3.client import s3_client
from tests.support import servers


def run(folder: Path) -> Iterator[Row]:
    write_full_jasper(checkpoint := folder / "jasper.pt")
    for name in ("minio", "s3", "disk", "scratch"):
        (folder / name).mkdir()
    with servers.s3_server(folder / "minio") as endpoint:
        nowhere, os.environ["MLFLOW_S3_ENDPOINT_URL"] = os.environ["MLFLOW_S3_ENDPOINT_URL"], endpoint
        s3_client().create_bucket(Bucket="proxied")
        os.environ["MLFLOW_S3_ENDPOINT_URL"] = nowhere
        with servers.mlflow_server(folder / "s3", {"MLFLOW_S3_ENDPOINT_URL": endpoint}, "s3://proxied") as url:
            yield from race("Jasper 1.33 GB, S3 behind the proxy", Store.at(url), checkpoint, 0.45, 600)
            yield from _looks("S3", Store.at(url), checkpoint)
    with servers.mlflow_server(folder / "disk") as url:
        time_process([*MODELOPS, "import", checkpoint, "--name", "jasper"], {"MLFLOW_TRACKING_URI": url})
        yield from _looks("a disk", Store.at(url), checkpoint)


def _looks(behind: str, store: Store, checkpoint: Path) -> Iterator[Row]:
    # `status` opens only the versions that modelops did not make.
    with store.client("register the file as it is") as client:
        logged = client.create_run(store.experiment_id).info
        client.log_artifact(logged.run_id, str(checkpoint), "model")
        client.create_registered_model("plain")
        client.create_model_version("plain", f"{logged.artifact_uri}/model", logged.run_id, await_creation_for=0)
    commands = {
        "lineage": ["lineage", "jasper@v1"],
        "inspect": ["inspect", "jasper@v1"],
        "--dry-run": ["transform", "--model", "jasper@v1", "--to", "v2", "--dry-run"],
        "status": ["status", "plain"],
    }
    env = {"MLFLOW_TRACKING_URI": store.tracking_uri}
    lineage, *timings = interleave(*(Contender([*MODELOPS, *command], env) for command in commands.values()))
    for name, timing in zip(list(commands)[1:], timings, strict=True):
        yield ratio_row(f"`{name}`, {behind} behind the proxy, against `lineage`", timing, lineage, 1.5)
