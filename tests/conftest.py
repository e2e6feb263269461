"""Stores and servers. Every test runs in a folder of its own, and talks only to loopback."""

import gc
import os
import re
import shutil
import sqlite3
import uuid
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property

import pytest

from modelops.registry.client.store import Store, import_mlflow
from modelops.storage.s3.client import s3_client
from modelops.storage.scratch import locked
from tests.support import servers
from tests.support.command_line import ok
from tests.support.isolation import isolate

isolate()
os.environ["OMP_NUM_THREADS"] = "1"  # the tests' processes already use every core
gc.set_threshold(500_000)  # as the command line sets it, or the objects of torch and MLflow are scanned over and over
_SERVER_FIXTURES = {"s3_endpoint", "s3_store", "server", "server_url", "team"}


@dataclass
class Registry:
    """The store that the environment points at, seen through MLflow's own client."""

    uri: str
    name: str
    """A model name that no other test uses."""

    @cached_property
    def client(self):
        import_mlflow()
        from mlflow import MlflowClient

        return MlflowClient(self.uri, self.uri)

    def versions(self, name=None):
        name = name or self.name
        found = self.client.search_model_versions(f"name = '{name}'" if re.fullmatch(r"[\w-]+", name) else "")
        return sorted(int(version.version) for version in found if version.name == name)

    def runs(self):
        """Oldest first."""
        experiment_id = Store.at(self.uri).experiment_id
        return self.client.search_runs([experiment_id], order_by=["attributes.start_time ASC"])

    def artifact(self, run_id, path):
        from modelops.registry.artifacts.locate import artifact_location

        root = artifact_location(Store.at(self.uri), self.client.get_run(run_id).info.artifact_uri)
        return root.child(path).read_bytes(1 << 30)


def pytest_collection_modifyitems(items):
    """Mark the tests that get a server from a fixture, whether they name it or take its name as a parameter."""
    for item in items:
        values = item.callspec.params.values() if hasattr(item, "callspec") else ()
        if _SERVER_FIXTURES & {*item.fixturenames, *(value for value in values if isinstance(value, str))}:
            item.add_marker(pytest.mark.server)


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def empty_database(tmp_path_factory, worker_id):
    """Creating MLflow's tables takes seconds, so tests copy this file."""
    base = tmp_path_factory.getbasetemp()
    folder = base if worker_id == "master" else base.parent
    (folder / "template").mkdir(exist_ok=True)
    with locked(folder):
        Store.at(f"sqlite:///{folder}/template/mlflow.db").create()
    return folder / "template" / "mlflow.db"


@pytest.fixture(scope="session")
def s3_endpoint(tmp_path_factory):
    with servers.s3_server(tmp_path_factory.mktemp("s3")) as url:
        yield url


@pytest.fixture(scope="session")
def server_url(tmp_path_factory, empty_database):
    folder = tmp_path_factory.mktemp("server")
    shutil.copy(empty_database, folder)
    with servers.mlflow_server(folder) as url:
        yield url


@pytest.fixture(scope="session")
def team(tmp_path_factory):
    """A shared server with authentication. Each test makes its own users, and names its own models."""
    from tests.support.team import team_server

    with team_server(tmp_path_factory.mktemp("team")) as started:
        yield started


@pytest.fixture
def bucket(s3_endpoint, monkeypatch):
    """The name of a new, empty bucket. `modelops.storage.s3.location.s3_client()` reaches it."""
    monkeypatch.setenv("MLFLOW_S3_ENDPOINT_URL", s3_endpoint)
    name = f"bucket-{uuid.uuid4().hex[:12]}"
    s3_client().create_bucket(Bucket=name)
    return name


@pytest.fixture(scope="session")
def _store_folder(tmp_path_factory):
    """MLflow opens a database once for each path, and that is slow, so one process's tests all use the same path."""
    return tmp_path_factory.mktemp("store")


@pytest.fixture
def store(_store_folder, empty_database, monkeypatch):
    """An empty embedded store, outside the test's own folder."""
    copy_store(empty_database.parent, _store_folder)
    shutil.rmtree(_store_folder / "mlruns", ignore_errors=True)  # MLflow's first experiment logs beside the template
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri := f"sqlite:///{_store_folder}/mlflow.db")
    return Registry(uri, "jasper")


def copy_store(source, target):
    """The database is written in place, since MLflow may have it open."""
    shutil.rmtree(target / "mlruns", ignore_errors=True)
    if (source / "mlruns").exists():
        shutil.copytree(source / "mlruns", target / "mlruns")
    with closing(sqlite3.connect(source / "mlflow.db")) as old, closing(sqlite3.connect(target / "mlflow.db")) as new:
        old.backup(new)


@pytest.fixture(scope="session")
def _prepared():
    return {}


@pytest.fixture
def store_after(store, _store_folder, _prepared, tmp_path_factory):
    """Gives the store as some commands leave it. They run once in each process, and later tests get a copy."""

    def prepare(*commands):
        if commands in _prepared:
            copy_store(_prepared[commands], _store_folder)
        else:
            for command in commands:
                ok(*command)
            copy_store(_store_folder, _prepared.setdefault(commands, tmp_path_factory.mktemp("prepared")))
        return store

    return prepare


@pytest.fixture
def s3_store(store, bucket):
    """An embedded store that keeps its artifacts on S3."""
    store.client.create_experiment("modelops", f"s3://{bucket}/artifacts")
    return store


@pytest.fixture
def server(server_url, monkeypatch):
    """A shared `mlflow server` with proxied artifacts, and an experiment for this test alone."""
    name = f"model-{uuid.uuid4().hex[:8]}"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server_url)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", name)
    return Registry(server_url, name)


@pytest.fixture(params=["store", "s3_store", "server"])
def any_store(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def jasper_files(tmp_path_factory):
    """A folder with `jasper.pt` and `jasper.toml`, which tests share and must not change."""
    import torch

    from examples import make_jasper

    folder = tmp_path_factory.mktemp("jasper")
    torch.save(make_jasper.checkpoint(), folder / "jasper.pt")
    (folder / "jasper.toml").write_text(make_jasper.config())
    return folder


@pytest.fixture
def jasper_v1(jasper_files, tmp_path):
    """The path of a small v1 checkpoint in the test's folder. Its config is beside it, as `jasper.toml`."""
    shutil.copytree(jasper_files, tmp_path, dirs_exist_ok=True)
    return tmp_path / "jasper.pt"


@pytest.fixture
def imported(store_after, jasper_files):
    """A store with jasper@v1, imported with its config."""
    return store_after(
        ("import", jasper_files / "jasper.pt", "--name", "jasper", "--with", jasper_files / "jasper.toml")
    )
