"""The receiver under a burst of deliveries while it transforms, and the time to reconcile a registry."""

import gc
import json
import os
import random
import statistics
import subprocess
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path

import sqlalchemy as sa
import torch

from benchmarks.harness import MODELOPS, Row, time_process
from examples import make_jasper
from modelops.registry.store import Store
from registry_hooks.database import Database
from registry_hooks.queue import EVENTS, JobQueue
from tests.registry_hooks.support import MIGRATE, SECRET, event_body, register, signed, write_rules
from tests.support.servers import free_port, mlflow_server, running, wait_for

DELIVERIES, SENDERS, VERSIONS = 1000, 10, 200
HEAVY_VERSIONS = 40
HEAVY_RULE = "  - {name: halve, model: heavy, steps: [{step: cast, with: {dtype: float16}}], destination: halved}\n"


def run(folder: Path) -> Iterator[Row]:
    torch.save(make_jasper.checkpoint(), folder / "jasper.pt")
    torch.save({"state_dict": {f"layer{n}.weight": torch.randn(256, 256) for n in range(400)}}, folder / "heavy.pt")
    write_rules(MIGRATE + HEAVY_RULE, folder / "rules.yaml")
    yield from _burst(folder)
    yield from _reconcile(folder)


def _register_many(store: Store, name: str, file: Path, count: int) -> None:
    with store.client("register") as client:
        first = register(client, name, file, experiment=store.experiment_id)
        for _ in range(count - 1):
            client.create_model_version(name, first.source, first.run_id, await_creation_for=0)


def _burst(folder: Path) -> Iterator[Row]:
    port, queue_url = free_port(), f"sqlite:///{folder}/burst.db"
    queue = JobQueue(Database(sa.make_url(queue_url)))
    with mlflow_server(folder) as url:
        env = {"MLFLOW_TRACKING_URI": url, "MODELOPS_WEBHOOK_SECRET": SECRET, "MODELOPS_QUEUE_URL": queue_url}
        serve = [*MODELOPS, "hooks", "serve", "--port", port, "--reconcile-every", 0]
        _register_many(Store.at(url), "heavy", folder / "heavy.pt", 1)
        with running(serve, folder / "serve.log", f"http://127.0.0.1:{port}/healthz", env, folder):
            # The only sweep is over by now, and no webhook is installed, so the deliveries alone can start jobs.
            wait_for(queue.jobs, "the first sweep")
            _register_many(Store.at(url), "jasper", folder / "jasper.pt", VERSIONS)
            _register_many(Store.at(url), "heavy", folder / "heavy.pt", HEAVY_VERSIONS)
            _send(port, [(f"heavy-{n}", event_body(name="heavy", version=str(n + 2))) for n in range(HEAVY_VERSIONS)])
            wait_for(lambda: len(queue.jobs()) > HEAVY_VERSIONS, "the heavy jobs")

            unique = [(f"delivery-{n}", event_body(version=str(n % VERSIONS + 1))) for n in range(DELIVERIES // 2)]
            deliveries = random.Random(0).sample(unique * 2, DELIVERIES)
            gc.freeze()  # or a collection in this process, which holds torch, would be timed as the receiver's
            with ThreadPoolExecutor(SENDERS) as senders:
                shares = senders.map(lambda n: _send(port, deliveries[n::SENDERS]), range(SENDERS))
                seconds = [taken for share in shares for taken in share]
            was_busy = any(job.task.name == "heavy" for job in queue.jobs(unfinished=True))
            stored = len(queue.client.list_workflows(name=EVENTS)) - HEAVY_VERSIONS
            wait_for(lambda: not queue.client.list_workflows(name=EVENTS, queues_only=True), "the events", 600)
            jobs = sum(job.task.name == "jasper" for job in queue.jobs())
    assert was_busy, "the transforms ended before the deliveries did"
    median, p99 = (statistics.quantiles(seconds, n=100)[index] * 1000 for index in (49, 98))
    job = f"{DELIVERIES:,} deliveries from {SENDERS} senders, half of them repeats, during 105 MB transforms"
    yield Row(job, f"p99 {p99:.0f} ms, median {median:.0f} ms", "p99 250 ms", p99 < 250)
    measured = f"{stored} of {len(unique)} events stored, giving {jobs} jobs for {VERSIONS} versions"
    yield Row("The same deliveries", measured, "none lost or doubled", (stored, jobs) == (len(unique), VERSIONS))


def _send(port: int, deliveries: list[tuple[str, bytes]]) -> list[float]:
    """One after another, each on a new connection. Returns how long each took to be acknowledged."""
    seconds = []
    for delivery, body in deliveries:
        headers, connection = signed(body, delivery=delivery), HTTPConnection("127.0.0.1", port)
        start = time.perf_counter()
        connection.request("POST", "/webhook", body, headers)
        response = connection.getresponse()
        response.read()
        seconds.append(time.perf_counter() - start)
        connection.close()
        assert response.status == 202, response.status
    return seconds


def _reconcile(folder: Path) -> Iterator[Row]:
    store = Store.at(f"sqlite:///{folder}/embedded/mlflow.db")
    store.create()
    _register_many(store, "jasper", folder / "jasper.pt", VERSIONS)
    env = {"MLFLOW_TRACKING_URI": store.tracking_uri, "MODELOPS_QUEUE_URL": f"sqlite:///{folder}/reconcile.db"}
    command = [*MODELOPS, "hooks", "reconcile", "--rules", folder / "rules.yaml", "--wait"]
    first, again = time_process(command, env), time_process(command, env)
    listed = subprocess.check_output([*MODELOPS, "hooks", "jobs", "--json"], env=os.environ | env)
    created = sum(job["status"] == "created" for job in json.loads(listed)["jobs"])
    measured = f"{first.wall:.0f} s for {created} new versions, {first.peak_mib:.0f} MiB; {again.wall:.1f} s once seen"
    yield Row(
        f"Reconcile {VERSIONS} small Jasper versions, embedded store", measured, "all migrated", created == VERSIONS
    )
