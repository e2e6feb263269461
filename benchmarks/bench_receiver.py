"""The receiver under a burst of deliveries while it transforms."""

import gc
import random
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection
from pathlib import Path

import sqlalchemy as sa
import torch

from benchmarks.bench_large_registry import register_many
from benchmarks.harness import MODELOPS, Row
from examples import make_jasper
from modelops.registry.client.store import Store
from registry_hooks.database import Database
from registry_hooks.queue import EVENTS, JobQueue
from tests.registry_hooks.support import MIGRATE, SECRET, event_body, signed, write_rules
from tests.support.servers import free_port, mlflow_server, running, wait_for

DELIVERIES, SENDERS, VERSIONS = 1000, 10, 200
HEAVY_VERSIONS = 40
HEAVY_RULE = "  - {name: halve, model: heavy, steps: [{step: cast, with: {dtype: float16}}], destination: halved}\n"


def run(folder: Path) -> Iterator[Row]:
    torch.save(make_jasper.checkpoint(), folder / "jasper.pt")
    torch.save({"state_dict": {f"layer{n}.weight": torch.randn(256, 256) for n in range(400)}}, folder / "heavy.pt")
    write_rules(MIGRATE + HEAVY_RULE, folder / "rules.yaml")
    yield from _burst(folder)


def _burst(folder: Path) -> Iterator[Row]:
    port, queue_url = free_port(), f"sqlite:///{folder}/burst.db"
    queue = JobQueue(Database(sa.make_url(queue_url)))
    with mlflow_server(folder) as url:
        env = {"MLFLOW_TRACKING_URI": url, "MODELOPS_WEBHOOK_SECRET": SECRET, "MODELOPS_QUEUE_URL": queue_url}
        serve = [*MODELOPS, "hooks", "serve", "--port", port, "--reconcile-every", 0]
        register_many(Store.at(url), "heavy", folder / "heavy.pt", 1)
        with running(serve, folder / "serve.log", f"http://127.0.0.1:{port}/healthz", env, folder):
            # The only sweep is over by now, and no webhook is installed, so the deliveries alone can start jobs.
            wait_for(queue.jobs, "the first sweep")
            register_many(Store.at(url), "jasper", folder / "jasper.pt", VERSIONS)
            register_many(Store.at(url), "heavy", folder / "heavy.pt", HEAVY_VERSIONS)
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
