"""Real servers on loopback, for tests and benchmarks."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import requests


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(condition, what, seconds=120):
    """Poll until `condition()` is true, and return its value."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.1)
    return value


def answers(url):
    try:
        return requests.get(url, timeout=5).ok
    except requests.RequestException:
        return False


@contextmanager
def running(command, log, ready_url=None, env=None, cwd=None):
    """Run `command` in a process group of its own, which is killed when the block ends."""
    with open(log, "ab") as output:
        process = subprocess.Popen(
            list(map(str, command)),
            stdout=output,
            stderr=output,
            env={**os.environ, **(env or {})},
            cwd=cwd,
            start_new_session=True,
        )

    def is_ready():
        assert process.poll() is None, f"{command[:4]} ended early:\n{log.read_text()[-3000:]}"
        return answers(ready_url)

    try:
        if ready_url:
            wait_for(is_ready, ready_url)
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@contextmanager
def s3_server(folder):
    """MinIO if it is on PATH, and otherwise moto's server. Gives the endpoint URL."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    if _find("minio"):
        command = ["minio", "server", folder / "data", "--address", f"127.0.0.1:{port}", "--quiet"]
        ready = f"{url}/minio/health/cluster"
    else:
        command, ready = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", port], url
    env = {
        "MINIO_ROOT_USER": os.environ["AWS_ACCESS_KEY_ID"],
        "MINIO_ROOT_PASSWORD": os.environ["AWS_SECRET_ACCESS_KEY"],
        "MINIO_BROWSER": "off",
        "HOME": str(folder),
    }
    with running(command, folder / "s3.log", ready, env):
        yield url


@contextmanager
def mlflow_server(folder, env=None, destination=None, *, database_url=None, flags=()):
    """`mlflow server` with proxied artifacts and loopback webhooks, by default on `folder/mlflow.db`. Gives its URL."""
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", "mlflow", "server", "--host", "127.0.0.1", "--port", port, "--workers", 1]
    command += ["--backend-store-uri", database_url or f"sqlite:///{folder}/mlflow.db"]
    command += ["--artifacts-destination", destination or folder / "artifacts", *flags]
    settings = {
        "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false",
        "MLFLOW_WEBHOOK_ALLOWED_SCHEMES": "http,https",
        "MLFLOW_WEBHOOK_ALLOW_PRIVATE_IPS": "true",
        "MLFLOW_WEBHOOK_CACHE_TTL": "1",
        "MLFLOW_WEBHOOK_SECRET_ENCRYPTION_KEY": "A" * 43 + "=",
    }
    with running(command, folder / "server.log", f"{url}/health", settings | (env or {}), folder):
        yield url


def _find(name, *other_places):
    if os.environ.get("HIDE_PROGRAMS"):
        return None
    return shutil.which(name, path=os.pathsep.join([os.environ["PATH"], *map(str, other_places)]))


def program(name, *other_places):
    """The path of a program that a test needs. Without it the test is skipped, except in CI."""
    import pytest

    found = _find(name, *other_places)
    if found is None:
        (pytest.fail if os.environ.get("REQUIRE_PROGRAMS") else pytest.skip)(f"{name} is not installed")
    return found
