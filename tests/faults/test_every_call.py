"""A failure leaves a complete result or none, and a rerun ends with exactly one."""

import pytest

from tests.faults.injection import fault_at, run_with_fault
from tests.support.command_line import ok

pytestmark = pytest.mark.slow

EXIT_CODES = {"before": (0, 4), "after": (0, 4), "interrupt": (0, 130)}


def break_calls_and_rerun(jobs, mode, stride):
    jobs.assert_done_once(ok(*jobs.new()))  # the first job also sets things up, so the second is counted
    with fault_at(None, None) as calls:
        result = ok(*jobs.new())
    jobs.assert_done_once(result)
    outcomes = []
    for number in range(len(calls) - 1, -1, -stride):
        print(f"call {number}: {calls[number]}")
        command = jobs.new()
        outcomes.append(ran := run_with_fault(command, number, mode))
        assert (ran is None and mode == "kill") or ran.code in EXIT_CODES.get(mode, (0,)), ran.stderr
        jobs.assert_whole_or_absent()
        jobs.assert_done_once(ok(*command))
    jobs.assert_none_was_undone()
    assert any(ran is None or ran.code for ran in outcomes), "no fault took effect"


@pytest.mark.parametrize(
    ("kind", "backend", "mode", "stride"),
    [
        ("transform", "store", "after", 3),
        ("import", "s3_store", "before", 7),
        ("poses", "server", "after", 7),
        ("copy", "store", "after", 9),
    ],
)
def test_some_calls(make_jobs, kind, backend, mode, stride):
    break_calls_and_rerun(make_jobs(kind, backend), mode, stride)


@pytest.mark.full_matrix
@pytest.mark.parametrize("mode", ["before", "after", "kill", "interrupt"])
@pytest.mark.parametrize("backend", ["store", "s3_store", "server"])
@pytest.mark.parametrize("kind", ["transform", "import", "copy", "poses", "features"])
def test_every_call(make_jobs, kind, backend, mode):
    break_calls_and_rerun(make_jobs(kind, backend), mode, stride=1)


def test_rerun_after_lost_reply_returns_the_same_version(make_jobs):
    jobs = make_jobs("transform", "server")
    with fault_at(None, None) as calls:
        jobs.assert_done_once(ok(*jobs.new()))
    command = jobs.new()
    first = run_with_fault(command, calls.index("create_model_version"), "after").json
    assert (first["status"], first["version"]) == ("created", 1)
    again = ok(*command)
    assert again["status"] == "reused"
    jobs.assert_done_once(again)


def test_rerun_after_a_kill_in_mid_upload_clears_the_upload_away(make_jobs):
    jobs = make_jobs("transform", "s3_store")
    with fault_at(None, None) as calls:
        result = ok(*jobs.new())
    jobs.assert_done_once(result)
    command = jobs.new()
    assert run_with_fault(command, calls.index("UploadPart"), "kill") is None
    assert jobs.registry.runs()[-1].info.status == "RUNNING"
    jobs.assert_done_once(ok(*command))
