"""What release 2 stored opens, whole. Never regenerate tests/data/release2."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.release2.conftest import REPLIES
from tests.support.command_line import cli, fails, ok

pytestmark = pytest.mark.usefixtures("released")
MADE, JOBS = REPLIES["made"], REPLIES["jobs"]
VERSIONS = {f"{made['name']}@v{made['version']}": line for line, made in MADE.items() if "version" in made}


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def weights(ref):
    ok("pull", ref, "--output", ref.replace("@", "-"))
    return weights_in(ref.replace("@", "-"))


def weights_in(folder):
    files = {path: load_file(path) for path in Path(folder).glob("*.safetensors")}
    files |= {path: torch.load(path, weights_only=True) for path in Path(folder).glob("*.pt")}
    return {key: tensor for state in files.values() for key, tensor in state.items()}


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_every_version_verifies_replays_and_can_be_promoted():
    for ref, line in VERSIONS.items():
        # An import replays from the original file, which lay elsewhere.
        reply = ok("verify", ref, *([] if line.startswith("import") else ["--replay"]))
        assert reply["digest"] == MADE[line]["digest"], ref
        assert {check["outcome"] for check in reply["checks"]} == {"passed"}, ref
        assert ok("promote", ref, "--alias", "live")["version"] == MADE[line]["version"]


def test_results_of_hooks_verify_and_replay():
    assert ok("verify", "net-half@v1", "--replay")["ok"]
    assert ok("verify", "singer-muted@v1", "--replay")["ok"]


@pytest.mark.parametrize("name", ["llama", "lora"])
def test_imported_folder_is_pulled_byte_for_byte(name):
    ok("pull", f"{name}@v1", "--output", "out")
    assert contents("out") == contents(f"inputs/{name}")


def test_pulled_folders_hold_the_weights_that_their_parents_give():
    base = weights_in("inputs/llama")
    assert_same(weights("llama@v2"), {key: tensor.bfloat16() for key, tensor in base.items()})
    assert_same(weights("filled@v1"), torch.load("inputs/trained.pt"))
    a, b = torch.load("inputs/lora/adapter_model.bin").values()
    key = "model.layers.0.self_attn.q_proj.weight"
    assert_same(weights("tuned@v1"), base | {key: base[key] + 2 * b @ a})


def test_average_and_recipe_hold_the_weights_that_their_parents_give():
    first, second = (torch.load(f"inputs/step-{step}.pt") for step in (1, 2))
    mean = {key: ((3 * first[key].double() + second[key].double()) / 4).float() for key in first}
    assert_same(weights("mean@v1"), mean)
    assert_same(weights("mean@v2"), {key.replace("fc", "head"): tensor.half() for key, tensor in mean.items()})


def test_file_table_still_notices_a_changed_config():
    for path in Path("mlruns").rglob("generation_config.json"):
        path.write_bytes(path.read_bytes().replace(b"1", b"2"))
    for ref in ("llama@v1", "tuned@v1"):
        ran = cli("verify", ref, "--json")
        assert ran.code == 3 and "generation_config.json" in ran.json["problems"][0]


def test_lineage_shows_every_parent():
    for ref, parents in {
        "mean@v1": ["net@v1", "net@v2"],
        "tuned@v1": ["llama@v1", "lora@v1"],
        "filled@v1": ["trained@v1", "llama@v1"],
    }.items():
        reply = ok("lineage", ref)
        assert [reply["ancestors"][0]["ref"], *reply["other_parents"]] == parents
        assert reply["ancestors"][-1]["ref"].startswith("file:///srv/models/inputs/")
    assert {child["ref"] for child in ok("lineage", "llama@v1")["descendants"]} == {"llama@v2", "tuned@v1", "filled@v1"}


def test_alias_history_goes_on_and_rolls_back_to_its_start():
    ok("promote", "llama@v1", "--alias", "champion")
    assert [ok("rollback", "llama", "--alias", "champion")["version"] for _ in range(2)] == [2, 1]
    assert "nothing to go back to" in fails(2, "rollback", "llama", "--alias", "champion")


def test_later_evaluation_stays_on_the_versions_page_when_that_is_rewritten(released):
    run = REPLIES["evaluation"]["notes"][-1].split()[-1].rstrip(".")
    ok("promote", "mean@v1", "--alias", "live")
    page = released.client.get_model_version("mean", "1").description
    assert "accuracy 0.75" in page.replace("`", "") and run in page


def test_repeated_imports_and_exports_are_reused():
    for line, made in MADE.items():
        if not line.startswith("transform"):
            reply = ok(*line.split())
            assert reply["status"] == "reused" and made.items() <= reply.items(), line


def test_finished_hook_jobs_are_not_redone_and_the_queued_one_runs(released):
    listed = {job["id"]: job for job in ok("hooks", "jobs")["jobs"]}
    assert all(job.items() <= listed[job["id"]].items() for job in JOBS)
    summary = ok("hooks", "reconcile", "--wait")
    assert [(job["source"], job["result"]) for job in summary["jobs"]] == [("net@v2", "net-half@v2")]
    assert summary["settled"] == 2
    assert released.versions("singer-muted") == [1]
    assert released.client.get_registered_model("net-half").aliases == {"live": 2}


def test_gc_spares_everything():
    before = contents("mlruns")
    assert ok("gc", "--older-than", "0", "--yes")["unused"] == []
    assert contents("mlruns") == before
    assert ok("hooks", "reconcile", "--dry-run")["settled"] == 2


def test_speakers_can_be_dropped_from_a_result_of_the_earlier_revision():
    reply = ok("transform", "--model", "singer-muted@v1", "--apply", "spk-embed", "--drop", "0", "--seed", "7")
    assert reply["version"] == 2 and "Rows dropped earlier: 2." in reply["notes"]
