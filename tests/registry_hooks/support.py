"""What the hooks' tests and benchmark share: rules files, versions as others make them, deliveries and PostgreSQL."""

import json
import os
import pwd
import shutil
import signal
import subprocess
import tempfile
import textwrap
import time
import uuid
from contextlib import contextmanager
from glob import glob
from pathlib import Path

import psycopg

from modelops.registry.client.versions import Version
from registry_hooks.signature import sign
from tests.support import servers

SECRET = "made-up-secret-for-tests"
MIGRATE = """
rules:
  - name: migrate
    model: "jasper*"
    layout: jasper:v1
    to: v2
    alias: candidate
"""


def write_rules(text, path="rules.yaml"):
    Path(path).write_text(textwrap.dedent(text).lstrip("\n"))
    return path


def register(client, name, file=None, *, source=None, experiment="0", tags=None):
    """A version made with MLflow's own client: of `file`, logged in a run, or else of any `source`."""
    run_id = None
    if source is None:
        run_id = client.create_run(experiment).info.run_id
        for path in file if isinstance(file, list) else [file]:
            client.log_artifact(run_id, str(path), "model")
        source = f"runs:/{run_id}/model"
    if not client.search_registered_models(f"name = '{name}'"):
        client.create_registered_model(name)
    return Version.of(client.create_model_version(name, str(source), run_id, tags, await_creation_for=0))


def tags_of(registry, number, name=None):
    return registry.client.get_model_version(name or registry.name, str(number)).tags


def holder(registry, alias, name=None):
    return int(registry.client.get_registered_model(name or registry.name).aliases.get(alias, 0))


def event_body(kind="model_version.created", **data):
    entity, action = kind.split(".")
    return json.dumps({"entity": entity, "action": action, "data": {"name": "jasper", "version": "1", **data}}).encode()


def signed(body, secret=SECRET, delivery=None, now=None):
    """The headers that MLflow would send with `body`."""
    delivery, timestamp = delivery or str(uuid.uuid4()), str(int(now or time.time()))
    signature = sign(secret, delivery, timestamp, body)
    return {"X-MLflow-Delivery-Id": delivery, "X-MLflow-Timestamp": timestamp, "X-MLflow-Signature": signature}


@contextmanager
def postgres():
    """A cluster of its own on loopback. Gives the URL of its one database."""
    programs = Path(servers.program("initdb", *glob("/usr/lib/postgresql/*/bin"))).resolve().parent
    # PostgreSQL refuses to run as root, and nobody else can enter pytest's folders.
    folder, port, as_user = Path(tempfile.mkdtemp(prefix="modelops-postgres-")), servers.free_port(), {}
    if os.geteuid() == 0:
        nobody = pwd.getpwnam("nobody")
        os.chown(folder, nobody.pw_uid, nobody.pw_gid)
        as_user = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
    options = {"cwd": folder, "stdout": subprocess.DEVNULL, **as_user}
    url = f"postgresql://hooks@127.0.0.1:{port}/postgres"

    def is_ready():
        assert process.poll() is None, "PostgreSQL ended early"
        try:
            psycopg.connect(url, connect_timeout=5).close()
        except psycopg.OperationalError:
            return False
        return True

    try:
        initdb = [
            programs / "initdb",
            "-D",
            "data",
            "-U",
            "hooks",
            "-A",
            "trust",
            "-E",
            "UTF8",
            "--no-sync",
            "--no-locale",
        ]
        subprocess.run(initdb, check=True, **options)
        command = [programs / "postgres", "-D", "data", "-h", "127.0.0.1", "-p", str(port), "-k", "", "-F"]
        with subprocess.Popen(command, **options) as process:
            try:
                servers.wait_for(is_ready, "PostgreSQL")
                yield url
            finally:
                process.send_signal(signal.SIGQUIT)
    finally:
        shutil.rmtree(folder)
