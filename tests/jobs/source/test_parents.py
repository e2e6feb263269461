"""Jobs with several parents: their keys, checks, lineage and replay."""

import json
from pathlib import Path

import pytest
import torch

import modelops
from modelops import Effects, Params, Parent, step
from modelops.testing import check_step
from tests.support.checkpoints import stored_file
from tests.support.command_line import cli, fails, ok

PLUGIN = """
from modelops import Effects, Params, Parent, step

class Add(Params):
    term: tuple[Parent, ...]

@step("add", revision=1, effects=Effects(changes="*"))
def add(checkpoint, params: Add):
    others = [term.checkpoint.tensors() for term in params.term]
    return checkpoint.map_tensors(lambda path, own: own.map(lambda *all: sum(all), *(other[path] for other in others)))
"""
ADD = ("--plugin", "add.py", "--apply", "add")


@pytest.fixture
def parents(store):
    """a@v1, b@v1 and b@v2, whose weights are 1, 10 and 100."""
    Path("add.py").write_text(PLUGIN)
    for name, value in (("a", 1.0), ("b", 10.0), ("b", 100.0)):
        torch.save({"fc.weight": torch.full((2, 2), value)}, f"{value:g}.pt")
        ok("import", f"{value:g}.pt", "--name", name, "--alias", "best")
    return store


def value_of(ref):
    return torch.load(ok("pull", ref, "--output", "out", "--overwrite")["checkpoint"])["fc.weight"][0, 0]


def test_other_parents_are_pinned_recorded_and_shown(parents):
    made = ok("transform", "--model", "a@v1", *ADD, "--term", "b@best", "--term", "10.pt")
    file = Path("10.pt").resolve().as_uri()
    assert value_of("a@v2") == 111 and made["steps"][0]["params"] == {"term": ["b@v2", file]}
    assert "b@v2 matches its recorded digest" in [check["name"] for check in made["checks"]]
    [row] = json.loads(parents.artifact(made["run_id"], "ledger.json"))["data"]
    assert row[:4] == ["tensor", "changed", "fc.weight", "fc.weight, %@1/fc.weight, %@2/fc.weight"]
    assert b"b@v2" in parents.artifact(made["run_id"], "ancestry.svg")
    assert json.loads(parents.artifact(made["run_id"], "lineage.json"))["format"] == 2
    assert "a@v2" in parents.client.get_model_version("b", "2").description
    assert "b@v2" in parents.client.get_model_version("a", "2").description
    for ref in ("b@v2", "10.pt"):
        assert "a@v2" in [child["ref"] for child in ok("lineage", ref)["descendants"]]

    child = ok("transform", "--model", "a@v2", "--apply", "cast", "--dtype", "float16")
    assert json.loads(parents.artifact(child["run_id"], "lineage.json"))["format"] == 2
    ancestors = ok("lineage", "a@v3")["ancestors"]
    assert [item["ref"].rpartition("/")[2] for item in ancestors] == ["a@v2", "a@v1", "b@v2", "10.pt", "1.pt", "100.pt"]
    assert (ancestors[0]["parent"], ancestors[0]["other_parents"]) == ("a@v1", ["b@v2", file])
    drawn = cli("lineage", "a@v3").stdout
    assert "by add with b@v2" in drawn and "The parent b@v2:" in drawn and "100.pt" in drawn


def test_job_is_reused_only_for_the_same_parents(parents):
    def add(term):
        made = ok("transform", "--model", "a@v1", *ADD, "--term", term)
        return made["status"], value_of(f"a@v{made['version']}")

    assert [add("b@best"), add("b@v2"), add("10.pt")] == [("created", 101), ("reused", 101), ("created", 11)]
    ok("promote", "b@v1", "--alias", "best")
    torch.save({"fc.weight": torch.full((2, 2), 5.0)}, "10.pt")
    assert [add("b@best"), add("10.pt")] == [("created", 11), ("created", 6)]


def test_replay_follows_every_parent(parents):
    ok("transform", "--model", "a@v1", *ADD, "--term", "b@v1", "--term", "100.pt")
    replay = ("verify", "a@v2", "--replay", "--plugin", "add.py", "--json")
    parents.client.rename_registered_model("b", "renamed")
    assert cli(*replay).json["ok"]
    torch.save({"fc.weight": torch.zeros(2, 2)}, "100.pt")
    assert "100.pt has changed since" in cli(*replay).json["problems"][0]
    parents.client.delete_model_version("renamed", "1")
    assert cli(*replay).json["problems"] == ["replay: the parent b@v1 has been deleted"]
    assert "b@v1 has been deleted" in ok("lineage", "a@v2")["warnings"][0]


def test_damaged_or_diverged_other_parent_makes_no_version(parents):
    parents.name = "b"
    torch.save({"fc.weight": torch.zeros(2, 2)}, stored_file(parents, 1, "data/10.pt"))
    assert "b@v1 matches its recorded digest" in fails(3, "transform", "--model", "a@v1", *ADD, "--term", "b@v1")
    torch.save({"fc.weight": torch.full((2, 2), torch.nan)}, "nan.pt")
    assert "no new NaN" in fails(3, "transform", "--model", "a@v1", *ADD, "--term", "nan.pt")
    assert "no version 9" in fails(2, "transform", "--model", "a@v1", *ADD, "--term", "b@v9")
    assert parents.versions("a") == [1]


def test_diamond_lists_each_relative_once(parents):
    ok("transform", "--model", "a@v1", "--apply", "cast", "--dtype", "float16")
    ok("transform", "--model", "a@v1", *ADD, "--term", "a@v2", "--term", "a@v1")
    assert [item["ref"].rpartition("/")[2] for item in ok("lineage", "a@v3")["ancestors"]] == ["a@v1", "a@v2", "1.pt"]
    assert [item["ref"] for item in ok("lineage", "a@v1")["descendants"]] == ["a@v2", "a@v3"]


class Borrow(Params):
    sources: dict[str, Parent]


@step("borrow", revision=1, effects=Effects(adds="*"))
def borrow(checkpoint, params: Borrow):
    return checkpoint.with_entries({key: item.checkpoint.tree["mask"] for key, item in params.sources.items()})


def test_tensor_copied_from_a_nested_parent_is_added_with_its_infinities():
    torch.save({"mask": torch.tensor([0, -torch.inf])}, "mask.pt")
    torch.save({"w": torch.ones(1)}, "in.pt")
    assert list(check_step(borrow, "in.pt", sources={"m": "mask.pt"}).tree) == ["w", "m"]
    result = modelops.transform("in.pt", apply=borrow, params={"sources": {"m": Path("mask.pt")}}, output="out.pt")
    assert ("added", "m", "%@1/mask") in [(row.action, row.path, row.origin) for row in result.ledger]
