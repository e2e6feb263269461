"""A source that changes during the read never gives a version made of two files."""

import pytest
import torch

from modelops.registry.runs import Run
from modelops.storage.s3.client import s3_client
from tests.support.command_line import fails, ok

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("verb", [["transform", "--model"], ["import"]], ids=["transform", "import"])
@pytest.mark.parametrize("place", ["s3", "local"])
def test_source_replaced_after_it_was_indexed(store, bucket, jasper_v1, verb, place, monkeypatch):
    def save(epoch):
        # The legacy container has no CRCs, so nothing in the file itself would give the change away.
        checkpoint = {**torch.load(jasper_v1), "epoch": epoch, "padding": torch.full([9_000_000], float(epoch))}
        torch.save(checkpoint, "source.pt", _use_new_zipfile_serialization=False)
        s3_client().upload_file("source.pt", bucket, "source.pt")

    start = Run.start
    command = [*verb, f"s3://{bucket}/source.pt" if place == "s3" else "source.pt", "--name", "jasper"]
    save(1)
    with monkeypatch.context() as patch:
        patch.setattr(Run, "start", lambda *arguments: save(2) or start(*arguments))
        assert "while it was being read" in fails(4, *command)
    assert (store.versions(), store.runs()[0].info.status) == ([], "FAILED")
    assert ok(*command)["version"] == 1
    assert ok("inspect", "jasper@v1")["values"]["epoch"] == "2"
