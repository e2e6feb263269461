"""The whole path, with a real MLflow server, real processes and a real PostgreSQL."""

import shutil
import signal
import sys
import uuid
from contextlib import contextmanager
from pathlib import Path

import pytest
import requests

from modelops.registry.client.store import Store
from tests.conftest import Registry
from tests.registry_hooks.support import MIGRATE, event_body, holder, postgres, register, signed, tags_of, write_rules
from tests.support.command_line import COMMAND, cli, fails, ok
from tests.support.servers import free_port, mlflow_server, running, wait_for

STALLING = [sys.executable, Path(__file__).with_name("stalling.py")]

pytestmark = [pytest.mark.server, pytest.mark.usefixtures("secret"), pytest.mark.slow]


@pytest.fixture(scope="module")
def own_server(tmp_path_factory, empty_database):
    folder = tmp_path_factory.mktemp("hooks-server")
    shutil.copy(empty_database, folder)
    with mlflow_server(folder, {"MLFLOW_WEBHOOK_CACHE_TTL": "0", "MLFLOW_WEBHOOK_REQUEST_MAX_RETRIES": "0"}) as url:
        yield url


@pytest.fixture
def registry(own_server, monkeypatch):
    """With a rules file that migrates this test's model alone."""
    registry = Registry(own_server, f"jasper-{uuid.uuid4().hex[:8]}")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", own_server)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", registry.name)
    write_rules(MIGRATE.replace("jasper*", registry.name))
    yield registry
    for webhook in registry.client.list_webhooks():
        registry.client.delete_webhook(webhook.webhook_id)


@contextmanager
def serving(port, *options, program=COMMAND):
    command = [*program, "hooks", "serve", "--rules", "rules.yaml", "--port", port, *options]
    with running(command, Path("serve.log"), f"http://127.0.0.1:{port}/healthz") as process:
        yield process


def finished_jobs(count):
    def found():
        jobs = [job for job in ok("hooks", "jobs")["jobs"] if job["finished"]]
        return jobs if len(jobs) >= count else None

    return wait_for(found, f"{count} finished jobs")


def statuses(registry):
    return [run.info.status for run in registry.runs()]


def test_a_registered_v1_becomes_a_v2_even_if_the_receiver_was_down(registry, jasper_v1, monkeypatch):
    port = free_port()
    url = f"http://127.0.0.1:{port}/webhook"
    with serving(port, "--reconcile-every", 0) as process:
        assert ok("hooks", "install", "--url", url.removesuffix("/webhook"))["status"] == "created"
        assert ok("hooks", "install", "--url", url)["status"] == "updated"
        assert [webhook.url for webhook in registry.client.list_webhooks()] == [url]
        assert {check["name"]: check["outcome"] for check in ok("doctor")["checks"]}["webhook"] == "passed"

        register(registry.client, registry.name, jasper_v1)

        assert finished_jobs(1)[0]["result"] == f"{registry.name}@v2"
        assert (tags_of(registry, 2)["modelops.layout"], holder(registry, "candidate")) == ("jasper:v2", 2)

        # The body is only a pointer, so neither a repeat nor a lie about the source makes anything.
        for version in ("1", "2", "77"):
            body = event_body(name=registry.name, version=version, source=str(jasper_v1))
            assert requests.post(url, body, headers=signed(body)).status_code == 202
        with monkeypatch.context() as patch:
            patch.setenv("MODELOPS_WEBHOOK_SECRET", "another")
            assert "the same MODELOPS_WEBHOOK_SECRET" in fails(4, "hooks", "install", "--url", url)
        process.terminate()
        assert process.wait(60) == 0

    assert "start `modelops hooks serve`" in fails(4, "hooks", "install", "--url", url)
    assert "start `modelops hooks serve`" in cli("doctor").stdout
    register(registry.client, registry.name, jasper_v1)

    with serving(port, "--reconcile-every", 0.5):
        assert finished_jobs(2)[1]["result"] == f"{registry.name}@v4"

        # With no webhook at all, it takes a later sweep.
        registry.client.delete_webhook(registry.client.list_webhooks()[0].webhook_id)
        register(registry.client, registry.name, jasper_v1)
        assert len(finished_jobs(3)) == 3

    assert (registry.versions(), holder(registry, "candidate")) == ([1, 2, 3, 4, 5, 6], 6)


def test_a_job_survives_kill_9_in_mid_transform(registry, jasper_v1):
    register(registry.client, registry.name, jasper_v1)
    with serving(free_port(), program=STALLING) as process:
        wait_for(Path(f"stalled-{process.pid}").exists, "the transform to be under way")
        process.send_signal(signal.SIGKILL)
    assert (registry.versions(), statuses(registry)) == ([1], ["RUNNING"])

    with serving(free_port()):
        [job] = finished_jobs(1)

    assert (job["status"], registry.versions(), statuses(registry)) == ("created", [1, 2], ["KILLED", "FINISHED"])
    assert ok("verify", job["result"])["ok"]


def test_a_worker_that_is_told_to_stop_hands_its_job_back(store, jasper_v1):
    write_rules(MIGRATE)
    register(store.client, "jasper", jasper_v1)
    ok("hooks", "reconcile")

    with running([*STALLING, "hooks", "worker"], Path("worker.log")) as process:
        wait_for(Path(f"stalled-{process.pid}").exists, "the transform to be under way")
        process.terminate()
        assert process.wait(60) == 0

    assert [job["state"] for job in ok("hooks", "jobs")["jobs"]] == ["queued"]
    assert ok("hooks", "reconcile", "--wait")["counts"] == {"done": 1}
    assert statuses(store) == ["KILLED", "FINISHED"]


def test_on_postgresql_a_worker_takes_over_from_a_dead_one_but_not_from_a_busy_one(registry, jasper_v1, monkeypatch):
    work = ["hooks", "worker", "--rules", "rules.yaml", "--concurrency", 1]
    with postgres() as url:
        monkeypatch.setenv("MODELOPS_QUEUE_URL", url)
        for _ in range(2):
            register(registry.client, registry.name, jasper_v1)
        assert ok("hooks", "reconcile")["counts"] == {"queued": 2}

        with running([*STALLING, *work], Path("first.log")) as first:
            wait_for(Path(f"stalled-{first.pid}").exists, "the first worker to be at work")
            assert [job["state"] for job in ok("hooks", "jobs")["jobs"]] == ["running", "queued"]
            with running([*COMMAND, *work], Path("second.log")) as second:
                finished_jobs(1)
                assert f"-{first.pid}-" in ok("hooks", "jobs")["jobs"][0]["worker"]

                first.send_signal(signal.SIGKILL)
                jobs = finished_jobs(2)

    assert [(job["status"], f"-{second.pid}-" in job["worker"]) for job in jobs] == [("created", True)] * 2
    assert (registry.versions(), holder(registry, "candidate")) == ([1, 2, 3, 4], 3)
    assert not list(Path().glob("modelops-queue.db*"))


def test_install_explains_a_server_that_refuses_or_has_lost_its_key(tmp_path, empty_database, closed_port):
    shutil.copy(empty_database, tmp_path)
    strict = {"MLFLOW_WEBHOOK_ALLOWED_SCHEMES": "https", "MLFLOW_WEBHOOK_ALLOW_PRIVATE_IPS": "false"}
    with mlflow_server(tmp_path, strict) as server:
        install = ["hooks", "install", "--tracking-uri", server, "--url"]
        for scheme in ("http", "https"):
            message = fails(2, *install, f"{scheme}://127.0.0.1:{closed_port}")
            assert "MLFLOW_WEBHOOK_ALLOWED_SCHEMES=http,https and MLFLOW_WEBHOOK_ALLOW_PRIVATE_IPS=true" in message

        with pytest.MonkeyPatch.context() as patch, Store.at("sqlite:///mlflow.db").client("add a webhook") as client:
            patch.setenv("MLFLOW_WEBHOOK_ALLOW_PRIVATE_IPS", "true")
            client.create_webhook("old", f"https://127.0.0.1:{closed_port}", ["model_version.created"], secret="s")

        assert "cannot decrypt a stored secret" in fails(4, *install, f"https://127.0.0.1:{closed_port}")


def test_install_says_that_an_embedded_store_sends_no_webhooks(store, closed_port):
    assert "`modelops ui`" in fails(2, "hooks", "install", "--url", f"http://127.0.0.1:{closed_port}")
    assert "not an http or https URL" in fails(2, "hooks", "install", "--url", "127.0.0.1:8000")
