"""Any file name survives MLflow."""

import os
from pathlib import Path

import mlflow
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from mlflow.utils.uri import validate_path_is_safe

from modelops.registry.client.store import Store
from modelops.storage.names import original_path, stored_path
from tests.exports.trees import tree
from tests.support.command_line import fails, ok

NAMES = [
    "a?b",
    "a%20b",
    "a b",
    "100%",
    "模型 é",
    "Run:1",
    " lead",
    "end;",
    "tab\t",
    "a_x0023_b",
    "a+b&c",
    "caf\udce9",
]
PIECES = st.sampled_from([*"#?%:\\ ;_\t\n.aA/é", "%20", "%2F", "x0023", "_x0023_", "file:", "\udce9"])


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(PIECES, min_size=1, max_size=8).map("".join))
def test_stored_name_passes_mlflow_unchanged_and_leads_back(path):
    stored = stored_path(path)
    assert original_path(stored) == path
    for name in set(stored.split("/")) - {".."}:
        assert validate_path_is_safe(name) == name
    assert stored.split("/") == [stored_path(name) for name in path.split("/")]


def download(registry, version):
    uri = registry.client.get_model_version_download_uri(registry.name, str(version))
    return mlflow.artifacts.download_artifacts(uri, dst_path=f"download-{version}", tracking_uri=registry.uri)


def test_checkpoint_and_sidecars_come_back_as_they_were_and_mlflow_loads_them(server, jasper_v1):
    Path("in").mkdir()
    jasper_v1.rename("in/run#1.pt"), Path("jasper.toml").rename("in/run#1.toml")
    for name in NAMES:
        Path("in", name).write_text(ascii(name))
    sidecars = [f"--with=in/{name}" for name in ("run#1.toml", *NAMES)]
    ok("import", "in/run#1.pt", "--name", server.name, *sidecars)
    ok("pull", f"{server.name}@v1", "--output", "out")
    assert tree("out") == tree("in")

    digest = ok("transform", "--model", f"{server.name}@v1")["digest"]
    assert ok("verify", f"{server.name}@v2")["ok"]
    folder = download(server, 2)
    model = mlflow.pyfunc.load_model(folder)
    assert model.metadata.flavors["python_function"]["data"] == "data/run_x0023_1.pt"
    assert ok("transform", "--model", folder, "--output", "again.pt")["digest"] == digest


def test_model_of_another_flavour_finds_its_own_files(store):
    Path("model/data#1").mkdir(parents=True)
    Path("model/code").mkdir()
    torch.save({"w": torch.full([2], 3.0)}, "model/data#1/what?.pt")
    Path("model/code/odd_names.py").write_text(
        "import torch, types\n"
        "def _load_pyfunc(path):\n"
        "    return types.SimpleNamespace(predict=lambda x: torch.load(path)['w'].numpy() * x)\n"
    )
    Path("model/MLmodel").write_text(
        "flavors:\n  python_function: {loader_module: odd_names, code: code, data: 'data#1/what?.pt'}\n"
    )
    ok("import", "model", "--name", store.name)
    ok("transform", "--model", f"{store.name}@v1", "--apply", "cast", "--dtype", "float16")
    for version in (1, 2):
        assert ok("verify", f"{store.name}@v{version}", "--replay")["ok"]
        ok("pull", f"{store.name}@v{version}", "--output", f"out-{version}")
        for folder in (f"out-{version}", download(store, version)):
            assert mlflow.pyfunc.load_model(folder).predict(np.ones(2)).tolist() == [3, 3]
    assert Path("out-1/MLmodel").read_text() == Path("model/MLmodel").read_text()
    assert Path("out-2/data#1/what?.pt").is_file()


def test_version_that_was_stored_without_escapes_is_still_read(store, jasper_v1, monkeypatch):
    jasper_v1.rename("run#1.pt"), Path("a_x0023_b").write_text("notes")
    with monkeypatch.context() as as_release_1:
        for module in ("storage.names", "formats.containers.mlmodel"):
            as_release_1.setattr(f"modelops.{module}.stored_path", lambda path: path)
        as_release_1.setattr("modelops.storage.names.original_path", lambda path: path)
        ok("import", "run#1.pt", "--name", "jasper", "--with", "a_x0023_b")
    assert ok("verify", "jasper@v1")["ok"]
    ok("pull", "jasper@v1", "--output", "out")
    assert sorted(os.listdir("out")) == ["a_x0023_b", "run#1.pt"]


@pytest.mark.parametrize("name", ["run#1.pt", "run?1.pt"])
def test_ref_to_a_runs_file_is_not_cut_short(store, jasper_v1, name):
    run_id = store.client.create_run(Store.at().experiment_id).info.run_id
    torch.save({"other": torch.ones(1)}, "run"), store.client.log_artifact(run_id, "run")
    assert "does not exist" in fails(2, "inspect", f"runs:/{run_id}/{name}")
    store.client.log_artifact(run_id, str(jasper_v1.rename(name)))
    assert ok("inspect", f"runs:/{run_id}/{name}")["layout"] == "jasper:v1"
