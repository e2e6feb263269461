"""Deleting from storage that only MLflow's own transfer reaches."""

from pathlib import Path

import pytest
from mlflow.exceptions import MlflowException
from mlflow.store.artifact.local_artifact_repo import LocalArtifactRepository

from modelops.base.errors import ModelopsError, PermanentError
from modelops.registry.artifacts.repository import RepositoryLocation
from modelops.registry.client.store import Store


@pytest.fixture
def folder(store, tmp_path):
    Path("artifacts").mkdir()
    return RepositoryLocation(Store.at(), (tmp_path / "artifacts").as_uri())


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        pytest.param(MlflowException("No such file or directory: 'artifacts'"), ModelopsError, id="as Azure Blob"),
        pytest.param(NotImplementedError("no deleting"), PermanentError, id="as Azure Data Lake"),
    ],
)
def test_a_refused_deletion_is_an_error_only_if_something_is_left(folder, error, kind, monkeypatch):
    def refuse(*_):
        raise error

    monkeypatch.setattr(LocalArtifactRepository, "delete_artifacts", refuse)
    folder.remove()
    Path("a").write_bytes(b"a")
    folder.child("data/a").put(Path("a"))
    folder.child("data/absent").remove()
    for place in (folder, folder.child("data"), folder.child("data/a")):
        with pytest.raises(kind):
            place.remove()


def test_an_azure_location_is_named_with_its_container():
    root = "wasbs://models@team.blob.core.windows.net/mlflow"
    assert RepositoryLocation(Store.at(), root).child("a").uri == f"{root}/a"
