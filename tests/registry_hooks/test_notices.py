"""Who hears of a failed job, and which failures are tried again."""

import json
import re
import threading
from dataclasses import replace

import pytest

from modelops.base.errors import PermanentError, StoreError
from modelops.registry.client.hook_tags import HookOutcome
from modelops.registry.client.store import Store
from registry_hooks import jobs, notices, service
from registry_hooks import worker as worker_module
from registry_hooks.limits import MAX_DEATHS
from registry_hooks.queue import Task
from registry_hooks.rules_file import read_rules
from registry_hooks.worker import Worker
from tests.registry_hooks.support import MIGRATE, register, write_rules
from tests.support.command_line import cli, fails, ok
from tests.support.small_server import small_server

pytestmark = pytest.mark.slow

WAIT = ("hooks", "reconcile", "--wait")
TASK, FAILED = Task("migrate", "jasper", 1, "id"), HookOutcome("failed", reason="no.", exit_code=2, rule_key="key")


@pytest.fixture
def posted(monkeypatch):
    """The bodies that reach MODELOPS_NOTIFY_URL."""
    bodies = []
    with small_server(lambda request: (bodies.append(json.loads(request.body)), (200, "ok"))[1]) as url:
        monkeypatch.setenv("MODELOPS_NOTIFY_URL", f" {url}/hook\n")
        yield bodies


@pytest.fixture
def source(store, queue, jasper_v1, monkeypatch):
    monkeypatch.setattr(worker_module, "PAUSES", (0.01,))
    write_rules(MIGRATE)
    return register(store.client, "jasper", jasper_v1)


def failing(error):
    def fail(*_):
        raise error

    return fail


def test_a_failed_gate_is_posted_once_and_fails_the_check_until_it_is_mended(source, posted):
    write_rules(MIGRATE + "    require: wer<=0.1")
    assert (cli(*WAIT).code, cli(*WAIT).code) == (3, 0)
    assert ok("gc", "--older-than", "0", "--yes")["pruned"]["hook job"] == 0
    ok(*WAIT)

    [notice], [job] = posted, ok("hooks", "jobs")["jobs"]
    assert (notice["rule"], notice["source"], notice["link"]) == ("migrate", "jasper@v1", None)
    assert notice["reason"] == job["error"] and "wer was not measured" in notice["text"]
    assert f"hooks retry {job['id']}" in notice["text"]
    assert cli("hooks", "jobs", "--check").code == 3

    write_rules(MIGRATE)
    ok(*WAIT)
    assert len(posted) == 1 and ok("hooks", "jobs", "--check")


def test_an_outage_is_posted_when_the_attempts_run_out_and_not_by_later_sweeps(source, posted, monkeypatch):
    monkeypatch.setattr(jobs, "_apply", failing(StoreError("S3 is away.")))
    for _ in range(2):
        [job] = cli(*WAIT, "--json").json["jobs"]
        assert (job["attempts"], job["retryable"]) == (2, True)
    assert [(notice["reason"], notice["retryable"]) for notice in posted] == [("S3 is away.", True)]


def test_an_outage_that_passes_is_not_posted(source, posted, monkeypatch):
    endings = [HookOutcome("skipped"), jobs.failure(StoreError("S3 is away."))]
    monkeypatch.setattr(jobs, "attempt", lambda *_: endings.pop())
    ok(*WAIT)
    assert (endings, posted) == ([], [])


@pytest.mark.parametrize("where", ["_apply", "find_version"])
def test_a_refusal_gets_one_attempt_and_waits_for_retry(source, posted, monkeypatch, where):
    monkeypatch.setattr(jobs, where, failing(PermanentError("403.")))
    [job] = cli(*WAIT, "--json").json["jobs"]
    assert (job["attempts"], job["exit_code"], job["retryable"]) == (1, 4, False)
    assert ok(*WAIT)["jobs"] == [] and len(posted) == 1

    ok("hooks", "retry")
    assert cli(*WAIT).code == 4 and len(posted) == 2


def test_release_1s_outages_are_still_retried():
    assert HookOutcome.of({"status": "failed", "reason": "away", "exit_code": 4, "format": 1}).retryable


@pytest.mark.parametrize(("error", "is_repeated_soon"), [(StoreError("away."), True), (PermanentError("401."), False)])
def test_a_refused_sweep_keeps_to_its_usual_interval(source, queue, monkeypatch, error, is_repeated_soon):
    monkeypatch.setattr(service, "all_versions", failing(error))
    assert service._sweep(Worker(Store.at(), queue, read_rules("rules.yaml"))) != is_repeated_soon


def test_a_job_that_keeps_killing_workers_is_posted(source, queue, posted):
    queue.add_jobs([task := Task.of("migrate", source)])
    queue.client.update_workflow_attributes(task.id, {"deaths": MAX_DEATHS - 1})
    with queue.database.engine.begin() as connection:
        connection.exec_driver_sql("UPDATE workflow_status SET status = 'PENDING', executor_id = 'a dead worker'")
    assert cli(*WAIT).code == 1
    assert ["died 5 times" in notice["reason"] for notice in posted] == [True]


def test_another_failure_or_one_after_a_success_is_posted_too(queue, posted):
    queue.add_jobs([TASK])
    edited = replace(FAILED, rule_key="edited")
    for outcome in (FAILED, replace(FAILED, reason="in other words."), edited, HookOutcome("created"), edited):
        notices.notify(Store.at(), queue, TASK, outcome)
    assert [notice["reason"] for notice in posted] == ["no."] * 3


def test_users_text_stays_text_and_the_link_has_no_password():
    name, reason = "<!channel> a&b", "`x` [here](http://a.example) <http://a.example|b>\n# @everyone *\x1b" + "y" * 2000
    store = Store.at("https://ana:secret@mlflow.example/team/")
    notice = notices.notice(store, replace(TASK, name=name), replace(FAILED, reason=reason))

    assert (notice["source"], notice["reason"]) == (f"{name}@v1", reason)
    assert notice["link"] == "https://mlflow.example/team/#/models/%3C%21channel%3E%20a%26b/versions/1"
    assert not re.search(r"[<>\x1b]|@everyone", notice["text"]) and len(notice["text"]) < 1000
    outside_code_spans = re.sub(r"`[^`\n]+`", "_", notice["text"]).splitlines()
    assert outside_code_spans == [
        "modelops: the rule _ failed on _.",
        "_",
        "Once the cause is mended, run _.",
        notice["link"],
    ]


@pytest.mark.parametrize("fault", ["answered 500", "answered 302", "did not answer", "failed", "not an http"])
def test_a_notice_that_cannot_be_sent_is_logged_without_its_url(queue, closed_port, monkeypatch, fault):
    calls, logged, may_answer = [], [], threading.Event()

    def answer(request):
        calls.append(request.path)
        return int(fault[-3:]) if fault.startswith("answered") else may_answer.wait(60) and 200, ""

    monkeypatch.setattr(notices.log, "warning", lambda text, *args: logged.append(text % args))
    if fault == "did not answer":
        monkeypatch.setattr(notices, "NOTICE_SECONDS", 0.05)
    queue.add_jobs([TASK])
    with small_server(answer) as url:
        url = {"failed": f"http://127.0.0.1:{closed_port}", "not an http": "127.0.0.1"}.get(fault, url)
        monkeypatch.setenv("MODELOPS_NOTIFY_URL", f"{url}/secret")
        notices.notify(Store.at(), queue, TASK, FAILED)
        may_answer.set()

    [line] = logged
    assert fault in line and "secret" not in line and len(calls) <= 1
    assert queue.last_notice(TASK) is None


def test_a_bad_url_is_named_at_the_start_and_leaves_the_jobs_own_error(source, monkeypatch):
    monkeypatch.setenv("MODELOPS_NOTIFY_URL", "chat")
    monkeypatch.setattr(jobs, "attempt", lambda *_: FAILED)
    ran = cli(*WAIT, "--json")
    assert (ran.code, ran.json["jobs"][0]["error"]) == (2, "no.")
    assert "no notice of a failed job will be sent" in ran.stderr and "the notice was not sent" in ran.stderr


def test_a_results_warnings_reach_the_log_and_the_list_of_jobs(source, posted, monkeypatch):
    monkeypatch.setattr("modelops.jobs.register.tidy_up", lambda *_: ["See https://ana:secret@host/a."])
    assert "WARNING migrate on jasper@v1: See https://host/a." in cli(*WAIT).stderr
    assert "See https://host/a." in ok("hooks", "jobs", "--check")["jobs"][0]["warnings"]
    assert "Warning: See https://host/a." in cli("hooks", "jobs").stdout and posted == []


def test_a_check_does_not_pass_for_want_of_a_queue():
    assert "there is no queue" in fails(2, "hooks", "jobs", "--check")
