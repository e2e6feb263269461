"""Exports as MLflow runs, seen through MLflow's own client."""

import shutil
import threading
from pathlib import Path

import pytest

from modelops.operations.export_features import export_features
from modelops.operations.export_poses import export_poses
from modelops.storage.s3.client import s3_client
from modelops.storage.s3.location import S3Location
from tests.exports.trees import edit, manifest, run_tree, tree, with_flags
from tests.support.command_line import fails, ok


def test_a_run_holds_the_same_tree_as_a_folder_and_is_reused(any_store, export):
    first = ok(*export)
    ok(*export, "--output", "out")
    assert first["status"] == "created"
    assert run_tree(any_store, first["run_id"]) == tree("out")
    assert ok(*export) == first | {"status": "reused"}
    (run,) = any_store.runs()
    assert (run.info.status, run.data.metrics) == ("FINISHED", first["metrics"])
    assert {key: str(value).lower() for key, value in manifest()["settings"].items()}.items() <= run.data.params.items()
    datasets = any_store.client.get_run(run.info.run_id).inputs.dataset_inputs
    assert sorted(item.dataset.name for item in datasets) == sorted(item["name"] for item in manifest()["inputs"])
    assert any_store.versions() == []


def test_other_settings_or_force_make_another_run(store, poses):
    runs = [ok(*poses, *flags)["run_id"] for flags in ([], ["--pck-threshold", 0.2], ["--force"], [])]
    assert len(set(runs)) == 3 and runs[0] == runs[3]


def test_bad_input_creates_no_store(features):
    assert "--pad-frames 2" in fails(2, *with_flags(features, "--pad-frames", 2))
    assert not Path("mlflow.db").exists()


def test_the_run_and_the_models_page_link_to_each_other(store, poses):
    ok("import", "outputs.pt", "--name", "signer", "--alias", "champion")
    untied, tied = ok(*poses), ok(*poses, "--model", "signer@champion")
    assert tied["model"] == "signer@v1" and tied["run_id"] != untied["run_id"]
    assert ok(*poses, "--model", "signer@v1")["status"] == "reused"
    page = store.client.get_model_version("signer", "1").description
    assert f"/runs/{tied['run_id']}" in page and untied["run_id"] not in page
    run = store.client.get_run(tied["run_id"])
    assert "(#/models/signer/versions/1)" in run.data.tags["mlflow.note.content"]
    assert run.data.tags["modelops.parent"] == "signer@v1" and len(run.inputs.model_inputs) == 1
    assert store.versions("signer") == [1]
    assert "no version 2" in fails(2, *poses, "--model", "signer@v2")
    assert "registry version" in fails(2, *poses, "--model", "outputs.pt")


def test_a_versions_own_files_are_exported_for_it_and_held_to_their_hashes(store, features, poses, jasper_v1):
    edit("conf/ctc_config.yaml", "data/units", "units")
    for path in map(Path, ("conf/ctc_config.yaml", "data/dev/fbank.scp")):
        path.write_text(path.read_text().replace("data/dev/", ""))
    given = ["outputs.pt", "conf/ctc_config.yaml", "data/units", *Path("data/dev").iterdir()]
    ok("import", jasper_v1, "--name", "lstm", *(part for path in given for part in ("--with", path)))
    assert export_features("lstm@v1", file="ctc_config.yaml", batchsize=5).model == "lstm@v1"
    assert "pick one with --file" in fails(2, "export", "poses", "lstm@v1")
    assert export_poses("lstm@v1", file="outputs.pt").metrics["chunks"] == 2
    assert store.client.get_model_version("lstm", "1").description.count(" export ") == 2
    (stored,) = Path(store.uri.removeprefix("sqlite:///")).parent.rglob("data/units")
    stored.write_text("changed")
    assert "lstm@v1 is corrupt: file data/units differs" in fails(3, *with_flags(features, "--conf", "lstm@v1"))


def test_inputs_on_s3_give_the_same_files_and_a_rerun_reads_no_archive(features, poses, bucket, monkeypatch):
    for path, content in tree(".").items():
        s3_client().put_object(Bucket=bucket, Key=f"recipe/{path}", Body=content)
    root = f"s3://{bucket}/recipe"
    remote = with_flags(features, "--conf", f"{root}/conf/ctc_config.yaml", "--root", root, "--output", "remote")
    ok(*remote), ok(*features, "--output", "local")
    ok("export", "poses", f"{root}/outputs.pt", "--output", "remote-poses"), ok(*poses, "--output", "local-poses")
    for suffix in ("", "-poses"):
        assert manifest(f"remote{suffix}")["files"] == manifest(f"local{suffix}")["files"]
    fetched, get_object = [], s3_client().get_object
    monkeypatch.setattr(s3_client(), "get_object", lambda **params: fetched.append(params) or get_object(**params))
    assert ok(*remote)["status"] == "reused"
    assert fetched and not [params for params in fetched if params["Key"].endswith(".ark")]


@pytest.mark.parametrize("kind", ["store", "server"])
def test_inputs_may_be_a_runs_artifacts(request, kind, features, poses):
    registry = request.getfixturevalue(kind)
    ok(*features, "--output", "local")
    run_id = registry.client.create_run("0").info.run_id
    registry.client.log_artifacts(run_id, ".", "recipe")
    shutil.rmtree("data")
    root = f"runs:/{run_id}/recipe"
    ok(*with_flags(features, "--conf", f"{root}/conf/ctc_config.yaml", "--root", root, "--output", "out"))
    assert tree("out/batches") == tree("local/batches")
    assert ok("export", "poses", f"{root}/outputs.pt", "--output", "poses")["metrics"]["chunks"] == 2


def test_small_files_upload_several_at_a_time(s3_store, poses, monkeypatch):
    together, create = threading.Barrier(6, timeout=60), S3Location.create

    def create_together(location, size):
        together.wait()
        return create(location, size)

    monkeypatch.setattr(S3Location, "create", create_together)
    assert len(run_tree(s3_store, ok(*poses)["run_id"])) == 6


def test_a_run_whose_files_are_gone_is_not_reused(store, poses):
    run = store.client.get_run(ok(*poses)["run_id"])
    shutil.rmtree(run.info.artifact_uri.removeprefix("file://"))
    assert "--force" in fails(3, *poses)
