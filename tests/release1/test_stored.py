"""What release 1 stored opens, whole. Never regenerate tests/data/release1."""

import shutil
from dataclasses import replace
from pathlib import Path

import mlflow.pyfunc
import pytest
import torch

from tests.release1.conftest import frozen
from tests.support.checkpoints import stored_file
from tests.support.command_line import cli, fails, ok

MADE, JOBS = frozen("replies").values()
VERSIONS = {line: reply for line, reply in MADE.items() if "version" in reply}


@pytest.mark.parametrize("line", VERSIONS)
def test_version_of_each_family_verifies_replays_pulls_and_can_be_promoted(released, line):
    made = VERSIONS[line]
    ref, is_import = f"{made['name']}@v{made['version']}", line.startswith("import")
    # An import replays from the original file, which lay elsewhere.
    assert ok("verify", ref, *([] if is_import else ["--replay"]))["digest"] == made["digest"]
    checkpoint = Path(ok("pull", ref, "--output", "out")["checkpoint"])
    if is_import:
        assert checkpoint.read_bytes() == next(Path("inputs").rglob(checkpoint.name)).read_bytes()
    else:
        assert torch.load(checkpoint, weights_only=True)
    assert ok("promote", ref, "--alias", "live")["version"] == made["version"]
    assert ok("lineage", ref)["ancestors"][-1]["ref"].startswith("file:///srv/models/inputs/")


def test_repeated_imports_and_exports_are_reused(released):
    for line, made in MADE.items():
        if not line.startswith("transform"):
            reply = ok(*line.split())
            assert reply["status"] == "reused" and made.items() <= reply.items(), line


def test_repeated_transform_makes_a_new_version_once(released):
    line = "transform --model jasper@v1 --to v2"
    first, again = (ok(*line.split()) for _ in range(2))
    assert [(reply["status"], reply["version"]) for reply in (first, again)] == [("created", 4), ("reused", 4)]
    assert first["digest"] == MADE[line]["digest"]


def test_versions_can_be_inspected_compared_and_surveyed(released):
    assert [ok("inspect", f"{name}@v2")["ref"] for name in ("jasper", "singer", "faces")] == [
        "jasper@v2",
        "singer@v2",
        "faces@v2",
    ]
    assert "spk_embed" in cli("diff", "singer@v1", "singer@v2").stdout
    survey = ok("status")
    assert ([item["ref"] for item in survey["behind"]], survey["pending"]) == (["faces@v1", "jasper@v1"], 0)


def test_converted_version_still_loads_as_a_pyfunc(released):
    model = mlflow.pyfunc.load_model(released.client.get_model_version_download_uri("faces", "2"))
    assert model.predict({"seed": [1, 2], "label": [0, 1]}).shape[0] == 2
    assert ok("verify", "faces@v2")["ok"]


def test_alias_history_goes_on_and_rolls_back_to_its_start(released):
    ok("promote", "jasper@v2", "--alias", "champion")
    assert [ok("rollback", "jasper", "--alias", "champion")["version"] for _ in range(3)] == [3, 2, 1]
    assert "nothing to go back to" in fails(2, "rollback", "jasper", "--alias", "champion")


def test_queue_lists_its_jobs_and_runs_the_one_that_was_waiting(released):
    listed = {job["id"]: job for job in ok("hooks", "jobs")["jobs"]}
    assert all(job.items() <= listed[job_id].items() for job_id, job in JOBS.items())
    summary = ok("hooks", "reconcile", "--wait")
    assert [(job["source"], job["result"]) for job in summary["jobs"]] == [("singer@v2", "singer-half@v2")]
    assert summary["settled"] == 2
    assert released.client.get_registered_model("singer-half").aliases == {"live": 2}


def test_json_history_is_carried_over_with_who_and_when(released):
    ok("promote", "jasper@v1", "--alias", "champion")
    moves = "none to v1, v1 to v2, v2 to v3, v3 to v1"
    assert released.client.get_registered_model("jasper").tags == {"modelops.moves.champion": moves}
    logs = [released.client.get_model_version("jasper", number).tags["modelops.alias.champion"] for number in "123"]
    assert [log.split("; ")[0].partition(" ")[2] for log in logs] == [f"from {v} by ci" for v in ("none", "v1", "v2")]
    assert all(log.startswith("2026-12-25T20:11") for log in logs)


def test_verify_says_what_it_could_not_check_and_still_checks_the_code(released):
    reply = ok("verify", "faces@v2")
    assert [check["outcome"] for check in reply["checks"]] == ["passed", "not run"]
    assert "MLmodel, lineage.json" in reply["warnings"][0]
    (code,) = stored_file(replace(released, name="faces"), 2, "code").iterdir()
    (code / "layers.py").write_text("")
    assert code.name in cli("verify", "faces@v2", "--json").json["problems"][0]
    shutil.rmtree(code)
    assert "__init__.py is missing" in cli("verify", "faces@v2", "--replay", "--json").json["problems"][0]


def test_import_without_its_checkpoint_is_made_again(released):
    stored_file(released, 1).unlink()
    again = ok("import", "inputs/jasper.pt", "--name", "jasper", "--with", "inputs/jasper.toml")
    assert (again["status"], again["version"]) == ("created", 4)
