"""A pose rule whose references are in a second file."""

import shutil
from pathlib import Path

import pytest
import torch

from modelops.base.errors import InputError
from modelops.registry.client.store import Store
from registry_hooks.jobs import attempt
from registry_hooks.queue import Task
from registry_hooks.rules_file import read_rules
from tests.registry_hooks.support import register, write_rules

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def files(own_folder):
    torch.save({"clip": torch.ones(4, 2, 1)}, "made.pt")
    torch.save({"clip": {"poses_3d": torch.full((4, 2, 1), 3.0)}}, "truth.pt")


def run(version, reference, allowed=""):
    settings = f"{{reference: '{reference}', chunk_frames: 2, preview: false}}"
    rule = f"{{name: poses, model: signs, export: poses, file: made.pt, with: {settings}}}"
    rules = read_rules(write_rules(f"rules: [{rule}]\nallow_sources: [{allowed}]"))
    return attempt(Store.at(), rules, Task.of("poses", version))


def test_the_versions_own_file_comes_before_one_in_the_working_folder(store):
    version = register(store.client, "signs", ["made.pt", "truth.pt"])
    torch.save({"clip": torch.zeros(4, 2, 1)}, "truth.pt")
    assert store.client.get_run(run(version, "truth.pt", ".").run_id).data.metrics["mpjpe"] == 2


def test_any_other_reference_is_held_to_the_read_fence(store, tmp_path, monkeypatch):
    version = register(store.client, "signs", "made.pt")
    Path("results").mkdir()
    store.client.create_experiment("elsewhere", (tmp_path / "results").as_uri())
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "elsewhere")
    among_results = tmp_path / shutil.copy("truth.pt", "results")
    for place in ("truth.pt", tmp_path / "truth.pt", among_results):
        assert "outside the places that this job may read" in run(version, place).reason
    assert run(version, among_results, "results").status == "created"
    register(store.client, "truth", "truth.pt")
    assert run(version, "truth@v1").status == "reused"


@pytest.mark.parametrize("action", ["poses, with: {reference: [3]}", "features, with: {batchsize: 1, reference: a.pt}"])
def test_a_reference_that_cannot_be_used_is_refused_with_the_rules(action):
    with pytest.raises(InputError, match=r"line 1.*reference"):
        read_rules(write_rules(f"rules: [{{name: a, model: b, export: {action}}}]"))
