from pathlib import Path

import pytest

from modelops.storage.s3.client import s3_client
from tests.support.command_line import cli
from tests.support.servers import free_port


@pytest.fixture(autouse=True)
def no_idle_endpoint(monkeypatch):
    monkeypatch.delenv("MLFLOW_S3_ENDPOINT_URL")
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")


def doctor(code, *args):
    ran = cli("doctor", *args, "--json", "--debug")
    assert (ran.code, ran.json["ok"]) == (code, code == 0), ran.stdout
    return {check["name"]: check for check in ran.json["checks"]}


def outcomes(checks):
    return [checks[name]["outcome"] for name in ("store", "artifacts", "s3", "webhook")]


def test_an_embedded_store_is_healthy_and_is_left_as_it_was(store):
    checks = doctor(0)

    assert outcomes(checks) == ["passed", "passed", "not run", "not run"]
    assert "modelops ui" in checks["webhook"]["hint"]
    assert store.client.get_experiment_by_name("modelops") is None
    assert not list(Path(store.uri.removeprefix("sqlite:///")).parent.glob("mlruns/*"))


def test_a_store_on_s3_is_healthy_and_keeps_no_probe(s3_store, bucket):
    assert outcomes(doctor(0)) == ["passed", "passed", "passed", "not run"]
    assert s3_client().list_objects_v2(Bucket=bucket)["KeyCount"] == 0


def test_a_server_takes_the_probe_through_its_proxy(server):
    server.client.create_experiment(server.name)

    assert "mlflow-artifacts:" in doctor(0)["artifacts"]["detail"]


def test_a_missing_store_is_a_failure_only_if_it_was_named():
    assert outcomes(doctor(0)) == ["not run"] * 4
    assert outcomes(doctor(4, "--tracking-uri", "sqlite:///absent.db")) == ["failed", *["not run"] * 3]
    assert not list(Path().iterdir())


def test_a_server_that_is_down_is_named():
    checks = doctor(4, "--tracking-uri", f"http://127.0.0.1:{free_port()}")

    assert "that the server is running" in checks["store"]["hint"]


def test_artifacts_that_cannot_be_written_are_named(store, tmp_path):
    Path("a file").touch()
    store.client.create_experiment("modelops", (tmp_path / "a file").as_uri())

    checks = doctor(4)

    assert outcomes(checks)[:2] == ["passed", "failed"]
    assert "permissions" in checks["artifacts"]["hint"]


def test_a_missing_bucket_is_named(s3_store, bucket):
    s3_client().delete_bucket(Bucket=bucket)

    checks = doctor(4)

    assert outcomes(checks)[:3] == ["passed", "failed", "failed"]
    assert bucket in checks["s3"]["detail"]


def test_a_dead_endpoint_that_the_store_does_not_use_is_a_warning(store, monkeypatch):
    monkeypatch.setenv("MLFLOW_S3_ENDPOINT_URL", f"http://127.0.0.1:{free_port()}")

    assert doctor(0)["s3"]["outcome"] == "warning"
