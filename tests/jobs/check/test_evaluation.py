"""Baselines, arrays, and what a failed gate means for `promote`."""

from pathlib import Path

import numpy as np
import pytest
import torch

import modelops
from modelops import CheckError
from modelops.registry.client.store import Store
from modelops.registry.client.versions import find_version
from tests.families.jasper.samples import TONES, manifest
from tests.jobs.check.test_behaviour import outcome, with_silent_ema
from tests.jobs.check.test_own_model import HALVE, TOTAL, net  # noqa: F401
from tests.registry_hooks.support import holder, register, tags_of
from tests.registry_hooks.test_own_code_and_parents import run, weights
from tests.support.command_line import fails, ok

CHALLENGE = (*TOTAL, "--baseline", "net@champion", "--require", "total>baseline.total", "--alias", "champion")
RULE = "eval: 'checks.py:total', baseline: '{model}@champion', require: total>baseline.total, alias: champion"


@pytest.fixture
def champion(net):  # noqa: F811
    """net@v1 has a total of 4, and net@v2, the champion, has 1."""
    ok("import", weights(0.25), "--name", "net", "--alias", "champion")
    return net


def page(registry, number):
    return registry.client.get_model_version("net", str(number)).description


def total(path):
    return {"total": torch.load(path)["fc.weight"].sum()}


def test_a_new_version_is_measured_against_the_baseline_which_is_no_parent(champion):
    made = ok(*HALVE, *CHALLENGE)
    assert [made["metrics"][name] for name in ("total", "parent.total", "baseline.total")] == [2, 4, 1]
    assert holder(champion, "champion") == 3 and "The baseline is net@v2" in page(champion, 3)
    assert "net@v3" not in page(champion, 2) and "net@v2" not in str(ok("lineage", "net@v3")["ancestors"])

    again = ok(*HALVE, *CHALLENGE)
    assert (again["status"], again["alias"], outcome(again, "requires")) == ("reused", "champion", "not run")
    assert "baseline.total" not in again["metrics"]
    assert ok(*HALVE, *CHALLENGE[:-1], "other")["alias"] is None
    worse = (*HALVE, "--baseline", "net@v1", "--require", "total>baseline.total")
    assert "baseline.total is 4 (the baseline is net@v1)" in fails(3, *worse, *TOTAL)
    assert "baseline.total was not measured" in fails(3, *worse)


def test_a_manifest_and_the_structure_are_measured_on_the_baseline(store):
    with_config = {"sidecars": [TONES / "v1.toml"]}
    modelops.import_checkpoint(with_silent_ema(), "jasper", **with_config)
    modelops.transform("jasper@v1", to="v2", apply="use-ema", alias="champion")
    gates = ["wer<baseline.wer*0.2", "parameters==baseline.parameters"]
    made = modelops.transform("jasper@v1", to="v2", evaluate=manifest(), baseline="jasper@champion", require=gates)
    assert (made.metrics["wer"], made.metrics["baseline.wer"]) == (1 / 9, 1)


def test_a_baseline_that_cannot_serve_is_refused_with_the_cause(net):  # noqa: F811
    assert "modelops promote net@latest --alias champion" in fails(2, *HALVE, *CHALLENGE)
    assert "add --baseline" in fails(2, *HALVE, *TOTAL, "--require", "total>baseline.total")
    assert "nothing would be measured" in fails(2, *HALVE, "--baseline", "net@v1")
    torch.save({"other": torch.ones(1)}, "other.pt")
    with pytest.raises(CheckError, match=r"baseline\.total was not measured: it raised KeyError"):
        modelops.transform("net@v1", evaluate=total, baseline="other.pt", require="total>baseline.total")
    assert net.versions() == [1]


def test_an_alias_that_has_moved_meanwhile_is_left(champion):
    def overtaken(path):
        champion.client.set_registered_model_alias("net", "champion", "1")
        return total(path)

    job = {"evaluate": overtaken, "baseline": "models:/net@champion", "require": "total>baseline.total"}
    made = modelops.transform("net@v1", apply="cast", params={"dtype": "float16"}, alias="champion", **job)
    assert (made.version, made.alias, made.metrics["baseline.total"], holder(champion, "champion")) == (3, None, 1, 1)
    assert "stays on net@v1: it has moved there from the baseline, net@v2" in made.warnings[-1]


def test_a_rule_promotes_whatever_beats_the_champion_in_any_order(champion):
    best, good, bad = (register(champion.client, "net", weights(value)) for value in (9, 5, 0))
    holders = [(run(version, RULE).status, holder(champion, "champion")) for version in (good, best, bad, best)]
    assert holders == [("unchanged", 4), ("unchanged", 3), ("failed", 3), ("unchanged", 3)]
    assert "against net@v4" in page(champion, 3)


def test_a_rules_baseline_is_within_the_fence(net):  # noqa: F811
    register(net.client, "outside", source=weights(0))
    for ref in ("outside@v1", "../0.pt"):
        settings, version = f"eval: 'checks.py:total', baseline: {ref}", find_version(Store.at(), "net", 1)
        assert "outside the places" in run(version, settings).reason
        assert run(version, settings, "allow_sources: ..").status == "unchanged"


def compared(child, parent, gate=()):
    torch.save({"fc.weight": torch.ones(2)}, "in.pt")
    returned = [child, parent]
    job = {"apply": "cast", "params": {"dtype": "float16"}, "output": "out.pt", "require": gate}
    return modelops.transform("in.pt", **job, evaluate=lambda _: returned.pop(0))


@pytest.mark.parametrize(
    ("child", "parent", "drift"),
    [
        (torch.tensor([[1.0, -2]], requires_grad=True).bfloat16(), np.array([[1.25, 1]]), 3),
        (np.array([1, 0], np.uint8), np.array([2, 0], np.uint8), 1),
        (np.array([-np.inf, 1]), np.array([-np.inf, 1]), 0),
        (np.array([3j, 0]), [4, 0], 5),
        (torch.tensor([True, False]), [True, True], 1),
    ],
)
def test_an_array_is_compared_with_the_parents(child, parent, drift):
    metrics = compared({"y": child}, {"y": parent}, f"drift.y<={drift}").metrics
    assert metrics["drift.y"] == drift and "y" not in metrics


@pytest.mark.parametrize(
    ("child", "parent", "cause"),
    [
        ({"y": np.ones((2, 1))}, {"y": np.ones(2)}, r"shape is \[2, 1\]"),
        ({"y": [np.nan, 1]}, {"y": [np.nan, 1]}, "drift.y is nan"),
        ({"y": [1, 2]}, {"z": [1, 2]}, "no such array"),
        ({"y": [1, 2], "drift.y": 0}, {}, "rename it"),
        ({"max_abs": [1, 2]}, {}, "rename it"),
    ],
)
def test_arrays_that_prove_nothing_pass_no_gate(child, parent, cause):
    with pytest.raises(CheckError, match=cause):
        compared(child, parent, "drift.y<=100")
    assert not Path("out.pt").exists()


def test_arrays_drift_alike_for_new_reused_and_unchanged_results(net):  # noqa: F811
    buffer = np.zeros((2, 2))

    def outputs(path):
        buffer[:] = torch.load(path)["fc.weight"].numpy()
        return {"y": buffer}

    statuses = ("created", "reused", "unchanged")
    halve = {"model": "net@v1", "plugins": "steps.py", "apply": "scale"}
    results = [modelops.transform(**job, evaluate=outputs) for job in (halve, halve, {"model": "net@v2"})]
    assert {done.status: done.metrics["drift.y"] for done in results} == dict.fromkeys(statuses, 0.5)


def test_promote_heeds_the_latest_evaluation_and_rollback_does_not(champion, monkeypatch):
    gated, promote = ("transform", "--model", "net@v1", *TOTAL, "--require"), ("promote", "net@v1", "--alias")
    fails(3, *gated, "total>5")
    fails(3, "transform", "--model", "net@v1", "--eval", "checks.py:new_only")
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "a reviewer's")
    assert "requires total>5: total is 4" in fails(3, *promote, "champion") and holder(champion, "champion") == 2
    assert "total>5" in ok(*promote, "champion", "--force")["warnings"][0]
    assert tags_of(champion, 1)["modelops.alias.champion"].endswith(" --force")
    ok("promote", "net@v2", "--alias", "champion")
    assert ok("rollback", "net", "--alias", "champion")["version"] == 1
    ok(*gated, "total>3")
    ok(*promote, "good")


def test_a_mistyped_gate_holds_a_version_up_only_until_it_is_put_right(net):  # noqa: F811
    ok(*HALVE)
    fails(3, *HALVE, "--require", "tensor==1")
    assert "tensor was not measured" in fails(3, "promote", "net@v2", "--alias", "good")
    ok(*HALVE, "--require", "tensors==1")
    ok("promote", "net@v2", "--alias", "good")
