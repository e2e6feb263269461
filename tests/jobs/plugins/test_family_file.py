"""A family in one YAML file."""

import os
from pathlib import Path

import pytest
import torch

import modelops
from tests.registry_hooks.support import write_rules
from tests.support.command_line import cli, fails, ok
from tests.support.folders import HALF

FAMILY = """\
family: lm
layouts:
  - name: v1
    has: [blocks.<i>.w]
  - name: v2
    has: [layers.<i>.w]
    steps:
      - {step: remap, with: {rules: [{from: blocks.<r*>, to: layers.<r*>}]}}
  - name: v3
    has: [layers.<i>.w]
    steps:
      - step: remap
        with: {rules: [{from: {layers.<i>.w: (a b)}, to: {layers.<i>.w: (b a)}, sizes: {a: 2}}]}
"""
LATER = "  - {name: v4, has: [net.<i>.w], steps: [{step: rename-keys, with: {rule: layers -> net}}]}\n"
LM = ("--plugin", "lm.yaml")
PLAIN, PERMUTED = [0, 1, 2, 3, 4, 5], [0, 3, 1, 4, 2, 5]


@pytest.fixture(autouse=True)
def files():
    Path("lm.yaml").write_text(FAMILY)
    torch.save({"blocks.0.w": torch.arange(6.0)}, "v1.pt")
    torch.save({"layers.0.w": torch.arange(6.0)}, "v2.pt")


def state(ref):
    pulled = ok("pull", ref, "--output", "out", "--overwrite")["checkpoint"]
    return {key: value.tolist() for key, value in torch.load(pulled).items()}


def move(ref, *flags):
    return ok("transform", "--model", ref, *LM, *flags)


def test_hops_chain_into_one_version_that_replays_without_the_file_and_goes_back(store):
    first = ok("import", "v1.pt", "--name", "net", *LM)
    made = move("net@v1")
    assert (made["source_layout"], made["layout"], made["version"]) == ("lm:v1", "lm:v3", 2)
    assert [step["step"] for step in made["steps"]] == ["remap", "remap"] and made["warnings"] == []
    assert state("net@v2") == {"layers.0.w": PERMUTED}
    assert move("net@v2", "--to", "lm:v3")["status"] == "unchanged"
    assert move("net@v2", "--to", "V1")["digest"] == first["digest"]
    os.remove("lm.yaml")
    assert all(ok("verify", ref, "--replay")["ok"] for ref in ("net@v2", "net@v3"))
    assert "--plugin" in fails(2, "transform", "--model", "net@v2")


def test_editing_steps_makes_a_new_job_and_adding_a_layout_does_not(store):
    ok("import", "v1.pt", "--name", "net")
    move("net@v1", "--to", "v3")
    Path("lm.yaml").write_text(f"# our history\n{FAMILY}{LATER}")
    assert move("net@v1", "--to", "v3")["status"] == "reused"
    assert "rename-keys has no reverse" in fails(
        2, "transform", "--model", f"net@v{move('net@v1')['version']}", *LM, "--to", "v3"
    )
    Path("lm.yaml").write_text(FAMILY.replace("{a: 2}", "{a: 3}"))
    assert move("net@v1", "--to", "v3")["status"] == "created"


def test_a_hop_that_misses_its_layout_fails(store):
    Path("lm.yaml").write_text(FAMILY.replace("has: [layers.<i>.w]", "has: [layers.<i>.w, norm.weight]", 1))
    said = fails(3, "transform", "--model", "v1.pt", *LM, "--output", "out.pt")
    assert "the result has the layout lm:v2: it lacks norm.weight" in said


def test_layouts_with_the_same_keys_are_never_guessed(store):
    job = ("transform", "--model", "v2.pt", *LM, "--output", "out.pt")
    assert "could be lm:v2 or lm:v3" in fails(2, *job)
    assert "it lacks blocks.<i>.w" in fails(2, *job, "--layout", "v1")
    assert ok(*job, "--layout", "v2")["layout"] == "lm:v3"
    store.client.create_registered_model("net")
    store.client.create_model_version("net", os.path.abspath("v2.pt"), tags={"modelops.layout": "v2"})
    assert state(f"net@v{move('net@v1')['version']}") == {"layers.0.w": PERMUTED}
    assert "is tagged as lm:v3" in fails(2, "transform", "--model", "net@v2", *LM, "--layout", "v2")


def test_lacks_tells_layouts_apart():
    Path("lm.yaml").write_text(FAMILY.replace("has: [blocks.<i>.w]", "has: [<m>.<i>.w]\n    lacks: layers.<r*>"))
    assert [ok("inspect", name, *LM)["layout"] for name in ("v1.pt", "v2.pt")] == ["lm:v1", "unknown"]


@pytest.mark.parametrize("flags", [LM, ()], ids=["with the file", "without it"])
def test_a_permutation_is_never_applied_twice(store, flags):
    ok("import", "v2.pt", "--name", "net", *LM, "--layout", "v2")
    assert ok("transform", "--model", "net@v1", *HALF, *flags)["layout"] == "lm:v2"
    rule = '{"from": {"layers.0.w": "(a b)"}, "to": {"layers.0.w": "(b a)"}, "sizes": {"a": 2}}'
    ok("transform", "--model", "net@v1", "--apply", "remap", "--rules", f"[{rule}]", *flags)
    assert "could be lm:v2 or lm:v3" in fails(2, "transform", "--model", "net@v3", *LM)


def test_a_layout_later_than_the_file_is_not_taken_for_an_older_one(store):
    ok("import", "v2.pt", "--name", "net", *LM, "--layout", "v3")
    Path("lm.yaml").write_text(FAMILY.partition("  - name: v3")[0])
    assert "lm:v3, which no loaded family has" in fails(2, "transform", "--model", "net@v1", *LM, "--to", "v1")


def test_importing_again_tags_a_version_from_before_the_file(store):
    ok("import", "v2.pt", "--name", "net")
    again = ok("import", "v2.pt", "--name", "net", *LM, "--layout", "v2")
    assert (again["status"], again["layout"], move("net@v1")["layout"]) == ("reused", "lm:v2", "lm:v3")
    assert "which is lm:v2" in fails(2, "import", "v2.pt", "--name", "net", *LM, "--layout", "v3")


def test_status_counts_old_versions_and_spares_a_downgrade(store, monkeypatch):
    ok("import", "v1.pt", "--name", "net")
    assert "(unknown)" not in cli("inspect", "net@v1").stdout + cli("lineage", "net@v1").stdout
    assert cli("status", "--check").code == 0
    monkeypatch.setenv("MODELOPS_PLUGINS", os.pathsep.join(["", "lm.yaml"]))
    assert cli("status", "--check").code == 3
    modelops.transform("net@v1")
    modelops.transform("net@v2", to="v2", name="old")
    modelops.transform("old@v1", apply="cast", params={"dtype": "float16"})
    found = ok("status", "--check")
    assert found["layouts"] == {"net": {"lm:v1": [1], "lm:v3": [2]}, "old": {"lm:v2": [1, 2]}}
    assert ([item["ref"] for item in found["behind"]], sorted(found["downgraded"])) == (
        ["net@v1"],
        ["old@v1", "old@v2"],
    )
    ok("import", "v2.pt", "--name", "either")
    ran = cli("status", "--check")
    assert ran.code == 3 and "could be lm:v2 or lm:v3" in ran.stdout


def test_one_rule_covers_mixed_ages_and_runs_again_only_if_its_steps_change(store):
    for name, layout in (("v1", "v1"), ("v2", "v3")):
        ok("import", f"{name}.pt", "--name", "net", *LM, "--layout", layout)
    write_rules("rules: [{name: newest, model: net, plugins: lm.yaml, to: v3}]")
    due = ("hooks", "reconcile", "--dry-run", "--check")
    assert cli(*due).code == 3
    jobs = ok("hooks", "reconcile", "--wait")["jobs"]
    assert sorted(job["status"] for job in jobs) == ["created", "unchanged"]
    Path("lm.yaml").write_text(FAMILY + LATER)
    assert cli(*due).code == 0
    Path("lm.yaml").write_text(FAMILY.replace("{a: 2}", "{a: 3}"))
    assert cli(*due).code == 3


@pytest.mark.parametrize(
    ("old", "new", "said"),
    [
        ("family: lm", "family: jasper", "line 1: there is a family jasper"),
        ("name: v3", "name: v2", "line 9: two layouts are named v2"),
        ("has: [blocks.<i>.w]", "has: [blocks.*.w]", "line 4: 'blocks.*.w' is not a key template"),
        ("has: [blocks.<i>.w]", "hass: [blocks.<i>.w]", "line 4"),
        ("{step: remap", "{step: remop", "line 8: there is no step named 'remop'"),
        ("(b a)", "(b a", "line 13"),
        (
            "      - {step: remap, with: {rules: [{from: blocks.<r*>, to: layers.<r*>}]}}\n",
            "",
            "line 5: v2 has no steps",
        ),
    ],
)
def test_a_mistake_is_reported_with_its_line(old, new, said):
    Path("lm.yaml").write_text(FAMILY.replace(old, new))
    assert f"lm.yaml, {said}" in fails(2, "inspect", "v1.pt", *LM)


def test_the_file_may_be_saved_as_windows_does():
    Path("LM.YML").write_bytes(FAMILY.replace("name: v1", "Name: V1").replace("\n", "\r\n").encode("utf-8-sig"))
    assert ok("inspect", "v1.pt", "--plugin", "LM.YML")["layout"] == "lm:v1"
