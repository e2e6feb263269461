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


@pytest.fixture
def released(tmp_path):
    """The store, queue and inputs that release 1 left, in the test's folder as if they had been made there."""
    with tarfile.open(FROZEN / "store.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    with closing(sqlite3.connect("mlflow.db")) as database, database:
        for table, column in _PLACES.items():
            database.execute(f"UPDATE {table} SET {column} = replace({column}, ?, ?)", (_MADE_IN, str(tmp_path)))
    return Registry(f"sqlite:///{tmp_path}/mlflow.db", "jasper")
