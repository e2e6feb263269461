"""Racing writers converge."""

import os

import pytest

from modelops.registry.publish import drafts
from tests.faults.injection import in_processes
from tests.support.command_line import ok

pytestmark = pytest.mark.slow


def test_loser_withdraws_only_its_own_duplicate(make_jobs, monkeypatch):
    jobs = make_jobs("transform", "store")
    command, winners = jobs.new(), []

    def overtaken(*arguments):
        """Another writer commits just after this one has looked and seen nothing."""
        monkeypatch.setattr(drafts, "job_versions", job_versions)
        winners.append(ok(*command))

    job_versions = drafts.job_versions
    monkeypatch.setattr(drafts, "job_versions", overtaken)
    loser = ok(*command)
    assert (loser["status"], loser["version"], loser["run_id"]) == ("reused", 1, winners[0]["run_id"])
    jobs.assert_done_once(loser)


@pytest.mark.full_matrix
@pytest.mark.parametrize("backend", ["store", "s3_store", "server"])
@pytest.mark.parametrize("kind", ["transform", "import", "copy", "poses", "features"])
def test_eight_processes_on_one_job_report_one_result(make_jobs, kind, backend):
    jobs = make_jobs(kind, backend)
    for _ in range(3):
        outcomes = in_processes([jobs.new()] * 8)
        assert [ran.stderr for ran in outcomes if ran.code] == []
        assert len({(ran.json["run_id"], ran.json.get("version")) for ran in outcomes}) == 1
        jobs.assert_done_once(outcomes[0].json)


def test_eight_processes_create_the_embedded_store_at_once(jasper_v1):
    outcomes = in_processes([["import", "jasper.pt", "--name", "jasper"]] * 8)
    assert [ran.stderr for ran in outcomes if ran.code] == []
    assert {ran.json["version"] for ran in outcomes} == {1}
    assert [item["ref"] for item in ok("lineage", jasper_v1)["descendants"]] == ["jasper@v1"]
    assert sorted(os.listdir()) == ["jasper.pt", "jasper.toml", "mlflow.db", "mlruns"]
