"""However many attempts there are, and however they end, a job has one complete FINISHED run."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from modelops.base.errors import StoreError
from modelops.operations.export_poses import export_poses
from modelops.registry.client.store import Store
from modelops.registry.publish import export_runs
from modelops.registry.publish.attempts import Attempt
from tests.exports.trees import run_tree, tree

pytestmark = pytest.mark.slow


def export(**settings):
    return export_poses("outputs.pt", preview=False, **settings)


def assert_only(registry, run_id):
    """Of the runs that are not deleted, that one is FINISHED and complete, and the others are over and empty."""
    runs = {run.info.run_id: run.info for run in registry.runs()}
    assert runs.pop(run_id).status == "FINISHED"
    assert len(run_tree(registry, run_id)) == 5
    for other in runs.values():
        assert other.status in ("FAILED", "KILLED")
        assert tree(Path(other.artifact_uri.removeprefix("file://"))) == {}


@contextmanager
def dying(monkeypatch, name):
    """The export stops dead after that function of `export_runs`, as if killed."""
    real = getattr(export_runs, name)

    def die(*args):
        real(*args)
        raise SystemExit

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(export_runs, name, die)
        patch.setattr(Attempt, "give_up", lambda *args, **kwargs: None)
        yield


def test_racers_that_all_get_to_the_election_report_one_run(store, poses, monkeypatch):
    ready, elect = threading.Barrier(8, timeout=120), export_runs.elect
    monkeypatch.setattr(export_runs, "elect", lambda *args: (ready.wait(), elect(*args))[1])
    store.runs()
    with ThreadPoolExecutor(8) as pool:
        racers = [pool.submit(export) for _ in range(8)]
        try:
            results = [racer.result() for racer in as_completed(racers)]
        finally:
            ready.abort()
    assert sorted(result.status for result in results) == ["created"] + ["reused"] * 7
    (run_id,) = {result.run_id for result in results}
    assert_only(store, run_id)


def test_a_late_attempt_with_an_earlier_clock_does_not_overturn_the_winner(store, poses, monkeypatch):
    with dying(monkeypatch, "elect"):
        export()
    (elected,) = store.runs()
    client, create_run = type(store.client), type(store.client).create_run
    monkeypatch.setattr(client, "create_run", lambda *args, **kwargs: create_run(*args, start_time=1, **kwargs))
    assert export().run_id == elected.info.run_id
    assert_only(store, elected.info.run_id)


@pytest.mark.parametrize("force", [False, True])
@pytest.mark.parametrize("stage", ["_describe", "elect"])
def test_a_rerun_ends_the_run_of_a_killed_attempt(store, poses, monkeypatch, stage, force):
    with dying(monkeypatch, stage):
        export(force=force)
    assert [run.info.status for run in store.runs()] == ["RUNNING"]
    assert_only(store, export(force=force).run_id)


def test_deleting_the_winner_lets_the_export_be_made_again(store, poses, monkeypatch):
    with dying(monkeypatch, "_describe"):
        export()
    first = export()
    store.client.delete_run(first.run_id)
    second = export()
    assert second.status == "created" and second.run_id != first.run_id
    assert_only(store, second.run_id)


@pytest.mark.parametrize("reply_lost", [False, True])
def test_failing_any_call_to_mlflow_and_rerunning_gives_one_run(store, poses, monkeypatch, reply_lost):
    client = Store.client
    for failing in itertools.count():
        calls = itertools.count()

        @contextmanager
        def flaky(self, action, failing=failing, calls=calls):
            fails = next(calls) == failing
            if reply_lost or not fails:
                with client(self, action) as real:
                    yield real
            if fails:
                raise StoreError("the line went dead.")

        monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", f"failing call {failing}")
        with monkeypatch.context() as patch, suppress(StoreError):
            patch.setattr(Store, "client", flaky)
            export()
        assert_only(store, export().run_id)
        if next(calls) <= failing:
            break
    assert failing > 8
