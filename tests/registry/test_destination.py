"""The model and the experiment that a job writes to."""

import shutil
import sqlite3
from contextlib import closing

import pytest

from modelops.registry.client.store import Store
from modelops.registry.pages import markdown as md
from modelops.registry.publish import drafts
from tests.support.command_line import fails, ok


def test_a_prompts_name_is_refused_before_any_work(imported, jasper_v1):
    imported.client.create_prompt("greeting")
    imported.client.create_prompt_version("greeting", "Hello, {{name}}")

    assert "name of a prompt" in fails(2, "import", jasper_v1, "--name", "greeting")
    assert "name of a prompt" in fails(2, "transform", "--model", "jasper@v1", "--name", "greeting")
    assert len(imported.runs()) == 1
    assert imported.client.get_prompt_version("greeting", 1).template == "Hello, {{name}}"


def test_a_prompt_that_takes_the_name_during_the_work_gets_no_version(store, jasper_v1, monkeypatch):
    create_model = drafts.create_model

    def after_a_prompt(own_store, name):
        store.client.create_prompt(name)
        create_model(own_store, name)

    monkeypatch.setattr(drafts, "create_model", after_a_prompt)

    assert "name of a prompt" in fails(2, "import", jasper_v1, "--name", "greeting")
    assert store.versions("greeting") == []
    assert not store.client.search_logged_models([Store.at().experiment_id])


def test_a_name_that_the_store_takes_for_another_is_refused(empty_database, jasper_v1, monkeypatch):
    shutil.copy(empty_database, "mlflow.db")
    with closing(sqlite3.connect("mlflow.db")) as database:  # as MySQL compares names
        database.executescript("""
            PRAGMA writable_schema = ON;
            UPDATE sqlite_master SET sql = replace(sql, 'name VARCHAR(256)', 'name VARCHAR(256) COLLATE NOCASE')
            WHERE type = 'table' AND name IN ('registered_models', 'model_versions');
        """)
    ok("import", jasper_v1, "--name", "jasper")

    assert "write 'jasper'" in fails(2, "import", jasper_v1, "--name", "Jasper")
    assert ok("status")["versions"] == 1


@pytest.mark.parametrize(("name", "cause"), [("..jasper", "two dots"), (" jasper", "space"), ("\u00a0jasper", "space")])
def test_a_name_that_mlflow_or_a_ref_cannot_hold_is_bad_input(jasper_v1, name, cause):
    assert cause in fails(2, "import", jasper_v1, "--name", name)


def test_runs_go_to_the_experiment_whose_id_is_set(store, jasper_v1, tmp_path, monkeypatch):
    chosen = store.client.create_experiment("speech", (tmp_path / "speech").as_uri())
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", chosen)

    assert store.client.get_run(ok("import", jasper_v1, "--name", "jasper")["run_id"]).info.experiment_id == chosen

    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", "99")
    assert "MLFLOW_EXPERIMENT_ID is 99" in fails(4, "import", jasper_v1, "--name", "other")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///another.db")
    assert Store.at(store.uri).experiment.name == "modelops"
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "speech")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store.uri)
    assert Store.at().experiment_id == chosen


def test_finding_each_versions_files_does_not_load_the_whole_model_each_time(store, jasper_v1, monkeypatch):
    from mlflow.store.model_registry.sqlalchemy_store import SqlAlchemyStore

    store.client.create_registered_model("jasper")
    for _ in range(3):
        store.client.create_model_version("jasper", str(jasper_v1))
    monkeypatch.setattr(SqlAlchemyStore, "get_registered_model", lambda *args: pytest.fail("it loaded the model"))

    assert len(ok("status")["behind"]) == 3


def test_in_a_workspace_links_name_it_and_pictures_become_links(monkeypatch):
    monkeypatch.setenv("MLFLOW_WORKSPACE", "team-a")

    assert md.version_url("jasper", 1) == "#/models/jasper/versions/1?workspace=team-a"
    assert md.image("Ancestry", "7", "abc", "ancestry.svg") == (
        "[Ancestry](#/experiments/7/runs/abc/artifacts/ancestry.svg?workflowType=machine_learning&workspace=team-a)"
    )
