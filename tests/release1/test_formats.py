"""What was stored in format 1 stays readable, and its imports are reused. Never regenerate tests/data/format1."""

import json
import shutil

import pytest
import torch

from modelops.registry.client.versions import Version
from tests.support.cases import DATA
from tests.support.command_line import fails, ok

FROZEN = DATA / "format1"
TAGS = json.loads((FROZEN / "tags.json").read_text())


@pytest.fixture
def old_registry(store, tmp_path, monkeypatch):
    """The two frozen versions, registered with the ids that they had."""
    shutil.copytree(FROZEN, "frozen")
    store.client.create_registered_model("tiny", tags=TAGS["model"])
    for name in ("v1", "v2"):
        store.client.create_model_version("tiny", str(tmp_path / "frozen" / name), tags=TAGS[name])
    store.client.set_registered_model_alias("tiny", "champion", "2")
    monkeypatch.setattr(Version, "id", property(lambda version: TAGS[f"v{version.number} id"]["id"]))
    return store


def test_versions_verify_replay_and_pull(old_registry):
    assert ok("verify", "tiny@v1")["digest"] == TAGS["v1"]["modelops.digest"]
    assert ok("verify", "tiny@v2", "--replay")["digest"] == TAGS["v2"]["modelops.digest"]
    assert [item["ref"] for item in ok("lineage", "tiny@v2")["ancestors"]] == ["tiny@v1", "file:///models/tiny.pt"]
    pulled = ok("pull", "tiny@v2", "--output", "out")
    assert pulled["files"] == ["out/tiny.pt", "out/notes.txt", "out/more.txt"]
    assert torch.load(pulled["checkpoint"], weights_only=True)["state_dict"]["0.weight"].dtype == torch.float16


def test_old_import_is_still_recognised(old_registry):
    imported = ok("import", FROZEN / "v1/data/tiny.pt", "--name", "tiny", "--with", FROZEN / "v1/data/notes.txt")
    assert (imported["status"], imported["version"]) == ("reused", 1)


def test_alias_history_still_rolls_back(old_registry):
    assert ok("rollback", "tiny", "--alias", "champion")["version"] == 1


def test_version_id_is_computed_as_it_was():
    old = TAGS["v1 id"]
    assert Version("renamed", old["number"], old["source"], None, {}, "", old["created"]).id == old["id"]


@pytest.mark.parametrize(("file", "old"), [("MLmodel", "format: 1"), ("lineage.json", '"format": 1')])
def test_later_format_is_refused_by_name(old_registry, tmp_path, file, old):
    path = tmp_path / "frozen" / "v2" / file
    path.write_text(path.read_text().replace(old, old.replace("1", "3")))
    assert "upgrade modelops" in fails(2, "lineage", "tiny@v2")
