"""A team's own tags on the versions that imports and transforms make."""

import pytest
import torch

import modelops
from tests.registry_hooks.support import tags_of
from tests.support.command_line import fails, ok

IMPORT = ("import", "in.pt", "--name", "net")
CAST = ("transform", "--model", "net@v1", "--apply", "cast", "--dtype", "float16")


@pytest.fixture(autouse=True)
def _checkpoint(own_folder):
    torch.save({"fc.weight": torch.ones(2)}, "in.pt")


def test_a_new_version_is_created_with_its_tags_and_an_existing_one_gets_them(store, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr("modelops.jobs.register.tag_version")
        ok(*IMPORT, "--tag", "team=speech", "--tag", "query=a=b")
        ok(*CAST, "--tag", "team=speech")
    assert modelops.import_checkpoint("in.pt", "net", tags={"team": "vision"}).status == "reused"
    assert ok(*CAST, "--tag", "seen=")["status"] == "reused"
    assert modelops.transform("net@v2", drop_unknown=True, tags={"run": "7"}).status == "unchanged"
    fails(3, *CAST, "--tag", "team=none", "--require", "tensors>1")
    assert tags_of(store, 1, "net").items() >= {"team": "vision", "query": "a=b"}.items()
    assert tags_of(store, 2, "net").items() >= {"team": "speech", "seen": "", "run": "7"}.items()


@pytest.mark.parametrize("job", [IMPORT, CAST])
def test_a_bad_tag_is_refused_before_any_work(job):
    causes = {"modelops.job=1": "reserved", "MLflow.user=a": "reserved", "team": "no value", "a=2": "two values"}
    causes |= dict.fromkeys(["=1", "a,b=1", "../a=1", "a//b=1", ".=1", "a =1"], "cannot be a tag's name")
    for tag, cause in causes.items():
        assert cause in fails(2, *job, "--tag", "a=1", "--tag", tag)


def test_a_file_cannot_be_tagged():
    assert "nothing for --tag" in fails(2, *CAST, "--tag", "a=1", "--output", "out.pt")
