import json
import shutil
from pathlib import Path

import pytest
import torch

import modelops
from modelops.tensors.data import Data
from tests.support.checkpoints import assert_same, flip_bit, stored_file
from tests.support.command_line import cli, fails, ok

TO_V2 = ("transform", "--model", "jasper@v1", "--to", "v2")


def test_version_has_its_tags_metrics_report_and_lineage_on_every_store(any_store, jasper_v1):
    name, client = any_store.name, any_store.client
    ok("import", jasper_v1, "--name", name)
    for _ in range(2):
        ok("import", jasper_v1, "--name", name, "--force")

    result = ok("transform", "--model", f"{name}@v1", "--to", "v2", "--alias", "candidate")

    assert (result["status"], result["name"], result["version"], result["layout"]) == ("created", name, 4, "jasper:v2")
    version = client.get_model_version_by_alias(name, "candidate")
    assert (int(version.version), version.run_id) == (4, result["run_id"])
    assert version.tags["modelops.parent"] == f"{name}@v1"
    assert (version.tags["modelops.layout"], version.tags["modelops.digest"]) == ("jasper:v2", result["digest"])
    run = client.get_run(result["run_id"])
    logged = client.get_logged_model(run.outputs.model_outputs[0].model_id)
    assert (logged.status, logged.artifact_location) == ("READY", version.source)
    assert [int(item["version"]) for item in json.loads(logged.tags["mlflow.modelVersions"])] == [4]
    assert run.info.status == "FINISHED"
    assert run.data.metrics == result["metrics"]
    counts = [result["metrics"][f"tensors.{action}"] for action in ("kept", "renamed", "changed", "dropped", "added")]
    assert counts == [87, 112, 0, 4, 0]
    lineage = json.loads(any_store.artifact(run.info.run_id, "lineage.json"))
    assert (lineage["format"], lineage["job"]) == (2, version.tags["modelops.job"])
    assert lineage["steps"] == [{"step": "jasper-v1-to-v2", "revision": 3, "params": {"init_ema": True}}]
    assert b"encoder.layers" in any_store.artifact(run.info.run_id, "report.md")
    assert "/versions/4)" in client.get_model_version(name, "1").description

    pulled = torch.load(ok("pull", f"{name}@candidate", "--output", "out")["checkpoint"], weights_only=True)
    assert_same(pulled["optimizer"], torch.load(jasper_v1)["optimizer"])
    assert ok("transform", "--model", f"{name}@v1", "--to", "v2")["status"] == "reused"
    assert any_store.versions() == [1, 2, 3, 4]
    assert not Path("mlflow.db").exists()


def test_headline_gives_both_meanings_of_v(imported, jasper_v1):
    ok("import", jasper_v1, "--name", "jasper")
    assert cli(*TO_V2).stdout.startswith("created: jasper@v1 (jasper:v1) -> jasper@v3 (jasper:v2)\n")


def test_rerun_reads_no_tensor_and_makes_no_run(imported, monkeypatch):
    first = ok(*TO_V2)
    monkeypatch.setattr(Data, "chunks", lambda self: pytest.fail("a tensor was read"))
    again = ok("transform", "--model", "jasper@v1")
    assert again["status"] == "reused"
    assert [again[key] for key in ("version", "run_id", "digest", "metrics")] == [
        first[key] for key in ("version", "run_id", "digest", "metrics")
    ]
    assert len(imported.runs()) == 2


def test_rerun_of_a_general_step_does_not_open_the_file(store, monkeypatch):
    torch.save({"fc.weight": torch.ones(2)}, "other.pt")
    ok("import", "other.pt", "--name", "other")
    command = ("transform", "--model", "other@v1", "--apply", "cast", "--dtype", "float16")
    ok(*command)
    monkeypatch.setattr(
        "modelops.formats.containers.container.read_file", lambda *args: pytest.fail("the file was opened")
    )
    assert ok(*command)["status"] == "reused"


@pytest.mark.parametrize(
    "change", [["--force"], ["--no-init-ema"], ["--set", "jasper-v1-to-v2.init_ema=false"], ["--with", "notes.txt"]]
)
def test_a_different_job_is_not_reused(imported, change):
    Path("notes.txt").write_text("trained on tones")
    ok(*TO_V2)
    assert ok(*TO_V2, *change)["version"] == 3
    assert ok(*TO_V2)["version"] == 2


def test_another_name_gets_its_own_version(imported):
    ok(*TO_V2)
    result = ok(*TO_V2, "--name", "jasper-next")
    assert (result["status"], result["name"], result["version"]) == ("created", "jasper-next", 1)


def test_alias_as_source_is_pinned(imported):
    imported.client.set_registered_model_alias("jasper", "champion", "1")
    result = ok("transform", "--model", "jasper@champion")
    assert imported.client.get_model_version("jasper", "2").tags["modelops.parent"] == result["source"] == "jasper@v1"


def test_newest_layout_is_unchanged_and_still_takes_the_alias(imported):
    created = ok(*TO_V2)
    result = ok("transform", "--model", "jasper@latest", "--to", "V2", "--alias", "ready")
    assert (result["status"], result["version"], result["digest"]) == ("unchanged", 2, created["digest"])
    assert imported.client.get_registered_model("jasper").aliases == {"ready": 2}
    assert imported.versions() == [1, 2]


def test_dry_run_shows_the_ledger_and_writes_nothing(imported, tmp_path):
    files = set(Path(imported.uri.removeprefix("sqlite:///")).parent.rglob("*"))
    result = ok(*TO_V2, "--dry-run", "--alias", "x")
    assert (result["status"], result["version"], result["run_id"], result["digest"]) == ("planned", None, None, None)
    assert result["metrics"]["tensors.renamed"] == 112
    assert {check["outcome"] for check in result["checks"]} == {"passed"}
    assert set(Path(imported.uri.removeprefix("sqlite:///")).parent.rglob("*")) == files
    assert (len(imported.runs()), imported.client.get_registered_model("jasper").aliases) == (1, {})


def test_failed_check_leaves_a_failed_run_with_a_report_and_no_version(store, jasper_v1):
    checkpoint = torch.load(jasper_v1)
    del checkpoint["state_dict"]["jasper_encoder.encoder.1.conv.1.running_var"]
    torch.save(checkpoint, jasper_v1)
    ok("import", jasper_v1, "--name", "jasper")

    assert "encoder.layers.1.conv.1.running_var is missing" in fails(3, *TO_V2, "--alias", "candidate")

    run = store.runs()[-1]
    assert (run.info.status, store.versions()) == ("FAILED", [1])
    assert b"is missing" in store.artifact(run.info.run_id, "report.md")
    assert len(store.client.search_logged_models([run.info.experiment_id])) == 1


@pytest.mark.parametrize("entry", ["data/0", "data/9", "data.pkl"], ids=["dropped tensor", "kept tensor", "structure"])
def test_flipped_bit_in_the_source_makes_no_version(imported, entry):
    flip_bit(stored_file(imported, 1), entry)
    assert "CRC" in fails(3, *TO_V2)
    assert imported.versions() == [1]


def test_source_that_was_saved_again_with_other_values_fails_its_digest(imported):
    path = stored_file(imported, 1)
    checkpoint = torch.load(path)
    checkpoint["state_dict"]["jasper_decoder.decoder_layers.0.bias"][0] += 1
    torch.save(checkpoint, path)
    assert "decoder_layers.0.bias differs" in fails(3, *TO_V2)
    assert imported.versions() == [1]


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["--model", "jaspr@v1"], "did you mean 'jasper'"),
        (["--model", "jasper@v9"], "its versions are v1"),
        (["--model", "jasper@champion"], "no alias 'champion'"),
        (["--model", "jasper@1"], "jasper@v1"),
        (["--model", "jasper@v1", "--to", "v3"], "v2 (jasper:v2)"),
        (["--model", "jasper@v1", "--alias", "v2"], "reserves"),
        (["--model", "jasper@v1", "--name", "a/b"], "cannot be a model's name"),
        (["--model", "jasper@v1", "--no-init-emma"], "did you mean '--init-ema'"),
        (["--model", "jasper@v1", "--apply", "cast", "--apply", "cast"], "--dtype is required. see its flags"),
        (["--model", "jasper@v1", "--init-ema", "perhaps"], "valid boolean"),
        (["--model", "jasper@v1", "--drop", "1"], "spk-embed, which will not run"),
        (["--model", "jasper@v1", "--apply", "spk-embed", "--drop", "1"], "is jasper:v1"),
        (["--model", "jasper@v1", "--with", "absent.yaml"], "does not exist"),
        (["--model", "jasper@v1", "--output", "x.pt", "--alias", "a"], "cannot go with it"),
        (["--model", "jasper@v1", "--require", "wer"], "not a requirement"),
        (["--model", "jasper.pt"], "--name NAME"),
        (["--model", "jasper"], "a registry version is written NAME@v1"),
        (["--model", "ftp://127.0.0.1/x.pt", "--name", "x"], "cannot read"),
        (["jasper@v1"], "--model"),
    ],
)
def test_bad_usage_is_explained_and_makes_nothing(imported, jasper_v1, arguments, expected):
    assert expected in fails(2, "transform", *arguments)
    assert len(imported.runs()) == 1


def test_other_family_cannot_be_converted(store):
    torch.save({"state_dict": {"fc.weight": torch.ones(2)}}, "other.pt")
    ok("import", "other.pt", "--name", "jasper")
    assert "not a checkpoint of a known family" in fails(2, *TO_V2)


def test_python_api_gives_typed_results_and_leaves_mlflow_settings_alone(empty_database, jasper_v1):
    import os

    import mlflow

    uri, before = f"sqlite:///{shutil.copy(empty_database, 'other.db')}", mlflow.get_tracking_uri()
    first = modelops.import_checkpoint(jasper_v1, name="jasper", tracking_uri=uri)
    second = modelops.transform(first.ref, to="v2", params={"init_ema": False}, tracking_uri=uri)
    assert isinstance(second, modelops.Result)
    assert (second.status, second.ref, second.steps[0]["params"]) == ("created", "jasper@v2", {"init_ema": False})
    assert (mlflow.get_tracking_uri(), os.environ.get("MLFLOW_TRACKING_URI")) == (before, None)
    assert not Path("mlflow.db").exists()
    with pytest.raises(modelops.InputError, match="no version 7"):
        modelops.transform("jasper@v7", tracking_uri=uri)
