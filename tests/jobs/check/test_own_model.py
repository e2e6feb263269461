"""A team's own step, metric and gates."""

import hashlib
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import modelops
from modelops import CheckError, Effects, InputError, step
from modelops.engine.gates import Requirement
from tests.registry_hooks.support import holder, register
from tests.support.command_line import cli, fails, ok

CHECKS = """
import os, torch

def total(path):
    weights = torch.load(path)
    os.remove(path)
    print("evaluating")
    return {"total": sum(tensor.sum() for tensor in weights.values()), "report": "text"}

def new_only(path):
    return {"total": torch.load(path)["head.weight"].sum()}
"""
SCALE = """
from factor import FACTOR
from modelops import Effects, step

@step("scale", revision=1, effects=Effects(changes="*"))
def scale(checkpoint):
    return checkpoint.map_tensors(lambda path, tensor: tensor.map(lambda values: values * FACTOR))
"""
JOB = ("transform", "--model", "net@v1")
HALVE = (*JOB, "--plugin", "steps.py", "--apply", "scale")
RENAME = (*JOB, "--apply", "rename-keys", "--rule", "^fc -> head")
TOTAL = ("--eval", "checks.py:total")


@pytest.fixture
def net(store):
    for name, text in {"checks.py": CHECKS, "steps.py": SCALE, "factor.py": "FACTOR = 0.5"}.items():
        Path(name).write_text(text)
    torch.save({"fc.weight": torch.ones(2, 2)}, "in.pt")
    ok("import", "in.pt", "--name", "net")
    store.name = "net"
    return store


def test_function_measures_copies_of_the_child_and_the_parent(net):
    gated = (*HALVE, *TOTAL, "--alias", "candidate", "--require")
    assert "total is 2, and parent.total is 4" in fails(3, *gated, "total>=parent.total-1")
    assert net.versions() == [1]
    made = ok(*gated, "total>=parent.total*0.5")
    logged = net.client.get_run(made["run_id"]).data.metrics
    assert (logged["total"], logged["parent.total"], holder(net, "candidate")) == (2, 4, 2)
    assert "not numbers or arrays: report" in made["warnings"][0]
    assert hashlib.sha256(CHECKS.encode()).hexdigest().encode() in net.artifact(made["run_id"], "lineage.json")
    assert ok("verify", "net@v1")["ok"] and ok("verify", "net@v2")["ok"]
    assert "parent.total is 4" in fails(3, *gated, "total>parent.total")


def test_parent_that_raises_is_not_run_and_fails_only_the_gates_that_need_it(net):
    job = (*RENAME, "--eval", "checks.py:new_only")
    assert "parent.total was not measured" in fails(3, *job, "--require", "total>=parent.total")
    made = ok(*job, "--require", "total>=4")
    assert {check["name"]: check["outcome"] for check in made["checks"]}["evaluation of the parent"] == "not run"
    assert "KeyError" in made["warnings"][0] and "parent.total" not in made["metrics"]


@pytest.mark.parametrize("steps", [{"apply": "cast", "params": {"dtype": "float16"}}, {}])
def test_exception_for_the_child_leaves_its_traceback_in_a_report(net, steps):
    with pytest.raises(CheckError) as caught:
        modelops.transform("net@v1", **steps, evaluate="checks.py:new_only", alias="candidate")
    [failed] = [check for check in caught.value.checks if check.outcome == "failed"]
    assert failed.detail.startswith("it raised KeyError: 'head.weight'")
    assert b'checks.py", line 11, in new_only' in net.artifact(caught.value.run_id, "report.md")
    assert net.versions() == [1] and not holder(net, "candidate")


def test_someone_elses_version_is_evaluated_without_a_step(net):
    register(net.client, "theirs", "in.pt")
    done = ok("transform", "--model", "theirs@v1", *TOTAL, "--require", "total==4", "--alias", "good")
    assert (done["status"], holder(net, "good", "theirs")) == ("unchanged", 1)
    assert net.runs()[-1].data.metrics == {"total": 4}


def test_function_gets_a_model_folder_with_all_its_files():
    Path("model").mkdir()
    Path("model/config.json").write_text("{}")
    Path("model/vocab.txt").write_text("a")
    torch.save({"fc.weight": torch.ones(2)}, "model/pytorch_model.bin")

    def files(path):
        return {"files": np.int64(len(list(Path(path).iterdir())))}

    made = modelops.transform("model", apply="cast", params={"dtype": "float16"}, output="out", evaluate=files)
    assert (made.metrics["files"], made.metrics["parent.files"]) == (3, 3)


@pytest.mark.parametrize(
    "returned", [None, 0.9, {}, {"a": "text"}, {"a": ["text"]}, {"parent.a": 1}, {"baseline.a": 1}]
)
def test_function_that_returns_no_usable_numbers_fails(returned):
    torch.save({"fc.weight": torch.ones(2)}, "in.pt")
    with pytest.raises(CheckError, match="returned"):
        modelops.transform("in.pt", output="out.pt", evaluate=lambda path: returned)
    assert not Path("out.pt").exists()


def test_faulty_code_is_refused_before_any_work(net):
    Path("broken.py").write_text("def f(:")
    for flags, words in [
        (("--eval", "checks.py"), "write checks.py:total"),
        (("--eval", "checks.py:totl"), "total"),
        (("--eval", "absent.py:f"), "no Python file"),
        (("--eval", "broken.py:f"), "SyntaxError"),
        (("--plugin", "checks.py"), "has no steps"),
    ]:
        assert words in fails(2, *RENAME, *flags)
    Path("steps.py").write_text(SCALE.replace('"scale"', '"cast"'))
    assert "that name is taken" in fails(2, *RENAME, "--plugin", "steps.py")
    assert len(net.runs()) == 1


@pytest.mark.parametrize(
    ("text", "metrics", "outcome"),
    [
        ("a>=parent.a-0.1", {"a": 0.7, "parent.a": 0.8}, "passed"),
        ("a>=parent.a-0.1", {"a": 0.6999, "parent.a": 0.8}, "failed"),
        ("top-1 >= parent.top-1", {"top-1": 1, "parent.top-1": 2}, "failed"),
        ("top-1>=parent.top-1-1", {"top-1": 1, "parent.top-1": 2}, "passed"),
        ("a<parent.b + 1e-1", {"a": 1, "parent.b": 1}, "passed"),
        ("a!=parent.a", {"a": 1, "parent.a": float("nan")}, "failed"),
        ("A<=Parent.A*2", {"a": 2, "parent.a": 1}, "passed"),
    ],
)
def test_gate_on_the_parent(text, metrics, outcome):
    assert Requirement.parse(text).check(metrics).outcome == outcome


def test_gate_on_the_parents_structure(imported):
    job = ("transform", "--model", "jasper@v1", "--to", "v2", "--require")
    assert "parent.parameters is" in fails(3, *job, "parameters<parent.parameters")
    assert ok(*job, "parameters==parent.parameters")["status"] == "created"


def test_plugin_and_what_it_imports_are_in_the_job_key_and_in_no_later_command(net):
    path = list(sys.path)
    made = ok(*HALVE)
    assert net.artifact(made["run_id"], "plugins/steps.py") == SCALE.encode()
    Path("steps.py").write_bytes(b"\xef\xbb\xbf" + SCALE.replace("\n", "\r\n").encode())
    assert ok(*HALVE)["status"] == "reused" and ok("verify", "net@v2", "--replay", "--plugin", "steps.py")["ok"]
    Path("factor.py").write_text("FACTOR = 0.125")
    assert ok(*HALVE)["version"] == 3
    assert "imports factor.py, which changed" in fails(2, "verify", "net@v2", "--replay", "--plugin", "steps.py")
    Path("steps.py").write_text(SCALE.replace("* FACTOR", "/ FACTOR"))
    assert ok(*HALVE)["version"] == 4
    assert "is not that file" in fails(2, "verify", "net@v2", "--replay", "--plugin", "steps.py")
    assert "add --plugin" in fails(2, "verify", "net@v2", "--replay")
    assert ok("steps", "scale", "--plugin", "steps.py")["steps"][0]["revision"] == 1
    assert "no step named" in fails(2, "steps", "scale")
    assert sys.path == path and "factor" not in sys.modules


def test_gate_on_an_existing_version_never_passes_on_stale_or_mismatched_figures(net):
    def job(gate, scores=None, model="net@v1"):
        """The function gives the `scores` in turn: the child's, and then the parent's."""
        steps = {"apply": "cast", "params": {"dtype": "float16"}} if model == "net@v1" else {}
        evaluate = (lambda _: scores.pop(0)) if scores else None
        try:
            return bool(modelops.transform(model, **steps, evaluate=evaluate, require=gate, drop_unknown=True))
        except CheckError:
            return False

    no_worse = "acc@1>=parent.acc@1"
    assert job("acc@1>0.4", [{"acc@1": 0.5}, {"acc@1": 0.9}]) and not job(no_worse)
    assert not job(no_worse, [{"acc@1": 0.5}, {"acc@1": 0.9}], "net@v2") and not job(no_worse)
    assert job(no_worse, [{"acc@1": 0.9}, {"acc@1": 0.8}]) and job(no_worse)
    assert job("acc@1>0.9", [{"acc@1": 0.95}]) and not job(no_worse)  # the parent's evaluation raised
    assert not job("acc@1>0.4", [{"loss": 1}, {"loss": 1}])
    assert not job("acc@1>0.4", [{"acc@1": 0.1}, {"acc@1": 0.1}]) and not job("acc@1>0.4")


def test_step_object_is_reused_only_for_the_same_result(net):
    def scaling(factor):
        @step("scale", revision=1, effects=Effects(changes="*"))
        def scale(checkpoint):
            return checkpoint.map_tensors(lambda path, tensor: tensor.map(lambda values: values * factor))

        return scale

    assert [modelops.transform("net@v1", apply=[scaling(factor)]).version for factor in (2, 3, 2)] == [2, 3, 2]
    assert [modelops.verify("net@v2", replay=True, plugins=scaling(factor)).ok for factor in (2, 3)] == [True, False]
    with pytest.raises(InputError, match="step object"):
        modelops.verify("net@v2", replay=True)


def test_fits_is_checked_in_dry_runs_and_on_reuse(net):
    torch.save({"model": {"head.weight": torch.zeros(2, 2)}}, "fresh.pt")
    torch.save({"head.weight": torch.zeros(3, 2), "a.0.w": torch.ones(1), "a.1.w": torch.ones(1)}, "other.pt")
    assert "1 missing: head.weight; 1 unexpected: fc.weight" in fails(3, *JOB, "--fits", "fresh.pt")
    assert "a.#.w (2 keys); 1 misshapen: head.weight is [2, 2], not [3, 2]" in fails(
        3, *RENAME, "--fits", "other.pt", "--dry-run"
    )
    assert "the weights fit fresh.pt" in [check["name"] for check in ok(*RENAME, "--fits", "fresh.pt")["checks"]]
    assert "misshapen" in fails(3, *RENAME, "--fits", "other.pt", "--alias", "candidate")
    assert not holder(net, "candidate")


OPTIONAL = """
steps:
  - {step: use-ema, optional: true}
  - {step: strip-training-state, optional: true}
  - {step: jasper-v1-to-v2, optional: true}
  - {step: rename-keys, with: {rule: ['^module. ->', '^_orig_mod. ->']}, optional: true}
  - {step: drop-keys, with: {pattern: aux}, optional: true}
  - {step: drop-keys, with: {entry: cache}, optional: true}
  - {step: cast, with: {dtype: float16}, optional: true}
"""


def test_optional_steps_are_skipped_only_when_they_have_nothing_to_do(net):
    Path("recipe.yaml").write_text(OPTIONAL)
    made = ok(*JOB, "--recipe", "recipe.yaml")
    assert [item["step"] for item in made["steps"]] == ["cast"]
    assert sum("Skipped the optional step" in note for note in made["notes"]) == 6
    assert ok("verify", "net@v2", "--replay")["ok"]
    assert ok("transform", "--model", "net@v2", "--recipe", "recipe.yaml")["status"] == "unchanged"
    for faulty in ("drop-keys, with: {pattern: fc}", "rename-keys, with: {rule: [fc -> head, absent -> x]}"):
        Path("recipe.yaml").write_text(f"steps: [{{step: {faulty}, optional: true}}]")
        assert cli(*JOB, "--recipe", "recipe.yaml").code == 2
    Path("recipe.yaml").write_text("steps: [{step: use-ema, optional: maybe}]")
    assert "true or false" in fails(2, *JOB, "--recipe", "recipe.yaml")


@pytest.mark.parametrize(
    "call",
    [
        lambda: modelops.transform(None),
        lambda: modelops.transform("in.pt", apply=[len]),
        lambda: modelops.transform("in.pt", params=["dtype"]),
        lambda: modelops.transform("in.pt", dry_run="false"),
        lambda: modelops.transform("in.pt", samples="4"),
        lambda: modelops.import_checkpoint({"w": torch.ones(1)}, "net"),
        lambda: modelops.import_checkpoint("in.pt", "net", sidecars=[1]),
        lambda: modelops.pull("net@v1", output=None),
        lambda: modelops.diff("in.pt", 2),
    ],
)
def test_argument_of_a_wrong_type_is_an_input_error(call):
    with pytest.raises(InputError, match=r"\(\): `\w+` must be"):
        call()
