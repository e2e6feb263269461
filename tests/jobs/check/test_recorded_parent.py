"""With no step to run, a version is compared with its recorded parent, and never with itself."""

from pathlib import Path

import pytest
import torch

import modelops
from modelops.checkpoint.findings import Metric
from modelops.registry.client import tags
from modelops.registry.client.store import Store
from modelops.registry.client.versions import find_version
from modelops.registry.publish.evaluations import log_evaluation
from tests.jobs.check.test_own_model import HALVE, TOTAL, net  # noqa: F401
from tests.registry_hooks.support import holder, register
from tests.registry_hooks.test_own_code_and_parents import run
from tests.support.command_line import fails, ok

NO_WORSE = (*TOTAL, "--require", "total>=parent.total")
AGAIN = ("transform", "--model", "net@v2")


@pytest.fixture
def halved(net):  # noqa: F811
    ok(*HALVE)
    return net


def page(registry, number):
    return registry.client.get_model_version("net", str(number)).description.replace("\\", "")


def test_a_worse_version_fails_its_gate_on_every_evaluation(halved):
    for flags in (("--alias", "champion"), ("--output", "out.pt"), ("--alias", "champion")):
        assert "total is 2, and parent.total is 4" in fails(3, *AGAIN, *NO_WORSE, *flags)
    assert not holder(halved, "champion") and not Path("out.pt").exists()
    assert "parent.total 4" in page(halved, 2) and "parent.total 2" not in page(halved, 2)
    assert "parent.total is 4" in fails(3, *HALVE, "--require", "total>=parent.total")
    done = ok(*AGAIN, *TOTAL, "--require", "total>=parent.total*0.5", "--alias", "champion")
    assert (done["status"], done["metrics"]["parent.total"], holder(halved, "champion")) == ("unchanged", 4, 2)


def test_structure_is_that_of_the_recorded_parent(net):  # noqa: F811
    ok("transform", "--model", "net@v1", "--apply", "cast", "--dtype", "float16")
    done = ok(*AGAIN, *TOTAL, "--require", "tensor_bytes<parent.tensor_bytes")
    assert done["checks"][-1]["detail"] == "tensor_bytes is 8, and parent.tensor_bytes is 16"


def test_a_copy_and_a_renamed_model_keep_their_parent(halved):
    halved.client.copy_model_version("models:/net/2", "prod")
    assert "parent.total is 4" in fails(3, "transform", "--model", "prod@v1", *NO_WORSE)
    halved.client.rename_registered_model("net", "renamed")
    assert "parent.total is 4" in fails(3, "transform", "--model", "renamed@v2", *NO_WORSE)


def test_without_a_parent_there_is_no_figure_and_the_gate_fails(halved):
    register(halved.client, "theirs", "in.pt")
    halved.client.delete_model_version("net", "1")
    ok("import", "in.pt", "--name", "fresh")
    causes = {"net@v2": "deleted", "fresh@v1": "imported", "theirs@v1": "no recorded", "in.pt": "no recorded"}
    for ref, cause in causes.items():
        assert cause in fails(3, "transform", "--model", ref, *NO_WORSE)
        assert "parent.total" not in ok("transform", "--model", ref, *TOTAL)["metrics"]


def test_a_parent_file_counts_only_while_it_is_the_same(net):  # noqa: F811
    ok("transform", "--model", "in.pt", "--plugin", "steps.py", "--apply", "scale", "--name", "net")
    assert "parent.total is 4" in fails(3, *AGAIN, *NO_WORSE)
    torch.save({"fc.weight": torch.zeros(2, 2)}, "in.pt")
    assert "has changed since" in fails(3, *AGAIN, *NO_WORSE)
    Path("in.pt").unlink()
    assert "cannot be read" in fails(3, *AGAIN, *NO_WORSE)


def test_steps_that_were_not_needed_run_no_gate_on_the_parent_and_move_no_alias(halved):
    Path("recipe.yaml").write_text("steps: [{step: use-ema, optional: true}]")
    job = (*AGAIN, "--recipe", "recipe.yaml", "--alias", "champion")
    done = ok(*job, *NO_WORSE)
    assert (done["status"], done["alias"], done["checks"][-1]["outcome"]) == ("unchanged", None, "not run")
    assert "parent.total" not in done["metrics"] and not holder(halved, "champion")
    assert "total is 2" in fails(3, *job, *NO_WORSE, "--require", "total>3")
    assert ok(*job, *TOTAL, "--require", "total>1")["alias"] == "champion"


def test_a_rule_compares_with_the_recorded_parent(halved):
    version = find_version(Store.at(), "net", 2)
    settings = "eval: 'checks.py:total', require: total>=parent.total, alias: good"
    assert "parent.total is 4" in run(version, settings).reason
    outcome = run(version, f"{settings}, steps: [{{step: use-ema, optional: true}}]")
    assert outcome.status == "unchanged" and "'good' did not move" in outcome.reason
    assert not holder(halved, "good")


def test_drift_without_a_step_is_from_the_recorded_parent(imported):
    made = modelops.transform("jasper@v1", to="v2", apply="cast", params={"dtype": "float16"}, drift=True)
    again = modelops.transform(made.ref, drift=True)
    assert "drift.max_abs" in again.asked_for
    assert 0 < again.metrics["drift.max_abs"] == pytest.approx(made.metrics["drift.max_abs"])


def test_figures_that_release_2_copied_leave_the_page(halved):
    store = Store.at()
    figures = [Metric("total", 1234), Metric("parent.total", 1234)]
    old = log_evaluation(store, find_version(store, "net", 2), "old", figures, None)
    old.tag(tags.OWN_PARENT, "true")
    ok("promote", "net@v2", "--alias", "good")
    assert "total 1,234" in page(halved, 2) and "parent.total" not in page(halved, 2)
