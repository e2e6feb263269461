"""What `gc` lists and deletes, and what it leaves because of its age, its job or its maker."""

import sqlite3
from contextlib import closing
from datetime import timedelta
from pathlib import Path
from unittest import mock

import pytest

import modelops
from examples import make_poses
from modelops.base.errors import InputError, PermanentError
from modelops.jobs import reclaim
from modelops.operations.gc import parse_age
from modelops.registry.client.store import Store
from modelops.registry.gc import holdings
from modelops.registry.publish import drafts, export_runs
from modelops.storage.local import LocalLocation
from modelops.storage.s3.client import s3_client
from tests.registry.gc.support import NOW, Stored, abandon, collect, files_in, reasons
from tests.support.command_line import cli, fails, ok

pytestmark = pytest.mark.slow

HALVE = ("transform", "--apply", "cast", "--dtype", "float16", "--model")


def backdate(hours):
    shift = hours * 3_600_000
    with closing(sqlite3.connect(Store.at().database)) as database, database:
        database.execute("UPDATE runs SET start_time = start_time - ?, end_time = end_time - ?", (shift, shift))
        database.execute("UPDATE logged_models SET last_updated_timestamp_ms = last_updated_timestamp_ms - ?", (shift,))


def test_a_deleted_parent_is_listed_then_freed_and_its_report_and_lineage_stay(any_store, tiny):
    name, client = any_store.name, any_store.client
    ok("import", tiny, "--name", name)
    ok(*HALVE, f"{name}@v1")
    parent = Stored.of(client, name)
    files = parent.files()
    parent.delete_version()

    def own(reply):  # the server is shared
        return [folder for folder in reply["unused"] if folder["name"].startswith(f"{name}@")]

    [listed] = own(ok(*NOW))
    assert (listed["name"], listed["status"], listed["model_id"]) == (f"{name}@v1", "unused", parent.model_id)
    assert (listed["bytes"], listed["files"]) == (sum(files.values()), len(files))
    assert parent.files() == files

    assert own(collect()) == [listed | {"status": "deleted"}]
    assert parent.files() == {}
    assert own(ok(*NOW)) == []
    assert ok("verify", f"{name}@v2")["ok"]
    assert any_store.artifact(parent.run_id, "report.md")
    assert ok("lineage", f"{name}@v2")["ancestors"][0]["flag"] == "deleted"


def test_a_deleted_child_leaves_its_parents_page(net):
    ok(*HALVE, "net@v1")
    assert "net/versions/2" in net.client.get_model_version("net", "1").description
    Stored.of(net.client, "net", 2).delete_version()
    collect()
    assert "net/versions/2" not in net.client.get_model_version("net", "1").description


def test_the_text_says_what_would_go_and_the_python_verb_deletes_only_with_yes(net):
    size = sum(net.files().values())
    net.client.delete_registered_model("net")

    text = cli(*NOW).stdout
    assert "1 folder unused" in text and "was net@v1" in text and "--yes" in text
    listed = modelops.gc(older_than=timedelta())
    assert (listed.deleted, listed.bytes, net.path.exists()) == (False, size, True)
    with pytest.raises(InputError, match="True or False"):
        modelops.gc(older_than="0", yes="no")
    done = modelops.gc(older_than="0s", yes=True)
    assert (done.deleted, done.bytes, net.path.exists()) == (True, size, False)


def test_a_job_made_again_keeps_its_new_files_and_loses_the_old(net, tiny):
    net.delete_version()
    ok("import", tiny, "--name", "net")

    assert [folder["model_id"] for folder in collect()["unused"]] == [net.model_id]
    assert ok("verify", "net@v2")["ok"]


def test_what_is_younger_than_a_day_or_the_given_age_is_spared(net):
    net.delete_version()
    backdate(23)
    assert "newer than --older-than" in reasons(ok("gc", "--yes"))
    assert ok("gc", "--older-than", "22h")["unused"]
    backdate(2)
    assert ok("gc", "--yes", "--older-than", "26h")["unused"] == [] and net.files()
    assert ok("gc", "--yes")["unused"] and not net.files()


@pytest.mark.parametrize(("text", "hours"), [("0", 0), ("90m", 1.5), ("1.5d", 36), ("2w", 336)])
def test_ages_as_people_type_them(text, hours):
    assert parse_age(text) == timedelta(hours=hours)


@pytest.mark.parametrize("age", ["", "7", "-1d", "6M", "1 month", "1ms", "9" * 20 + "w", timedelta(days=-1), 7, None])
def test_an_age_that_could_be_misread_is_refused(age):
    with pytest.raises(InputError, match="not a length of time"):
        parse_age(age)


def test_gc_creates_no_store():
    assert "there is no MLflow store" in fails(2, "gc", "--yes")
    assert not list(Path().iterdir())


def test_models_that_others_logged_are_left_even_in_a_run_of_ours(net, tiny):
    client, experiment = net.client, net.client.get_run(net.run_id).info.experiment_id
    params = client.get_run(net.run_id).data.params
    others = [
        client.create_logged_model(experiment, "a", client.create_run(experiment).info.run_id, params=params),
        client.create_logged_model(experiment, "b", net.run_id),
        # As `log_model` makes it.
        client.create_logged_model(experiment, "c", net.run_id, {"mlflow.source.name": "train.py"}, params),
    ]
    for model in others:
        client.log_model_artifact(model.model_id, str(tiny))
    net.delete_version()

    assert [folder["model_id"] for folder in collect()["unused"]] == [net.model_id]
    assert collect()["unused"] == []
    assert all(files_in(model.artifact_location) for model in others)


@pytest.mark.parametrize("what", ["run", "experiment"])
def test_a_model_is_found_after_its_run_or_experiment_was_deleted_but_only_without_its_version(net, what):
    client = net.client
    client.delete_run(net.run_id) if what == "run" else client.delete_experiment(Store.at().experiment_id)
    assert collect()["in_use"] == 1 and net.files()
    net.delete_version()
    assert collect()["unused"] and not net.files()


def test_a_running_job_keeps_its_draft_and_the_parent_that_it_reads(net, monkeypatch):
    seen, upload = [], drafts.upload_folder

    def collect_midway(*args):
        upload(*args)
        net.delete_version()
        seen.append(modelops.gc(older_than="0", yes=True))

    monkeypatch.setattr(drafts, "upload_folder", collect_midway)
    ok(*HALVE, "net@v1")

    [(parent, draft)] = [found.spared for found in seen]
    assert "is reading it" in parent.reason and draft.reason == "its job is running."
    assert net.files() and ok("verify", "net@v2")["ok"]


def test_a_job_on_another_machine_counts_as_running_for_a_day(store, tiny):
    abandon("import", tiny, "--name", "net")
    run_id = store.runs()[0].info.run_id
    store.client.set_tag(run_id, "modelops.owner", "another-machine 1 abc")
    assert "another machine" in reasons(collect())
    store.client.set_terminated(run_id, "KILLED")  # as a rerun elsewhere leaves it
    assert "another machine" in reasons(collect())
    backdate(25)
    assert [folder["status"] for folder in ok("gc", "--yes")["unused"]] == ["deleted"]


def test_a_job_killed_just_after_its_commit_keeps_its_files(store, tiny):
    abandon("import", tiny, "--name", "net", at="modelops.jobs.register.finish_run")
    assert collect()["in_use"] == 1
    assert ok("verify", "net@v1")["ok"]


def test_an_abandoned_runs_files_and_uploads_go_and_other_uploads_stay(s3_store, bucket, tiny):
    abandon("import", tiny, "--name", "net")
    [before] = ok(*NOW)["unused"]
    s3, prefix = s3_client(), before["location"].removeprefix(f"s3://{bucket}/")
    for key in (f"{prefix}/data/big.pt", f"{prefix}-of-someone-else/big.pt"):
        upload = s3.create_multipart_upload(Bucket=bucket, Key=key)["UploadId"]
        s3.upload_part(Bucket=bucket, Key=key, UploadId=upload, PartNumber=1, Body=b"x" * 1000)

    [folder] = collect()["unused"]

    assert (folder["kind"], folder["uploads"], folder["bytes"]) == ("unfinished model", 1, before["bytes"] + 1000)
    assert before["files"] and files_in(folder["location"]) == {}
    assert [found["Key"] for found in s3.list_multipart_uploads(Bucket=bucket)["Uploads"]] == [key]
    s3.abort_multipart_upload(Bucket=bucket, Key=key, UploadId=upload)  # MinIO would list it for other buckets too
    assert [run.info.status for run in s3_store.runs()] == ["KILLED"]


@pytest.fixture
def export(store, tmp_path):
    make_poses.write(tmp_path, clips=1, frames=95, joints=3)
    return "export", "poses", "outputs.pt"


def test_an_abandoned_export_goes_and_a_finished_one_stays_even_if_its_run_is_reopened(store, export):
    abandon(*export, at="modelops.registry.publish.export_runs.elect")
    [folder] = collect()["unused"]
    assert folder["kind"] == "unfinished export" and folder["files"] and files_in(folder["location"]) == {}

    made = ok(*export)["run_id"]
    assert made != folder["run_id"] and collect()["unused"] == []
    store.client.set_terminated(made, "FAILED")
    assert collect()["unused"] == [] and store.artifact(made, "manifest.json")


def test_an_abandoned_export_that_a_rerun_finishes_meanwhile_stays(store, export):
    abandon(*export, at="modelops.registry.publish.export_runs.elect")
    run_id = store.runs()[0].info.run_id

    def finish_first(run):
        store.client.set_terminated(run_id, "FINISHED")
        return holdings.withdraw_export(run)

    with mock.patch.object(reclaim, "withdraw_export", finish_first):
        assert "being run again" in reasons(collect())
    assert ok(*export)["run_id"] == run_id and store.artifact(run_id, "manifest.json")


def test_an_abandoned_export_stays_while_a_rerun_may_elect_it(store, export, monkeypatch):
    abandon(*export, at="modelops.registry.publish.export_runs.elect")
    seen, elect = [], export_runs.elect
    monkeypatch.setattr(export_runs, "elect", lambda *args: (seen.append(collect()), elect(*args))[1])

    assert store.artifact(ok(*export)["run_id"], "manifest.json")
    assert seen[0]["unused"] == [] and "being run again" in reasons(seen[0])


@pytest.mark.parametrize("fault", [PermanentError("it is locked."), None], ids=["refused", "ignored"])
def test_a_deletion_that_fails_is_reported_stops_no_other_and_is_finished_by_a_rerun(net, fault):
    ok(*HALVE, "net@v1")
    child, remove = Stored.of(net.client, "net", 2), LocalLocation.remove
    net.client.delete_registered_model("net")

    def remove_only_the_child(folder):
        if folder.path == child.path:
            remove(folder)
        elif fault:
            raise fault

    with mock.patch.object(LocalLocation, "remove", remove_only_the_child):
        ran = cli(*NOW, "--yes", "--json")

    assert (ran.code, ran.json["retryable"]) == (4, False) and "error: gc did not finish" in ran.stderr
    assert [folder["status"] for folder in ran.json["unused"]] == ["failed", "deleted"]
    assert ran.json["bytes"] == ran.json["unused"][1]["bytes"]
    assert [folder["model_id"] for folder in collect()["unused"]] == [net.model_id]


def test_a_folder_that_was_replaced_by_a_link_is_not_followed(net, tmp_path):
    net.path.rename(tmp_path / "mine")
    net.path.symlink_to(tmp_path / "mine")
    net.delete_version()
    assert "not the folder that MLflow made" in reasons(collect())
    assert (tmp_path / "mine" / "MLmodel").exists()
