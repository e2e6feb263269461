"""The Python API leaves the process that calls it alone."""

import os
import shutil
import subprocess
import sys

import pytest
import torch

pytestmark = pytest.mark.slow

CALLER = """
import logging, multiprocessing, os, sys, threading, zipfile
import mlflow

def state():
    loggers = [logging.getLogger(name) for name in ("", "mlflow", "mlflow.store", "alembic", "modelops")]
    return dict(os.environ), mlflow.get_tracking_uri(), [logger.level for logger in loggers], zipfile.crc32

mlflow.set_tracking_uri("sqlite:///training.db")
run, before = mlflow.start_run(), state()
import modelops

def work(name):
    modelops.import_checkpoint("jasper.pt", name, tracking_uri="sqlite:///models.db")
    modelops.transform(f"{name}@v1", alias="live", tracking_uri="sqlite:///models.db")

thread = threading.Thread(target=work, args=["first"])
thread.start()
while thread.is_alive():
    assert state() == before
    thread.join(0.001)
assert state() == before and mlflow.active_run().info.run_id == run.info.run_id

child = multiprocessing.get_context("fork").Process(target=work, args=["second"], daemon=True)
child.start()
child.join(120)
assert child.exitcode == 0, "the forked child failed or hung"
assert all(modelops.verify(f"{name}@live", tracking_uri="sqlite:///models.db").ok for name in ("first", "second"))
"""


def test_a_caller_in_mid_run_keeps_its_settings_and_can_fork(empty_database, jasper_v1):
    # A tensor large enough to be hashed on another thread, which a forked child does not have.
    torch.save({**torch.load(jasper_v1), "padding": torch.zeros(1 << 18)}, jasper_v1)
    for name in ("training.db", "models.db"):
        shutil.copy(empty_database, name)
    ours = ("MLFLOW_HTTP", "MLFLOW_SUPPRESS", "MLFLOW_ENABLE")
    environment = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    done = subprocess.run([sys.executable, "-c", CALLER], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr[-3000:]
