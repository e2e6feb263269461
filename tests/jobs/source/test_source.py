"""Every kind of ref, and versions that other people registered."""

import shutil
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch

from modelops.registry.client.store import Store
from modelops.storage.s3.client import s3_client
from modelops.tensors.data import Data
from tests.support.command_line import fails, ok


@pytest.fixture
def digest(jasper_v1):
    """What converting the checkpoint must give, from wherever it is read."""
    result = ok("transform", "--model", jasper_v1, "--output", "expected/v2.pt")
    shutil.rmtree("expected")
    return result["digest"]


def register(registry, source, run_id=None):
    registry.client.create_registered_model(registry.name)
    registry.client.create_model_version(registry.name, source, run_id=run_id, description="Trained by the *team*.")


def run_with(registry, *files):
    run_id = registry.client.create_run(Store.at(registry.uri).experiment_id).info.run_id
    for file in files:
        registry.client.log_artifact(run_id, str(file), "ck")
    return run_id


@pytest.mark.parametrize("path", ["ck/jasper.pt", "ck"], ids=["bare file", "bare folder"])
def test_bare_artifact_works_as_a_version_and_as_a_ref(any_store, jasper_v1, digest, path):
    run_id = run_with(any_store, jasper_v1)
    register(any_store, f"runs:/{run_id}/{path}", run_id)
    assert ok("transform", "--model", f"models:/{any_store.name}/1")["digest"] == digest
    assert ok("transform", "--model", f"{any_store.name}@v1")["status"] == "reused"
    assert ok("transform", "--model", f"runs:/{run_id}/{path}", "--output", "v2.pt")["digest"] == digest
    assert any_store.client.get_model_version(any_store.name, "1").description.startswith("Trained by the *team*.\n")
    assert "does not exist" in fails(2, "inspect", f"runs:/{run_id}/ck/absent.pt")


def test_logged_state_dict_and_pyfunc_artifacts_are_found(store, jasper_v1, digest):
    import mlflow

    class Wrapper(mlflow.pyfunc.PythonModel):
        def predict(self, context, model_input: list[str], params=None):
            return model_input

    with mlflow.start_run(experiment_id=Store.at(store.uri).experiment_id) as run:
        mlflow.pytorch.log_state_dict(torch.load(jasper_v1), "weights")
        mlflow.pyfunc.log_model(name="m", python_model=Wrapper(), artifacts={"c": str(jasper_v1)}, pip_requirements=[])
    register(store, f"runs:/{run.info.run_id}/m", run.info.run_id)

    assert ok("transform", "--model", f"runs:/{run.info.run_id}/weights", "--name", "other")["digest"] == digest
    result = ok("transform", "--model", "jasper@v1")
    assert result["digest"] == digest
    assert any("python_function" in text for text in result["warnings"])


def test_folder_with_several_checkpoints_lists_them(store, jasper_v1, digest):
    Path("old").mkdir()
    Path("jasper.toml").unlink()
    torch.save({"w": torch.ones(1)}, "old/first.CKPT")
    message = fails(2, "transform", "--model", ".", "--name", "jasper")
    assert all(text in message for text in ("jasper.pt", "old/first.CKPT", "--file"))
    assert "did you mean 'jasper.pt'" in fails(2, "inspect", ".", "--file", "jaspr.pt")
    assert ok("inspect", ".", "--file", "first.CKPT")["layout"] == "unknown"
    assert ok("transform", "--model", ".", "--file", "jasper.pt", "--name", "jasper")["digest"] == digest


def test_s3_object_is_known_by_its_etag_until_it_is_replaced(store, bucket, jasper_v1, digest, monkeypatch):
    s3_client().upload_file(jasper_v1, bucket, "team/run 1/jasper.pt")
    commands = [
        ("transform", "--model", f"s3://{bucket}/team/run 1/jasper.pt", "--name", "jasper"),
        ("transform", "--model", f"s3://{bucket}/team/", "--name", "from-folder"),
        ("import", f"s3://{bucket}/team/run 1/jasper.pt", "--name", "original"),
    ]
    assert [ok(*command)["digest"] for command in commands][:2] == [digest, digest]
    assert store.client.get_model_version("jasper", "1").tags["modelops.parent"] == commands[0][2]

    with monkeypatch.context() as patch:
        patch.setattr(Data, "chunks", lambda self: pytest.fail("a tensor was read"))
        patch.setattr("modelops.storage.files.sha256_of", lambda *args: pytest.fail("the file was hashed"))
        assert [ok(*command)["status"] for command in commands] == ["reused"] * 3

    torch.save({**torch.load(jasper_v1), "epoch": 13}, jasper_v1)
    s3_client().upload_file(jasper_v1, bucket, "team/run 1/jasper.pt")
    assert [ok(*command)["version"] for command in commands] == [2, 2, 2]
    assert "does not exist" in fails(2, "inspect", f"s3://{bucket}/absent.pt")


def test_signed_url_is_read_in_ranges_and_its_signature_is_stored_nowhere(
    store, bucket, jasper_v1, digest, monkeypatch
):
    s3_client().upload_file(jasper_v1, bucket, "jasper.pt")
    urls = [
        s3_client().generate_presigned_url("get_object", {"Bucket": bucket, "Key": "jasper.pt"}, n) for n in (60, 99)
    ]
    monkeypatch.setattr("sys.argv", ["modelops", "transform", "--model", urls[0]])

    results = [ok("transform", "--model", url, "--name", "jasper") for url in urls]
    results.append(ok("import", urls[0], "--name", "original"))

    assert [result["status"] for result in results] == ["created", "reused", "created"]
    assert results[0]["digest"] == digest
    stored = [path for path in Path(store.uri.removeprefix("sqlite:///")).parent.rglob("*") if path.is_file()]
    assert not [path for path in stored if b"Signature=" in path.read_bytes()]
    assert "Signature" not in str(results) + fails(4, "inspect", urls[0].replace("http://", "https://"))


def test_url_without_ranges_is_downloaded_and_its_password_is_not_recorded(store, jasper_v1, digest, tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as web:
        threading.Thread(target=web.serve_forever, daemon=True).start()
        host = f"127.0.0.1:{web.server_port}"
        try:
            assert (
                ok("transform", "--model", f"http://me:hunter2@{host}/jasper.pt", "--name", "jasper")["digest"]
                == digest
            )
            assert "404" in fails(2, "inspect", f"http://{host}/absent.pt")
            assert "HTML" in fails(2, "inspect", f"http://{host}/")
        finally:
            web.shutdown()
    assert store.client.get_model_version("jasper", "1").tags["modelops.parent"] == f"http://{host}/jasper.pt"


def test_copied_version_is_a_source_of_its_own(store, jasper_v1, digest):
    ok("import", jasper_v1, "--name", "jasper")
    store.client.copy_model_version("models:/jasper/1", "copy")
    result = ok("transform", "--model", "copy@v1")
    assert (result["name"], result["version"], result["digest"]) == ("copy", 2, digest)
    assert [item["ref"] for item in ok("lineage", "copy@v2")["ancestors"]] == [
        "copy@v1",
        "jasper@v1",
        jasper_v1.as_uri(),
    ]
    assert [item["ref"] for item in ok("lineage", "jasper@v1")["descendants"]] == ["copy@v1", "copy@v2"]


@pytest.mark.parametrize("name", ['it\'s "x" 100%', "a@b #1?", "модель.v1", "<BLANK>", "__init__"])
def test_awkward_names_stay_names(store, jasper_v1, name):
    ok("import", jasper_v1, "--name", name)
    assert [ok("transform", "--model", f"{name}@v1")["status"] for _ in range(2)] == ["created", "reused"]
    assert ok("lineage", f"{name}@latest")["ancestors"][0]["ref"] == f"{name}@v1"
    assert ok("verify", f"{name}@v2", "--replay")["ok"]
