import threading
from datetime import timedelta

import pytest

from modelops.registry.client.hook_tags import HookOutcome
from modelops.registry.client.store import Store
from registry_hooks import jobs
from registry_hooks import queue as queue_module
from registry_hooks import worker as worker_module
from registry_hooks.events import Event
from registry_hooks.limits import MAX_DEATHS
from registry_hooks.queue import Task
from registry_hooks.rules_file import read_rules
from registry_hooks.worker import Worker
from tests.registry_hooks.support import MIGRATE, register, tags_of, write_rules
from tests.support.command_line import ok
from tests.support.servers import wait_for

pytestmark = pytest.mark.slow


@pytest.fixture
def worker(store, queue):
    return Worker(Store.at(), queue, read_rules(write_rules(MIGRATE)))


def drained(queue):
    return not queue.client.list_workflows(status=["ENQUEUED", "PENDING"])


def test_repeated_and_reordered_events_give_one_job_and_one_version(worker, store, queue, jasper_v1, monkeypatch):
    register(store.client, "jasper", jasper_v1)
    events = [Event("alias", "jasper", 1, "best"), Event("version", "jasper", 2), *[Event("version", "jasper", 1)] * 5]
    queue.add_events({f"delivery-{index}": event for index, event in enumerate(events)})

    with worker.running():
        wait_for(lambda: drained(queue), "the queue to drain")

    assert ([job.outcome.status for job in queue.jobs()], store.versions()) == (["created"], [1, 2])
    queue.forget_old_events()
    assert len(queue.client.list_workflows()) == 8
    monkeypatch.setattr(queue_module, "_EVENTS_KEPT", timedelta(minutes=-1))
    queue.forget_old_events()
    assert [found.name for found in queue.client.list_workflows()] == ["jobs"]


def test_no_more_jobs_run_at_once_than_the_concurrency(worker, queue, monkeypatch):
    running, most, together = set(), [], threading.Barrier(3, timeout=60)

    def attempt(store, rules, task):
        running.add(task)
        together.wait()
        most.append(len(running))
        together.wait()
        running.remove(task)
        return HookOutcome("skipped")

    monkeypatch.setattr(jobs, "attempt", attempt)
    queue.add_jobs([Task("migrate", "jasper", number, str(number)) for number in range(9)])

    with worker.running(3):
        wait_for(lambda: drained(queue), "the queue to drain")

    assert most == [3] * 9


def test_a_job_that_waits_to_try_again_shows_why(worker, queue, monkeypatch):
    endings, may_go_on = (
        [HookOutcome("skipped"), HookOutcome("failed", reason="S3 is away.", exit_code=4)],
        threading.Event(),
    )
    monkeypatch.setattr(jobs, "attempt", lambda *_: (len(endings) == 2 or may_go_on.wait(60)) and endings.pop())
    monkeypatch.setattr(worker_module, "PAUSES", (0.01,))
    queue.add_jobs([Task("migrate", "jasper", 1, "id")])

    with worker.running():
        wait_for(lambda: ok("hooks", "jobs")["jobs"][0]["attempts"], "the first attempt")
        [job] = ok("hooks", "jobs")["jobs"]
        may_go_on.set()
        wait_for(lambda: drained(queue), "the queue to drain")

    assert (job["state"], job["error"]) == ("running", "S3 is away.")


def test_a_job_that_keeps_killing_workers_is_given_up_until_it_is_retried(worker, store, queue, jasper_v1):
    task = Task.of("migrate", register(store.client, "jasper", jasper_v1))
    queue.add_jobs([task])
    queue.client.update_workflow_attributes(task.id, {"deaths": MAX_DEATHS - 1})
    with queue.database.engine.begin() as connection:
        connection.exec_driver_sql("UPDATE workflow_status SET status = 'PENDING', executor_id = 'a dead worker'")

    with worker.running():
        wait_for(lambda: "died 5 times" in tags_of(store, 1).get("modelops.hook.migrate", ""), "the reason")
        assert ok("hooks", "reconcile")["jobs"] == []
        assert len(ok("hooks", "retry", "migrate")["jobs"]) == 1
        wait_for(lambda: drained(queue), "the queue to drain")

    assert store.versions() == [1, 2]
