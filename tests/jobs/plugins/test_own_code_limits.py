"""A user's code can neither redirect a job nor replace its metrics."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import modelops
from modelops import CheckError, Effects, step
from modelops.checkpoint.findings import Metric
from modelops.testing import check_step
from tests.support.command_line import fails, ok

HALF = {"apply": "cast", "params": {"dtype": "float16"}}
WANDERER = """
import os
from modelops import Effects, step

os.chdir(os.path.dirname(__file__))

def score(path):
    found = {"score": int(open("number.txt").read())}
    os.chdir("/")
    return found

@step("scale", revision=1, effects=Effects(changes="*"))
def scale(checkpoint):
    factor, folder = int(open("number.txt").read()), os.getcwd()
    return checkpoint.map_tensors(lambda path, tensor: tensor.map(lambda values: os.chdir(folder) or values * factor))
"""


@pytest.fixture(autouse=True)
def files(own_folder):
    torch.save({"fc.weight": torch.ones(2)}, "in.pt")
    Path("tools").mkdir()
    torch.save({"fc.weight": torch.zeros(2)}, "tools/in.pt")
    Path("tools/code.py").write_text(WANDERER)
    Path("tools/number.txt").write_text("3")


@pytest.mark.parametrize("target", [("--output", "out.pt"), ("--name", "net")])
def test_code_that_changes_folder_redirects_nothing(target, monkeypatch):
    monkeypatch.delenv("MLFLOW_TRACKING_URI", raising=False)
    here, tools = Path.cwd(), set(os.listdir("tools"))
    torch.save({"fc.weight": torch.full((2,), 5.0)}, "other.pt")
    Path("notes.txt").write_text("mine")
    Path("recipe.yaml").write_text("steps: [{step: scale}, {step: average, with: {other: other.pt}}]")
    code = ("--plugin", "tools/code.py", "--eval", "tools/code.py:score", "--recipe", "recipe.yaml")
    done = ok("transform", "--model", "in.pt", *code, "--with", "notes.txt", "--fits", "other.pt", *target)
    assert (Path.cwd(), set(os.listdir("tools"))) == (here, tools)
    assert (done["source"], done["metrics"]["score"], done["metrics"]["parent.score"]) == ("in.pt", 3, 3)
    if "--name" in target:
        assert Path("mlflow.db").exists()
        ok("transform", "--model", "net@v1", "--eval", "tools/code.py:score", "--output", "out.pt")
    assert torch.load("out.pt")["fc.weight"].tolist() == [4, 4]


def test_a_function_object_that_changes_folder_redirects_nothing():
    here = Path.cwd()
    modelops.transform("in.pt", **HALF, output="out.pt", evaluate=lambda path: os.chdir("tools") or {"score": 1})
    assert (Path.cwd(), torch.load("out.pt")["fc.weight"].tolist()) == (here, [1, 1])


def test_a_step_object_that_changes_folder_late_redirects_nothing_and_fails_check_step():
    here, tools = Path.cwd(), sorted(os.listdir("tools"))

    @step("wander", revision=1, effects=Effects(changes="*"))
    def wander(checkpoint):
        return checkpoint.map_tensors(lambda _, item: item.map(lambda values: os.chdir(here / "tools") or values * 2))

    modelops.transform("in.pt", apply=wander, output="out.pt")
    assert (Path.cwd(), sorted(os.listdir("tools"))) == (here, tools)
    assert torch.load("out.pt")["fc.weight"].tolist() == [2, 2]
    with pytest.raises(AssertionError, match=r"it called os\.chdir"):
        check_step(wander, {"fc.weight": torch.ones(2)})


def test_a_job_keeps_its_folder_while_another_threads_function_is_elsewhere():
    here, has_moved, may_end = Path.cwd(), threading.Event(), threading.Event()

    def wander(path):
        os.chdir(here / "tools")
        has_moved.set()
        return {"waited": may_end.wait(60)}

    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(modelops.transform, "in.pt", **HALF, output="first.pt", evaluate=wander)
        try:
            assert has_moved.wait(60)
            modelops.transform("in.pt", **HALF, output="second.pt")
        finally:
            may_end.set()
        assert first.result().output == Path("first.pt")
    assert Path.cwd() == here
    assert [torch.load(name)["fc.weight"].tolist() for name in ("first.pt", "second.pt")] == [[1, 1], [1, 1]]


@pytest.mark.parametrize(
    "name", ["non_finite", "Non@Finite", "tensors.kept", "drift.max_abs", "cast.bytes_saved", "Parent.score"]
)
def test_a_metric_under_one_of_our_names_is_refused(store, name):
    def refused(model, **job):
        with pytest.raises(CheckError, match=f"it returned {name}, .*rename it"):
            modelops.transform(model, **job, evaluate=lambda path: {name: 0, "score": 1})

    refused("in.pt", **HALF, output="out.pt")
    assert not Path("out.pt").exists()
    modelops.transform("in.pt", **HALF, name="net")
    refused("in.pt", **HALF, name="net")
    refused("net@v1")


def test_a_number_that_no_float_holds_is_refused():
    Path("huge.py").write_text("def score(path): return {'score': 10**400}")
    assert "too large" in fails(3, "transform", "--model", "in.pt", "--eval", "huge.py:score", "--output", "out.pt")

    @step("count", revision=1, effects=Effects())
    def count(checkpoint):
        return checkpoint.with_findings(Metric("count", -(10**400)))

    with pytest.raises(CheckError, match="count is too large"):
        modelops.transform("in.pt", apply=count, output="out.pt")
