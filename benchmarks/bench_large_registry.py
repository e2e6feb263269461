"""Commands that go through a whole registry: how they grow with it, and what reconciling each version costs."""

import json
import os
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.harness import MODELOPS, Contender, Row, interleave, time_process
from examples import make_jasper
from modelops.registry.client.store import Store
from tests.registry_hooks.support import MIGRATE, register, write_rules

_FEW, _MANY = 200, 2000
_COUNTING_STATEMENTS = """
import atexit, pathlib, sys, sqlalchemy
from modelops.cli.main import main
statements, report = [], pathlib.Path(sys.argv.pop(1))
@sqlalchemy.event.listens_for(sqlalchemy.engine.Engine, "before_cursor_execute")
def note(connection, cursor, statement, *_):
    if connection.engine.url.database.endswith("mlflow.db") and not statement.startswith("PRAGMA"):
        statements.append(None)
atexit.register(lambda: report.write_text(str(len(statements))))
main()
"""


def run(folder: Path) -> Iterator[Row]:
    torch.save(make_jasper.checkpoint(), folder / "jasper.pt")
    rules = write_rules(MIGRATE, folder / "rules.yaml")
    settings = {}
    for count in (_FEW, _MANY):
        (store := Store.at(f"sqlite:///{folder}/{count}/mlflow.db")).create()
        register_many(store, "jasper", folder / "jasper.pt", count)
        queue = f"sqlite:///{folder}/{count}/queue.db"
        settings[count] = {"MLFLOW_TRACKING_URI": store.tracking_uri, "MODELOPS_QUEUE_URL": queue}
    reconcile = ["hooks", "reconcile", "--rules", rules]
    for name, words in {"status": ["status"], "reconcile --dry-run": [*reconcile, "--dry-run"]}.items():
        few, many = interleave(*(Contender([*MODELOPS, *words], env) for env in settings.values()), rounds=1)
        measured = f"{many.cpu / few.cpu:.1f} times the CPU ({many.cpu:.1f} s against {few.cpu:.1f} s)"
        yield Row(
            f"{name} on {_MANY:,} versions of one model, against {_FEW}", measured, "12", many.cpu <= 12 * few.cpu
        )

    command = [sys.executable, "-c", _COUNTING_STATEMENTS, folder / "statements", *reconcile, "--wait"]
    first = time_process(command, settings[_FEW])
    each = int((folder / "statements").read_text()) / _FEW
    listed = subprocess.check_output([*MODELOPS, "hooks", "jobs", "--json"], env=os.environ | settings[_FEW])
    assert sum(job["status"] == "created" for job in json.loads(listed)["jobs"]) == _FEW
    measured = f"{first.wall:.0f} s, {each:.0f} SQL statements each, {first.peak_mib:.0f} MiB"
    yield Row(f"Reconciling {_FEW} small versions", measured, "56 s, 122 statements", first.wall <= 56 and each <= 122)


def register_many(store: Store, name: str, file: Path, count: int) -> None:
    with store.client("register") as client:
        first = register(client, name, file, experiment=store.experiment_id)
        for _ in range(count - 1):
            client.create_model_version(name, first.source, first.run_id, await_creation_for=0)
