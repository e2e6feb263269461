import json
from pathlib import Path

import pytest

from modelops.base.errors import StoreError
from registry_hooks import jobs, worker
from tests.registry_hooks.support import MIGRATE, holder, register, tags_of, write_rules
from tests.support.command_line import cli, fails, modules_imported_by, ok

pytestmark = [pytest.mark.usefixtures("store"), pytest.mark.slow]


def reconcile(code=0):
    ran = cli("hooks", "reconcile", "--rules", "rules.yaml", "--wait", "--json", "--debug")
    assert ran.code == code, ran.stderr
    return ran.json


def endings(reply):
    return sorted((job["rule"], job["source"], job["status"] or job["state"]) for job in reply["jobs"])


def forget_the_queue():
    for path in Path().glob("modelops-queue.db*"):
        if path.is_file():
            path.unlink()


def test_a_registry_is_migrated_once_past_its_failures(store, jasper_v1):
    write_rules(MIGRATE)
    Path("broken.pt").write_bytes(b"not a checkpoint")
    register(store.client, "jasper", "broken.pt")
    register(store.client, "jasper", jasper_v1)
    register(store.client, "other", jasper_v1)

    first = reconcile(code=2)

    assert endings(first) == [("migrate", "jasper@v1", "failed"), ("migrate", "jasper@v2", "created")]
    assert (first["versions"], first["counts"]) == (3, {"failed": 1, "done": 1})
    assert (store.versions(), store.versions("other"), holder(store, "candidate")) == ([1, 2, 3], [1], 3)
    assert tags_of(store, 3)["modelops.layout"] == "jasper:v2"
    [failed] = ok("hooks", "jobs", "--failed")["jobs"]
    assert failed["attempts"] == 1
    assert "broken.pt" in failed["error"]
    assert json.loads(tags_of(store, 1)["modelops.hook.migrate"])["reason"] == failed["error"]
    assert "jasper@v2  done    created jasper@v3" in cli("hooks", "jobs").stdout

    second = reconcile()

    assert (second["jobs"], second["settled"], store.versions()) == ([], 2, [1, 2, 3])
    assert "1 job failed earlier" in second["warnings"][0]


def test_a_dry_run_reads_layouts_and_writes_nothing(store, jasper_v1):
    write_rules(MIGRATE)
    register(store.client, "jasper", jasper_v1)
    ok("transform", "--model", jasper_v1, "--output", "new.pt")
    register(store.client, "jasper", "new.pt")
    files = set(Path().iterdir())

    reply = ok("hooks", "reconcile", "--dry-run")

    assert endings(reply) == [("migrate", "jasper@v1", "planned"), ("migrate", "jasper@v2", "skipped")]
    assert (store.versions(), tags_of(store, 1), set(Path().iterdir())) == ([1, 2], {}, files)
    assert store.client.get_experiment_by_name("modelops") is None


def test_without_wait_jobs_are_only_queued_and_only_once(store, jasper_v1):
    write_rules(MIGRATE)
    register(store.client, "jasper", jasper_v1)

    for _ in range(2):
        assert endings(ok("hooks", "reconcile")) == [("migrate", "jasper@v1", "queued")]

    assert (len(ok("hooks", "jobs")["jobs"]), store.versions()) == (1, [1])
    assert endings(reconcile()) == [("migrate", "jasper@v1", "created")]


def test_a_sweep_reaches_the_last_page(store, monkeypatch):
    write_rules("rules: [{name: all, model: '*', to: v2}]")
    for _ in range(5):
        register(store.client, "jasper", source="s3://unread/x.pt")
    search = type(store.client).search_model_versions
    monkeypatch.setattr(
        type(store.client), "search_model_versions", lambda client, text, size, *rest: search(client, text, 2, *rest)
    )

    assert ok("hooks", "reconcile")["counts"] == {"queued": 5}


def test_a_version_that_has_been_seen_is_not_opened_again(store, jasper_v1, monkeypatch):
    write_rules(MIGRATE.replace("jasper:v1", "jasper:v2"))
    register(store.client, "jasper", jasper_v1)
    assert endings(reconcile()) == [("migrate", "jasper@v1", "skipped")]
    monkeypatch.delattr(jobs, "open_source")

    assert reconcile()["jobs"] == ok("hooks", "jobs")["jobs"] == []
    assert ok("hooks", "jobs", "--all")["jobs"][0]["note"] == "its layout is jasper:v1."
    assert tags_of(store, 1) == {}


def test_a_deleted_result_stays_deleted_without_the_queue_and_under_a_renamed_rule(store, jasper_v1):
    write_rules(MIGRATE)
    register(store.client, "jasper", jasper_v1)
    reconcile()
    store.client.delete_model_version("jasper", "2")

    assert reconcile()["jobs"] == []
    forget_the_queue()
    assert reconcile()["jobs"] == []
    write_rules(MIGRATE.replace("migrate", "renamed").replace("candidate", "next"))
    assert endings(reconcile()) == [("renamed", "jasper@v1", "deleted")]
    assert store.versions() == [1]


def test_a_model_that_is_deleted_and_made_again_is_new_work(store, jasper_v1):
    write_rules(MIGRATE)
    for _ in range(2):
        register(store.client, "jasper", jasper_v1)
        assert endings(reconcile()) == [("migrate", "jasper@v1", "created")]
        store.client.delete_registered_model("jasper")


def test_two_rules_that_feed_each_other_run_once_each(store, jasper_v1):
    write_rules("""
        rules:
          - {name: halve, model: wide, steps: [{step: cast, with: {dtype: float16}}], destination: narrow}
          - {name: widen, model: narrow, steps: [{step: cast, with: {dtype: float32}}], destination: wide}
    """)
    register(store.client, "wide", jasper_v1)

    assert endings(reconcile()) == [("halve", "wide@v1", "created"), ("widen", "narrow@v1", "created")]

    assert json.loads(tags_of(store, 1, "narrow")["modelops.rules"]) == ["halve"]
    assert json.loads(tags_of(store, 2, "wide")["modelops.rules"]) == ["halve", "widen"]
    forget_the_queue()
    assert (reconcile()["jobs"], store.versions("wide"), store.versions("narrow")) == ([], [1, 2], [1])


def test_a_copied_source_is_new_work_and_a_copied_result_is_not(store, jasper_v1):
    write_rules("rules: [{name: migrate, model: 'jasper*', to: v2}]")
    register(store.client, "jasper", jasper_v1)
    reconcile()
    store.client.copy_model_version("models:/jasper/1", "jasper-source")
    store.client.copy_model_version("models:/jasper/2", "jasper-result")

    assert endings(reconcile()) == [("migrate", "jasper-source@v1", "created")]
    assert (store.versions("jasper-source"), store.versions("jasper-result")) == ([1, 2], [1])


def test_alias_and_tag_rules_catch_up_with_what_is_set_now(store, jasper_v1):
    write_rules("""
        rules:
          - {name: on-alias, model: jasper, event: {alias: champion}, to: v2, destination: "{model}-prod"}
          - {name: on-tag, model: jasper, event: tag, tags: {reviewed: yes}, to: v2, destination: "{model}-good"}
    """)
    register(store.client, "jasper", jasper_v1, tags={"reviewed": "no"})
    register(store.client, "jasper", jasper_v1, tags={"reviewed": "Yes"})
    store.client.set_registered_model_alias("jasper", "champion", "1")
    store.client.set_registered_model_alias("jasper", "other", "2")

    assert endings(reconcile()) == [("on-alias", "jasper@v1", "created"), ("on-tag", "jasper@v2", "created")]
    assert store.versions("jasper-prod") == store.versions("jasper-good") == [1]


def test_a_gate_on_a_metric_that_was_not_measured_fails_until_the_rule_is_mended(store, jasper_v1):
    write_rules(MIGRATE + "    require: ['wer<=0.05']\n")
    register(store.client, "jasper", jasper_v1)

    assert "wer was not measured" in reconcile(code=3)["jobs"][0]["error"]
    assert (store.versions(), holder(store, "candidate")) == ([1], 0)

    write_rules(MIGRATE + "    require: ['tensors.changed==0']\n")
    assert endings(reconcile()) == [("migrate", "jasper@v1", "created")]
    assert json.loads(tags_of(store, 1)["modelops.hook.migrate"])["status"] == "created"


def test_retry_runs_a_failed_job_by_the_rules_of_now(store, jasper_v1):
    write_rules(MIGRATE)
    register(store.client, "jasper", source=jasper_v1)
    [job] = reconcile(code=2)["jobs"]
    write_rules(MIGRATE + "allow_sources: [.]\n")

    assert "no failed job has" in fails(2, "hooks", "retry", "jasper@v9")
    assert endings(ok("hooks", "retry", job["id"])) == [("migrate", "jasper@v1", "queued")]

    assert endings(reconcile()) == [("migrate", "jasper@v1", "created")]
    assert ok("hooks", "retry")["jobs"] == []


def test_a_passing_fault_is_retried_and_a_lasting_one_by_the_next_sweep(store, jasper_v1, monkeypatch):
    write_rules(MIGRATE)
    register(store.client, "jasper", jasper_v1)
    faults, run_transform = [StoreError("the storage is away.")] * 5, jobs.run_transform

    def unreliable(*args):
        if faults:
            raise faults.pop()
        return run_transform(*args)

    monkeypatch.setattr(jobs, "run_transform", unreliable)
    monkeypatch.setattr(worker, "PAUSES", (0.01, 0.02))

    [job] = reconcile(code=4)["jobs"]
    assert (job["attempts"], job["error"]) == (3, "the storage is away.")
    assert "the storage is away." in tags_of(store, 1)["modelops.hook.migrate"]

    [job] = reconcile()["jobs"]
    assert (job["attempts"], job["status"], store.versions()) == (3, "created", [1, 2])


def test_listing_jobs_creates_no_queue():
    assert ok("hooks", "jobs") == ok("hooks", "retry") == {"jobs": []}
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("url", "code", "words"),
    [
        ("nonsense", 2, "not a database URL"),
        ("mysql://ann:hunter2@127.0.0.1/queue", 2, "neither a PostgreSQL"),
        ("postgres://ann:hunter2@127.0.0.1:{port}/queue", 4, "cannot open the queue at postgresql://127.0.0.1"),
    ],
)
def test_an_unusable_queue_is_named_without_its_password(url, code, words, monkeypatch, closed_port):
    write_rules(MIGRATE)
    monkeypatch.setenv("MODELOPS_QUEUE_URL", url.format(port=closed_port))
    for command in ("jobs", "reconcile", "worker"):
        message = fails(code, "hooks", command)
        assert words in message
        assert "hunter2" not in message


def test_help_imports_nothing_heavy():
    assert not modules_imported_by("hooks", "--help") & {"dbos", "fastapi", "mlflow", "numpy", "sqlalchemy", "uvicorn"}
