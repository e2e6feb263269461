"""lineage, verify, promote and rollback."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch

from modelops.jobs.plugins.installed import catalogue
from tests.support.checkpoints import flip_bit, stored_file
from tests.support.command_line import cli, fails, ok


@pytest.fixture
def family(store_after, jasper_files):
    """jasper.pt -> jasper@v1 -> jasper@v2 -> slim@v1, and jasper@v1 -> jasper@v3."""
    return store_after(
        ("import", jasper_files / "jasper.pt", "--name", "jasper"),
        ("transform", "--model", "jasper@v1", "--with", jasper_files / "jasper.toml"),
        ("transform", "--model", "jasper@v2", "--apply", "strip-training-state", "--name", "slim"),
        ("transform", "--model", "jasper@v1", "--no-init-ema", "--with", jasper_files / "jasper.toml"),
    )


@pytest.fixture
def original(jasper_files):
    return jasper_files / "jasper.pt"


def refs(relatives):
    return [(item["ref"], item["flag"]) if item["flag"] else item["ref"] for item in relatives]


def problems(*arguments):
    ran = cli("verify", *arguments, "--json")
    assert (ran.code, ran.json["ok"]) == (3, False), ran.stderr
    return " ".join(ran.json["problems"])


def holder(registry):
    return registry.client.get_registered_model("jasper").aliases.get("champion")


def test_lineage_crosses_names_down_to_the_file_nearest_first(family, original):
    assert refs(ok("lineage", "slim@v1")["ancestors"]) == ["jasper@v2", "jasper@v1", original.as_uri()]
    assert refs(ok("lineage", original)["descendants"]) == ["jasper@v1", "jasper@v2", "jasper@v3", "slim@v1"]
    assert cli("lineage", "jasper@v1").stdout.splitlines() == [
        f"{original.as_uri()} (jasper:v1)",
        "└── jasper@v1 (jasper:v1) by import  <- this one",
        "    ├── jasper@v2 (jasper:v2) by jasper-v1-to-v2",
        "    │   └── slim@v1 (jasper:v2) by strip-training-state",
        "    └── jasper@v3 (jasper:v2) by jasper-v1-to-v2",
    ]


def test_deleted_version_is_flagged_and_does_not_cut_the_tree(family, original):
    family.client.delete_model_version("jasper", "2")
    assert refs(ok("lineage", "slim@v1")["ancestors"]) == [("jasper@v2", "deleted"), "jasper@v1", original.as_uri()]
    assert refs(ok("lineage", "jasper@v1")["descendants"]) == ["jasper@v3", ("jasper@v2", "deleted"), "slim@v1"]
    assert "jasper@v2 has been deleted" in problems("slim@v1", "--replay")
    assert ok("verify", "slim@v1")["ok"]


def test_reused_number_is_not_taken_for_the_parent(family, original):
    family.client.delete_registered_model("jasper")
    ok("import", original, "--name", "jasper")
    assert refs(ok("lineage", "slim@v1")["ancestors"])[:2] == [("jasper@v2", "deleted"), ("jasper@v1", "number reused")]
    assert ok("lineage", "jasper@v1")["descendants"] == []


def test_renamed_model_is_followed(family):
    family.client.rename_registered_model("jasper", "asr")
    assert refs(ok("lineage", "slim@v1")["ancestors"])[:2] == ["asr@v2", "asr@v1"]
    assert ok("verify", "slim@v1", "--replay")["ok"]


def test_every_version_replays_without_the_files_that_were_given(family, jasper_v1):
    ok("transform", "--model", "jasper@v1", "--with", "jasper.toml", "--name", "given")
    Path("jasper.toml").unlink()
    for ref in ("jasper@v1", "jasper@v2", "jasper@v3", "slim@v1", "given@v1"):
        result = ok("verify", ref, "--replay")
        assert (result["ok"], result["problems"], len(result["checks"])) == (True, [], 3)


def test_verify_names_what_was_damaged(family):
    path = stored_file(family, 2)
    good = path.read_bytes()
    flip_bit(path)
    assert "tensor state_dict/encoder.layers.0.conv.0.weight fails its CRC" in problems("jasper@v2")
    path.write_bytes(good)
    checkpoint = torch.load(path)
    checkpoint["state_dict"]["decoder.layers.0.bias"] += 1
    torch.save({**checkpoint, "epoch": 99}, path)
    assert problems("jasper@v2").endswith("tensor state_dict/decoder.layers.0.bias differs value epoch differs")
    path.write_bytes(good[:-100])
    assert "truncated" in problems("jasper@v2")
    path.write_bytes(good)
    path.with_name("jasper.yaml").write_text("edited: true")
    assert problems("jasper@v2").endswith("sidecar jasper.yaml differs")
    stored_file(family, 2, "MLmodel").unlink()
    assert "incomplete" in problems("jasper@v2")
    assert "no version 9" in fails(2, "verify", "jasper@v9")


def test_replay_names_the_tensors_and_the_changed_revision(family, monkeypatch):
    original = catalogue().steps["jasper-v1-to-v2"]

    def later(checkpoint, params):
        doubled = lambda path, tensor: tensor.map(lambda x: 2 * x) if path.endswith("layers.0.bias") else tensor  # noqa: E731
        return original(checkpoint, params).map_tensors(doubled)

    monkeypatch.setitem(catalogue().steps, original.name, replace(original, revision=99))
    assert f"revision {original.revision} and is now at 99" in ok("verify", "jasper@v2", "--replay")["warnings"][0]
    effects = replace(original.effects, changes=("*",))
    monkeypatch.setitem(
        catalogue().steps, original.name, replace(original, revision=99, function=later, effects=effects)
    )
    found = problems("jasper@v2", "--replay")
    assert "state_dict/decoder.layers.0.bias differs" in found and "now at 99" in found


def test_replay_notices_that_the_imported_file_has_changed(store, jasper_v1):
    ok("import", jasper_v1, "--name", "jasper")
    torch.save({**torch.load(jasper_v1), "epoch": 13}, jasper_v1)
    assert "has changed since" in problems("jasper@v1", "--replay")


def test_file_without_a_digest_is_not_passed_off_as_verified(jasper_v1):
    result = ok("verify", jasper_v1)
    assert [check["outcome"] for check in result["checks"]] == ["not run", "passed"]
    assert "no recorded digest" in result["warnings"][0]
    assert "no steps to replay" in fails(2, "verify", jasper_v1, "--replay")


def test_rollback_retraces_promotions_one_by_one(family):
    moves = [ok("promote", f"jasper@v{number}", "--alias", "champion")["previous"] for number in (1, 2, 2, 3)]
    assert (moves, holder(family)) == ([None, 1, 2, 2], 3)
    assert [ok("rollback", "jasper", "--alias", "champion")["version"] for _ in range(2)] == [2, 1]
    assert "nothing to go back to" in fails(2, "rollback", "jasper", "--alias", "champion")
    assert holder(family) == 1


def test_alias_never_moves_to_a_damaged_version(family):
    ok("promote", "jasper@v2", "--alias", "champion")
    ok("promote", "jasper@v3", "--alias", "champion")
    flip_bit(stored_file(family, 2))
    assert "alias was not moved" in fails(3, "promote", "jasper@v2", "--alias", "champion")
    assert "alias was not moved" in fails(3, "rollback", "jasper", "--alias", "champion")
    assert "CRC" in fails(3, "transform", "--model", "jasper@v2", "--alias", "champion")
    assert holder(family) == 3


def test_rollback_refuses_after_someone_else_moved_the_alias(family):
    for number in (1, 2):
        ok("promote", f"jasper@v{number}", "--alias", "champion")
    family.client.set_registered_model_alias("jasper", "champion", "3")
    assert "outside modelops" in fails(2, "rollback", "jasper", "--alias", "champion")
    assert holder(family) == 3
