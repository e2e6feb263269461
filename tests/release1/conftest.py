import json
import sqlite3
import tarfile
from contextlib import closing

import pytest

from tests.conftest import Registry
from tests.support.cases import DATA

FROZEN = DATA / "release1"
_MADE_IN = "/srv/models"
_PLACES = {
    "experiments": "artifact_location",
    "runs": "artifact_uri",
    "logged_models": "artifact_location",
    "model_versions": "storage_location",
}


def frozen(name):
    return json.loads((FROZEN / f"{name}.json").read_text())


def restore(archive_name, made_in, folder):
    """Unpack a frozen store into the current `folder`, as if it had been made there."""
    with tarfile.open(FROZEN / archive_name) as archive:
        archive.extractall(folder, filter="data")
    with closing(sqlite3.connect("mlflow.db")) as database, database:
        for table, column in _PLACES.items():
            database.execute(f"UPDATE {table} SET {column} = replace({column}, ?, ?)", (made_in, str(folder)))


@pytest.fixture
def released(tmp_path):
    """The store, queue and inputs that release 1 left, in the test's folder as if they had been made there."""
    restore("store.tar.xz", _MADE_IN, tmp_path)
    return Registry(f"sqlite:///{tmp_path}/mlflow.db", "jasper")
