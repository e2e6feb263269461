"""A result is reused only while it is whole, and is registered only once it has arrived."""

import shutil
from pathlib import Path

import pytest
import torch

from examples import make_poses
from modelops.jobs.source.resolve import resolve
from modelops.registry.artifacts.proxy.location import ProxyLocation
from modelops.registry.client.store import Store
from modelops.storage.s3.location import S3Location
from tests.support.checkpoints import flip_bit, stored_file
from tests.support.command_line import fails, ok

TO_V2 = ("transform", "--model", "jasper@v1", "--to", "v2")
HALF = ("--apply", "cast", "--dtype", "float16")


def damage_tag(registry, number):
    return registry.client.get_model_version(registry.name, str(number)).tags.get("modelops.damaged")


def same_size_edit(path):
    path.write_bytes(path.read_bytes().replace(b"e", b"E", 1))


DAMAGE = {
    "data/jasper.pt is missing": lambda folder: (folder / "data/jasper.pt").unlink(),
    "conda.yaml has 0 bytes": lambda folder: (folder / "conda.yaml").write_bytes(b""),
    "model.py is missing": lambda folder: next(folder.glob("code/*/model.py")).unlink(),
    "MLmodel is missing": lambda folder: (folder / "MLmodel").unlink(),
    "manifest.json is missing": lambda folder: (folder / "manifest.json").unlink(),
    "lineage.json does not match": lambda folder: same_size_edit(folder / "lineage.json"),
    "does not exist": shutil.rmtree,
}


@pytest.mark.parametrize("reason", DAMAGE)
def test_a_result_that_its_listing_shows_damaged_is_tagged_named_and_made_again(imported, reason):
    ok(*TO_V2)
    DAMAGE[reason](stored_file(imported, 2, ""))
    again = ok(*TO_V2)
    assert (again["status"], again["version"]) == ("created", 3)
    assert "jasper@v2 is damaged" in again["warnings"][0] and reason in again["warnings"][0]
    assert reason in damage_tag(imported, 2)
    third = ok(*TO_V2)
    assert (third["status"], third["version"]) == ("reused", 3) and "damaged" not in str(third["warnings"])


def test_damage_that_only_reading_shows_is_found_before_an_alias_moves(imported):
    ok(*TO_V2, "--alias", "live")
    flip_bit(stored_file(imported, 2))
    assert ok(*TO_V2)["status"] == "reused"
    again = ok(*TO_V2, "--alias", "live")
    assert (again["status"], again["version"], again["alias"]) == ("created", 3, "live")
    assert "fails its CRC" in damage_tag(imported, 2)
    assert imported.client.get_registered_model("jasper").aliases == {"live": 3}


def test_a_damaged_import_is_made_again_on_every_store(any_store, jasper_v1):
    command = ("import", jasper_v1, "--name", any_store.name)
    ok(*command)
    resolve(Store.at(), f"{any_store.name}@v1").root.child("data").remove()
    assert (ok(*command)["version"], ok(*command)["version"]) == (2, 2)
    assert "data/jasper.pt is missing" in damage_tag(any_store, 1)


def test_a_damaged_parent_does_not_get_its_child_tagged(imported):
    command = (*TO_V2, *HALF)
    ok(*command)
    flip_bit(stored_file(imported, 1), "data/9")
    assert "CRC" in fails(3, *command, "--drift")
    assert (damage_tag(imported, 1), damage_tag(imported, 2)) == (None, None)


@pytest.mark.parametrize("command", [("transform", "--model", "net@v1", *HALF), ("import", "net@v1")])
def test_a_result_of_a_deleted_namesake_is_not_reused(store, command):
    torch.save({"w": torch.ones(2)}, "in.pt")
    for expected in (1, 2):
        ok("import", "in.pt", "--name", "net")
        assert [ok(*command, "--name", "half")["version"] for _ in range(2)] == [expected] * 2
        assert ok("verify", f"half@v{expected}", "--replay")["ok"]
        store.client.delete_registered_model("net")


@pytest.mark.parametrize(("backend", "kind"), [("server", ProxyLocation), ("s3_store", S3Location)])
def test_an_export_that_arrives_short_is_not_finished(request, backend, kind, monkeypatch):
    registry, put = request.getfixturevalue(backend), kind.put

    def put_short(location, file):
        if file.name == "chunk_0.npz":
            file.write_bytes(b"cut")
        put(location, file)

    monkeypatch.setattr(kind, "put", put_short)
    assert "chunk_0.npz has 3 bytes" in fails(4, "export", "poses", make_poses.write(Path("poses")))
    assert [run.info.status for run in registry.runs()] == ["FAILED"]


def test_an_export_that_has_lost_a_file_is_not_reused(store):
    command = ("export", "poses", make_poses.write(Path("poses")))
    folder = Path(store.client.get_run(ok(*command)["run_id"]).info.artifact_uri.removeprefix("file://"))
    (folder / "reference/chunk_1.npz").write_bytes(b"")
    assert "reference/chunk_1.npz has 0 bytes" in fails(3, *command)
