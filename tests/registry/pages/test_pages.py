"""What a version's description says as time goes on."""

from pathlib import Path

import pytest
import torch

import modelops
from modelops.registry.client.store import Store
from registry_hooks.jobs import attempt
from registry_hooks.queue import Task
from registry_hooks.rules_file import read_rules
from tests.registry_hooks.support import register, write_rules
from tests.support.command_line import fails, ok

HALF = ("--apply", "cast", "--dtype", "float16")
JOB = ("transform", "--model", "net@v1", *HALF)


@pytest.fixture
def net(store):
    torch.save({"fc.weight": torch.ones(2, 2)}, "in.pt")
    ok("import", "in.pt", "--name", "net")
    return store


def page(registry, number, name="net"):
    return registry.client.get_model_version(name, str(number)).description


def test_versions_start_with_what_was_done_and_log_the_same_basics(net):
    ok(*JOB, "--apply", "rename-keys", "--rule", "fc -> head")
    ok("transform", "--model", "net@v1", "--as", "safetensors")
    assert [page(net, number).partition(". ")[0] for number in (1, 2, 3)] == [
        "Imported in.pt",
        "Cast to float16; renamed 1 key",
        "Repacked as safetensors",
    ]
    assert "unknown" not in page(net, 2) and ": Repacked as safetensors." in page(net, 1)
    for run, size in zip(net.runs(), (16, 8, 16), strict=True):
        assert (
            run.data.metrics.items() >= {"tensors": 1, "parameters": 4, "tensor_bytes": size, "non_finite": 0}.items()
        )
        assert run.data.params["layout"] == "unknown"


def test_gate_that_fails_on_a_reused_result_is_on_both_pages(net):
    ok(*JOB)
    fails(3, *JOB, "--require", "tensors>1")
    run = net.runs()[-1].info
    assert run.status == "FAILED" and b"tensors is 1" in net.artifact(run.run_id, "report.md")
    for number in (1, 2):
        failures = page(net, number).partition("Recent failed attempts")[2]
        assert "tensors is 1" in failures and run.run_id in failures


def test_each_evaluation_is_kept_apart_and_gates_use_the_latest(net):
    def measure(score):
        return modelops.transform(
            "net@v1", apply="cast", params={"dtype": "float16"}, evaluate=lambda _: {"score": score}
        )

    first, _, _ = measure(1), measure(6), measure(3)
    assert net.client.get_run(first.run_id).data.metrics["score"] == 1
    own, _, later = page(net, 2).partition("Later evaluations")
    assert "score&emsp;&emsp; | 1&emsp;" in own and later.index("score 3") < later.index("score 6")
    assert "score is 3" in fails(3, *JOB, "--require", "score<3")


def test_hooks_failure_is_listed_until_the_rule_succeeds(store):
    def run(steps):
        rules = read_rules(write_rules(f"rules: [{{name: tidy, model: net, {steps}}}]"))
        return attempt(Store.at(), rules, Task.of("tidy", version))

    torch.save({"fc.weight": torch.ones(2)}, "in.pt")
    version = register(store.client, "net", "in.pt")
    run("steps: [use-ema]")
    assert "The rule tidy: the checkpoint has no EMA weights" in page(store, 1)
    cast = "steps: [{step: cast, with: {dtype: float16}}]"
    assert run(f"{cast}, require: tensors>1").run_id in page(store, 1).partition("by the rule tidy")[0]
    run(cast)
    assert "rule tidy" not in page(store, 1)


def test_links_follow_a_renamed_parent_and_never_its_namesake(net):
    parent_run = net.runs()[0].info.run_id
    ok(*JOB, "--name", "child")
    assert f"#/runs/{parent_run}" in page(net, 1, "child")
    net.client.rename_registered_model("net", "kept")
    Path("in.pt").rename("other.pt")
    ok("import", "other.pt", "--name", "net", "--force")
    ok("promote", "child@v1", "--alias", "a")
    assert "[kept@v1](#/models/kept/versions/1)" in page(net, 1, "child") and "models/net" not in page(net, 1, "child")
    net.client.delete_model_version("kept", "1")
    ok("promote", "child@v1", "--alias", "b")
    assert "kept@v1 (renamed or deleted)" in page(net, 1, "child")


def test_a_page_whose_lists_were_deleted_gets_them_all_back_with_its_next_child(net):
    ok(*JOB)
    fails(3, *JOB, "--require", "tensors>=2")
    net.client.update_model_version("net", "1", "Our notes.")
    ok("transform", "--model", "net@v1", "--as", "safetensors")
    assert page(net, 1).startswith("Our notes.")
    assert all(text in page(net, 1) for text in ("net@v2", "net@v3", "Recent failed attempts"))


def test_later_figures_enter_the_versions_run_only_under_their_labels(net):
    for folder in ("dev", "test"):
        Path(folder).mkdir()
        Path(folder, "eval.py").write_text("def score(_): return {'cer': len(open(__file__ + '.data').read())}")
        Path(folder, "eval.py.data").write_text(folder)
    made = ok(*JOB)
    for folder in ("dev", "test"):
        assert ok(*JOB, "--eval", f"{folder}/eval.py:score")["status"] == "reused"
        assert f"[{folder}/eval.py:score (" in page(net, 2)
    logged = net.client.get_run(made["run_id"]).data.metrics
    figures = {name.partition(" SHA-256")[0]: value for name, value in logged.items() if name.startswith("cer")}
    assert figures == {"cer on dev_eval.py_score": 3, "cer on test_eval.py_score": 4}
    assert ok(*JOB)["metrics"] == made["metrics"]


@pytest.mark.parametrize("count", [6, 12])
def test_a_long_line_is_cut_between_figures(net, count):
    figures = {f"a-rather-long-name-for-the-metric-number-{index}": 1234.56 for index in range(count)}
    with pytest.raises(modelops.CheckError):
        modelops.transform("net@v1", evaluate=lambda _: figures, require="tensors>1")
    shown = ", ".join(f"{name} 1234.56" for name in list(figures)[:3])
    assert f"tensors is 1; {shown} and {count - 3} more\n" in page(net, 1)


def test_children_keep_their_headlines_under_a_note_and_leave_when_deleted(net):
    for flags in (HALF, ("--as", "safetensors"), ("--apply", "cast", "--dtype", "bfloat16")):
        ok("transform", "--model", "net@v1", *flags)
    ok("promote", "net@v1", "--alias", "a")
    net.client.update_model_version("net", "2", f"Reviewed. Layout is fine.\r\n\r\n{page(net, 2)}")
    net.client.update_model_version("net", "3", "All ours.")
    net.client.delete_model_version("net", "4")
    ok("promote", "net@v1", "--alias", "a")
    listed = page(net, 1)
    assert ": Cast to float16." in listed and "net@v3" in listed and "unknown" not in listed and "net@v4" not in listed


def test_like_failures_and_exports_can_be_told_apart(net):
    for dtype in ("float16", "bfloat16"):
        fails(3, "transform", "--model", "net@v1", "--apply", "cast", "--dtype", dtype, "--require", "tensors>1")
        torch.save({"outputs": [torch.rand(80, 8, 3)], "reference": [torch.rand(80, 8, 3)]}, f"{dtype}.pt")
        ok("export", "poses", f"{dtype}.pt", "--model", "net@v1")
        assert f"dtype {dtype}" in page(net, 1) and f" of {dtype}.pt, " in page(net, 1)
