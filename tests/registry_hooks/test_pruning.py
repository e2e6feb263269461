"""`gc` prunes the queue, and nothing that it prunes runs again."""

import fcntl
import shutil
from pathlib import Path

import pytest
import torch

from modelops.registry.client.hook_tags import HookOutcome
from registry_hooks.database import DEFAULT_FILE, LockTakenError
from registry_hooks.queue import Task
from tests.registry_hooks.support import MIGRATE, register, write_rules
from tests.support.command_line import cli, ok

pytestmark = pytest.mark.slow

COLLECT = ("gc", "--older-than", "0", "--yes")


def sources(queue):
    return sorted(job.task.source for job in queue.jobs())


def test_only_jobs_that_no_sweep_and_no_retry_needs_are_pruned(store, queue, jasper_v1, empty_database):
    torch.save({"w": torch.ones(1)}, "other.pt")
    Path("broken.pt").write_text("not a checkpoint")
    files = {
        "done": jasper_v1,
        "untagged": jasper_v1,
        "skipped": "other.pt",
        "failed": "broken.pt",
        "gone": "broken.pt",
    }
    for name, file in files.items():
        register(store.client, f"jasper-{name}", file)
    write_rules(MIGRATE)
    assert cli("hooks", "reconcile", "--wait").code == 2
    # As for a source that the worker may not tag.
    store.client.delete_model_version_tag("jasper-untagged", "1", "modelops.hook.migrate")
    store.client.delete_registered_model("jasper-gone")
    queue.add_jobs([Task("later", "jasper-waiting", 1, "id")])

    elsewhere = ok(*COLLECT, "--tracking-uri", f"sqlite:///{shutil.copy(empty_database, 'other.db')}")
    assert "is known to be for this store" in elsewhere["warnings"][0]
    assert elsewhere["pruned"] == {"hook job": 0, "lock file": 1}
    assert ok("gc", "--yes")["pruned"] == {"hook job": 0, "lock file": 0}
    assert "To prune: 2 hook jobs." in cli("gc", "--older-than", "0").stdout
    assert len(sources(queue)) == 6

    assert ok(*COLLECT)["pruned"] == {"hook job": 2, "lock file": 0}
    assert sources(queue) == [f"jasper-{name}@v1" for name in ("failed", "skipped", "untagged", "waiting")]
    assert ok("hooks", "reconcile")["jobs"] == []


def test_a_job_that_is_queued_again_meanwhile_is_not_pruned(store, queue, jasper_v1, monkeypatch):
    monkeypatch.setattr("registry_hooks.jobs.attempt", lambda *_: HookOutcome("skipped"))
    register(store.client, "jasper", jasper_v1)
    ok("hooks", "reconcile", "--wait", "--rules", write_rules(MIGRATE))
    listed = queue.jobs()
    queue.run_again(listed)
    assert (queue.forget_jobs(listed), sources(queue)) == (0, ["jasper@v1"])


def test_a_living_workers_lock_file_stays(store, queue):
    with queue.database.lock("worker dead"):
        pass
    with queue.database.lock("worker alive"):
        assert ok("gc", "--yes")["pruned"]["lock file"] == 0
        assert "To prune: 1 lock file." in cli("gc", "--older-than", "0").stdout
        assert ok(*COLLECT)["pruned"]["lock file"] == 1
        with pytest.raises(LockTakenError), queue.database.lock("worker alive", wait=False):
            pass


def test_a_lock_whose_file_is_pruned_as_it_is_taken_still_excludes_others(queue, monkeypatch):
    real = fcntl.flock

    def prune_first(*args):
        monkeypatch.setattr(fcntl, "flock", real)
        assert queue.database.prune_locks(1 << 60, delete=True) == 1
        real(*args)

    monkeypatch.setattr(fcntl, "flock", prune_first)
    with queue.database.lock("worker"), pytest.raises(LockTakenError), queue.database.lock("worker", wait=False):
        pass


def test_gc_makes_no_queue_and_a_broken_one_is_only_a_warning(store):
    assert ok(*COLLECT)["pruned"] == {} and not list(Path().iterdir())
    Path(DEFAULT_FILE).write_text("not a database, though long enough to be taken for one" * 9)
    assert "Pruning the hooks failed" in ok(*COLLECT)["warnings"][0]
