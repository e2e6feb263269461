"""A copied or moved SQLite store goes on naming the original's files, and must not harm them."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from modelops.registry.client.store import Store
from modelops.registry.publish import drafts
from modelops.registry.publish.attempts import disown_runs, was_made_here
from modelops.registry.runs import search_runs
from tests.support.command_line import ok


@pytest.fixture
def original(empty_database):
    Path("old").mkdir()
    shutil.copy(empty_database, "old")
    torch.save({"w": torch.ones(2)}, "in.pt")


def import_to(database, name="net"):
    return ok("import", "in.pt", "--name", name, "--tracking-uri", f"sqlite:///{database}")


def import_while_copying(copy, monkeypatch):
    """The copy has the job's run as unfinished, and no version."""
    real = drafts.upload_folder
    with monkeypatch.context() as patch:
        Path(copy).parent.mkdir(exist_ok=True)
        patch.setattr(drafts, "upload_folder", lambda *args: (real(*args), shutil.copy("old/mlflow.db", copy)))
        return import_to("old/mlflow.db")["run_id"]


@pytest.mark.parametrize(
    ("copy", "is_release_1"), [("new/mlflow.db", False), ("old/backup.db", False), ("new/mlflow.db", True)]
)
def test_a_copy_made_in_mid_job_does_not_delete_what_became_the_originals_version(
    original, monkeypatch, copy, is_release_1
):
    run_id = import_while_copying(copy, monkeypatch)
    with Store.at(f"sqlite:///{copy}").client("look") as client:
        if is_release_1:
            client.delete_tag(run_id, "modelops.database")
        assert import_to(copy)["status"] == "created"
        assert client.get_run(run_id).info.status == "KILLED"
    assert ok("verify", "net@v1", "--tracking-uri", "sqlite:///old/mlflow.db")["ok"]


def test_a_copy_that_is_served_leaves_the_runs_that_it_inherited_alone(original, monkeypatch):
    run_id, copy = import_while_copying("new/mlflow.db", monkeypatch), Store.at("sqlite:///new/mlflow.db")
    with copy.client("make it a run that came through a server") as client:
        client.delete_tag(run_id, "modelops.database")

    def is_cleared_by_a_client():
        (run,) = search_runs(copy, "")
        return was_made_here(replace(run, store=Store.at("http://127.0.0.1:9")))

    assert is_cleared_by_a_client()
    disown_runs(copy)
    assert not is_cleared_by_a_client()


@pytest.mark.parametrize("relocate", [shutil.copytree, shutil.move])
def test_writing_to_the_originals_folder_is_announced_and_the_way_out_works(original, relocate, tmp_path, monkeypatch):
    assert import_to("old/mlflow.db")["warnings"] == []
    relocate("old", "new")
    checks = {check["name"]: check for check in ok("doctor", "--tracking-uri", "sqlite:///new/mlflow.db")["checks"]}
    assert checks["artifacts"]["outcome"] == "warning" and "copied or moved" in checks["artifacts"]["detail"]
    (warning,) = import_to("new/mlflow.db", "second")["warnings"]
    assert f"{tmp_path}/old/mlruns" in warning and "MLFLOW_EXPERIMENT_NAME" in warning

    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "here")
    before = len(list(Path("new").rglob("in.pt")))
    assert import_to("new/mlflow.db", "third")["warnings"] == []
    assert len(list(Path("new").rglob("in.pt"))) == before + 1
