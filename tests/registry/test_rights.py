"""What users with few rights can do on a real server with authentication, and what they are told of the rest."""

import json
import uuid
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
import torch

from modelops.base.errors import PermanentError
from modelops.registry.aliases.history import Alias
from modelops.registry.client.store import Store
from modelops.registry.client.versions import Version
from modelops.registry.publish import drafts
from registry_hooks import jobs
from tests.registry_hooks.support import write_rules
from tests.support.command_line import cli, fails, ok
from tests.support.team import ADMIN


def fresh(name):
    return f"{name}-{uuid.uuid4().hex[:8]}"


@pytest.fixture(scope="module")
def source(team, jasper_files):
    """A model of someone else's, on a server whose default experiment is taken too."""
    from_file = ("import", jasper_files / "jasper.pt", "--with", jasper_files / "jasper.toml")
    owner, name = team.new_user("owner"), fresh("jasper")
    with suppress(AssertionError):  # another test may have made it
        team.as_admin("2.0/mlflow/experiments/create", name="modelops")
    with team.logged_in(owner, experiment=name):
        made = ok(*from_file, "--name", name)
        experiment_id = team.client.get_run(made["run_id"]).info.experiment_id
    return SimpleNamespace(owner=owner, name=name, ref=f"{name}@v1", experiment_id=experiment_id)


@pytest.fixture
def reader(team, source, monkeypatch):
    """Logs in a new user, who has READ on the source and nothing else."""
    user = team.new_user("reader")
    team.grant(user, "READ", model=source.name, experiment_id=source.experiment_id)
    for name, value in team.settings(user).items():
        monkeypatch.setenv(name, value)
    return user


def refusal(*args, code=4):
    """The error and hint of a command that says that it is no use running it again."""
    ran = cli(*args, "--json")
    assert (ran.code, ran.json.get("retryable")) == (code, False), ran.stdout
    assert "run it again" not in ran.stderr
    return f"{ran.json['error']} {ran.json['hint']}"


def runs_of(team, experiment):
    found = team.client.get_experiment_by_name(experiment)
    return team.client.search_runs([found.experiment_id]) if found else []


def stored_files(team, run):
    folder = team.folder / "artifacts" / run.info.experiment_id / "models"
    return [path for path in folder.rglob("*") if path.is_file()]


def test_read_is_enough_to_transform_into_a_model_of_ones_own(team, source, reader):
    command = ("transform", "--model", source.ref, "--name", mine := fresh("mine"), "--alias", "candidate")

    made = ok(*command)

    assert (made["status"], made["version"], made["alias"]) == ("created", 1, "candidate")
    assert f"go to 'modelops-{reader}'" in made["warnings"][0]
    assert f"list it on the page of {source.ref}" in made["warnings"][1]
    [run] = runs_of(team, f"modelops-{reader}")
    assert (run.info.status, run.inputs.dataset_inputs[0].dataset.name) == ("FINISHED", source.ref)
    assert ok(*command)["status"] == "reused"
    assert ok("verify", f"{mine}@candidate", "--replay")["ok"]
    assert [child["ref"] for child in ok("lineage", source.ref)["descendants"]] == [f"{mine}@v1"]
    assert ok("status", source.name)["behind"][0]["migrated_to"] == [f"{mine}@v1"]
    assert mine in cli("list").stdout and source.name in cli("list", source.name).stdout

    soundfile.write("a.wav", np.sin(np.arange(4000) / 9) / 2, 16000)
    Path("dev.jsonl").write_text('{"audio_filepath": "a.wav", "text": "hello"}')
    colleague = team.new_user("colleague")
    team.grant(colleague, "READ", model=mine, experiment_id=run.info.experiment_id)
    with team.logged_in(colleague):
        [parent, _] = ok("lineage", f"{mine}@v1")["ancestors"]
        assert (parent["ref"], parent["flag"]) == (source.ref, None)  # hidden, which is not deleted
        measured = ok("transform", "--model", f"{mine}@v1", "--eval", "dev.jsonl")
        assert (measured["status"], "wer" in measured["metrics"]) == ("unchanged", True)
        assert "wer" not in team.client.get_run(run.info.run_id).data.metrics
        assert "wer" in team.client.get_run(measured["notes"][-1].split()[-1].rstrip(".")).data.metrics


def test_read_is_enough_to_export_for_a_model(team, source, reader):
    torch.save({"outputs": torch.ones(2, 8, 5, 2), "reference": torch.zeros(2, 8, 5, 2)}, "poses.pt")

    made = ok("export", "poses", "poses.pt", "--chunk-frames", 4, "--model", source.ref)

    [run] = runs_of(team, f"modelops-{reader}")
    assert (run.info.run_id, run.info.status, run.data.params["model"]) == (made["run_id"], "FINISHED", source.ref)


def test_a_default_experiment_that_can_only_be_read_is_passed_over_as_is_a_namesakes(team, source, reader):
    with team.logged_in(ADMIN):
        default = team.client.get_experiment_by_name("modelops").experiment_id
        team.client.create_experiment(f"modelops-{reader}")
    team.grant(reader, "READ", experiment_id=default)

    assert Store.at().experiment.name == f"modelops-{reader}-2"

    team.grant(editor := team.new_user(), "EDIT", experiment_id=default)
    with team.logged_in(editor):
        assert (Store.at().experiment.id, Store.at().experiment.remark) == (default, None)


def test_a_write_that_would_be_refused_is_refused_before_any_work(team, source, reader, jasper_v1, monkeypatch):
    with team.logged_in(source.owner):
        team.client.create_registered_model(hidden := fresh("hidden"))
    monkeypatch.setattr("modelops.jobs.promotion.require_sound", lambda *args: pytest.fail("it was verified"))

    assert f"EDIT on the model {source.name}; or choose another name" in refusal("transform", "--model", source.ref)
    assert f"EDIT on the model {source.name}" in refusal("promote", source.ref, "--alias", "champion")
    assert "choose another name" in refusal("import", jasper_v1, "--name", hidden)
    assert runs_of(team, f"modelops-{reader}") == []
    assert team.client.get_registered_model(source.name).tags == {}
    with team.logged_in(reader, experiment=source.name):
        assert "MLFLOW_EXPERIMENT_NAME" in refusal("import", jasper_v1, "--name", unused := fresh("unused"))
        assert len(runs_of(team, source.name)) == 1
    assert not team.client.search_registered_models(f"name = '{unused}'")


def test_what_is_missing_is_named(team, source, reader, monkeypatch):
    typo = refusal("inspect", f"{source.name}x@v1")
    assert "or you may not read it" in typo and f"did you mean '{source.name}'?" in typo
    assert "its versions are v1" in fails(2, "inspect", f"{source.name}@v2")
    monkeypatch.setenv("MODELOPS_WEBHOOK_SECRET", "made-up-secret-for-tests")
    assert "an admin" in refusal("hooks", "install", "--url", "http://127.0.0.1:9/webhook")

    team.grant(outsider := team.new_user(), "READ", model=source.name)
    with team.logged_in(outsider):
        no_files = refusal("inspect", source.ref)
        assert "READ" in no_files and "experiment" in no_files
    monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", "not-the-password")
    wrong = refusal("status")
    assert f"credentials of '{reader}'" in wrong and "MLFLOW_TRACKING_PASSWORD" in wrong
    assert "not-the-password" not in wrong


def just_before_the_commit(monkeypatch, happen):
    """Once, after the files are stored and the job has seen that it has no version yet."""
    register = drafts.Draft._register

    def interrupted(*arguments):
        monkeypatch.setattr(drafts.Draft, "_register", register)
        happen()
        return register(*arguments)

    monkeypatch.setattr(drafts.Draft, "_register", interrupted)


def test_a_refusal_at_the_commit_leaves_no_files(team, source, reader, jasper_v1, monkeypatch):
    with team.logged_in(source.owner):
        team.client.create_registered_model(shared := fresh("shared"))
    team.grant(reader, "EDIT", model=shared)

    def revoke_the_right():
        assert stored_files(team, *runs_of(team, f"modelops-{reader}"))
        grant = {"username": reader, "resource_type": "registered_model", "resource_id": shared}
        team.as_admin("3.0/mlflow/users/permissions/revoke", **grant)

    just_before_the_commit(monkeypatch, revoke_the_right)

    assert f"EDIT on the model {shared}" in refusal("import", jasper_v1, "--name", shared)
    [run] = runs_of(team, f"modelops-{reader}")
    assert (run.info.status, stored_files(team, run)) == ("FAILED", [])
    assert not team.client.search_logged_models([run.info.experiment_id])


def test_a_duplicate_that_its_maker_may_not_delete_keeps_its_files(team, source, reader, jasper_v1, monkeypatch):
    with team.logged_in(source.owner):
        team.client.create_registered_model(shared := fresh("shared"))
    team.grant(reader, "EDIT", model=shared)
    command = ("import", jasper_v1, "--name", shared)
    just_before_the_commit(monkeypatch, lambda: ok(*command))

    assert ok(*command)["version"] == 1
    assert ok("verify", f"{shared}@v2")["ok"]
    assert [run.info.status for run in runs_of(team, f"modelops-{reader}")] == ["FINISHED"] * 2


def test_doctor_passes_and_says_what_it_could_not_check(team, source, reader, monkeypatch):
    monkeypatch.delenv("MLFLOW_S3_ENDPOINT_URL")

    def checks():
        return {check["name"]: (check["outcome"], check["detail"]) for check in ok("doctor")["checks"]}

    first = checks()
    assert first["webhook"] == ("not run", "only an admin may see webhooks.")
    assert first["artifacts"][0] == first["experiment"][0] == "not run"
    assert f"'modelops-{reader}'" in first["experiment"][1]
    assert team.client.get_experiment_by_name(f"modelops-{reader}") is None

    experiment_id = Store.at().experiment_id
    assert checks()["artifacts"][0] == "passed"

    team.grant(editor := team.new_user(), "EDIT", experiment_id=experiment_id)
    with team.logged_in(editor, experiment=f"modelops-{reader}"):
        outcome, detail = checks()["artifacts"]
        assert outcome == "warning" and "may not delete" in detail


def reconcile(code=0):
    ran = cli("hooks", "reconcile", "--rules", "rules.yaml", "--wait", "--json", "--debug")
    assert ran.code == code, ran.stderr
    return ran.json


def test_a_worker_with_read_keeps_its_outcomes_in_the_queue_and_repeats_none(team, source, reader):
    mine, other = fresh("mine"), fresh("mine")
    rules = [
        {"name": "own", "model": source.name, "to": "v2", "destination": mine, "alias": "candidate"},
        {"name": "theirs", "model": source.name, "to": "v2"},
    ]
    write_rules(json.dumps({"rules": rules}))

    ended = {job["rule"]: job for job in reconcile(code=4)["jobs"]}

    assert (ended["own"]["status"], ended["own"]["result"], ended["own"]["attempts"]) == ("created", f"{mine}@v1", 1)
    assert (ended["theirs"]["state"], ended["theirs"]["attempts"]) == ("failed", 1)
    assert f"EDIT on the model {source.name}" in ended["theirs"]["hint"]
    assert not [key for key in team.client.get_model_version(source.name, "1").tags if "hook" in key]
    again = ok("hooks", "reconcile")
    assert (again["jobs"], again["settled"]) == ([], 2)

    rules[1]["destination"] = other
    write_rules(json.dumps({"rules": rules}))
    assert [job["rule"] for job in ok("hooks", "reconcile")["jobs"]] == ["theirs"]


def test_a_job_that_is_refused_before_it_reads_its_rule_is_not_queued_again(source, reader, monkeypatch):
    def refuse(*args):
        raise PermanentError("the token has expired.")

    monkeypatch.setattr(jobs, "find_version", refuse)
    write_rules(json.dumps({"rules": [{"name": "own", "model": source.name, "to": "v2"}]}))

    assert [job["attempts"] for job in reconcile(code=4)["jobs"]] == [1]
    assert ok("hooks", "reconcile")["jobs"] == []


def test_an_alias_history_fits_in_postgresql_whatever_the_users_name(team, jasper_v1):
    with team.logged_in(team.new_user("名" * 120)):
        # MLflow's proxy cannot log such a user in, so the files are on this disk.
        experiment_id = team.client.create_experiment(name := fresh("jasper"), Path("files").absolute().as_uri())
        run = team.client.create_run(experiment_id).info
        team.client.log_artifact(run.run_id, jasper_v1)
        team.client.create_registered_model(name)
        store = Store.at()
        versions = [Version.of(team.client.create_model_version(name, run.artifact_uri, run.run_id)) for _ in range(2)]
        for turn in range(12):  # as JSON, each with its user, these took more than a tag's 5,000 characters
            Alias.read(store, name, "champion").move_to(versions[turn % 2])

        assert ok("rollback", name, "--alias", "champion")["version"] == 1
        assert "名" * 64 in team.client.get_model_version(name, "1").tags["modelops.alias.champion"]


def test_a_registry_on_another_server_is_given_the_files_location(team, reader, s3_store, jasper_v1, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", s3_store.uri)
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", team.url)
    command = ("import", jasper_v1, "--name", name := fresh("apart"))

    made = ok(*command)

    assert (made["status"], made["warnings"]) == ("created", [])
    assert team.client.get_model_version(name, "1").source.startswith("s3://")
    # A run that looks abandoned must still be known to have a version, though the registry would not take its id.
    s3_store.client.update_run(made["run_id"], "RUNNING")
    ok(*command, "--force")
    assert ok(*command)["run_id"] == made["run_id"]
    assert ok("verify", f"{name}@v1")["ok"]

    monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", ADMIN)  # whose links are not checked, as without authentication
    assert ok(*command, "--force")["run_id"] == team.client.get_model_version(name, "3").run_id

    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "on disk")
    monkeypatch.setattr("modelops.operations.import_checkpoint.write_import", lambda *args: pytest.fail("it copied"))
    assert "whose location is a bucket" in refusal(*command, "--force")
    assert not list(Path(s3_store.uri.removeprefix("sqlite:///")).parent.rglob("jasper.pt"))
