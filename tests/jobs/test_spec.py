"""Commands, calls, recipes and rules are one description, so they agree on what is valid and on what is work."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import modelops
from modelops import InputError
from modelops.jobs.plugins.recipes import read_recipe
from modelops.jobs.plugins.working_folder import Anchor
from modelops.jobs.spec import CallSpec
from registry_hooks.rules_file import read_rules


def rule(lines):
    Path("rules.yaml").write_text("rules:\n- name: one\n  model: net\n" + "".join(f"  {line}\n" for line in lines))
    return read_rules("rules.yaml").by_name["one"]


@pytest.mark.parametrize(
    ("line", "arguments"),
    [
        ("as: safetensors", {"output_format": "safetensors"}),
        ("max_shard_size: 2kB", {"max_shard_size": 2000}),
        ("drop_unknown: yes", {"drop_unknown": True}),
        ("keep_classes: a.B", {"keep_classes": ["a.B"]}),
        ("into: net@v1", {"into": "net@v1"}),
        ("fits: net@v1", {"fits": "net@v1"}),
    ],
)
def test_a_rule_and_a_call_make_the_same_job(line, arguments):
    version = SimpleNamespace(name="net", tags={}, is_ours=False, created=1)
    by_rule, by_call = rule([line]).call_for(version), CallSpec.of(arguments | {"name": "net"}, Anchor(None))
    assert by_rule.has_work_without_steps
    assert [name for name in CallSpec.model_fields if getattr(by_rule, name) != getattr(by_call, name)] == ["hook_tags"]


def test_a_gate_or_an_alias_alone_is_no_work():
    assert not CallSpec.of({"require": "wer<=1", "alias": "a"}, Anchor(None)).has_work_without_steps
    with pytest.raises(InputError, match="does nothing"):
        rule(["require: wer<=1", "alias: a"])


@pytest.mark.parametrize("key", ["output", "force", "sidecars", "params"])
def test_a_rule_cannot_set_what_only_a_caller_may(key):
    with pytest.raises(InputError, match=f"line 5: there is no key '{key}'"):
        rule(["to: v2", f"{key}: x"])


def test_a_recipe_cannot_name_code():
    Path("r.yaml").write_text("to: v2\nplugins: steps.py")
    with pytest.raises(InputError, match="line 2: there is no key 'plugins'"):
        read_recipe("r.yaml")


def test_a_call_gets_all_its_problems_at_once():
    with pytest.raises(InputError, match=r"(?s)no step named 'casst'.*not a requirement.*no format named 'onyx'"):
        modelops.transform("in.pt", apply="casst", require="wer", output_format="onyx")


@pytest.mark.parametrize("wrong", [{"dry_run": "false"}, {"samples": "4"}, {"name": 3}, {"params": ["a"]}])
def test_an_argument_of_the_wrong_type_is_named(wrong):
    with pytest.raises(InputError, match=f"`{next(iter(wrong))}` must be"):
        modelops.transform("in.pt", **wrong)


def test_one_path_or_an_iterator_may_stand_for_a_list():
    torch.save({"w": torch.ones(2)}, "in.pt")
    Path("notes.txt").write_text("hello")
    for index, sidecars in enumerate(["notes.txt", Path().glob("*.txt")]):
        modelops.transform(Path("in.pt"), sidecars=sidecars, output=f"{index}.pt")
        assert Path(f"{index}.pt.sidecars/notes.txt").read_text() == "hello"


def test_a_rule_without_steps_keeps_the_keys_that_versions_store():
    lines = ["as: SafeTensors", "max_shard_size: 2GB", "keep_classes: [b.*, a.*]", "drop_unknown: true"]
    found = rule([*lines, "fits: other@v1"])
    assert (found.work_key, found.key) == ("93dbbf484c8a", "7b9a5869103f")
