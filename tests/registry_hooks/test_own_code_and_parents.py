"""Rules with several parents, and with code of the team's own."""

import shutil
from pathlib import Path

import pytest
import torch

from modelops.base.errors import InputError
from modelops.registry.client.store import Store
from registry_hooks.jobs import attempt
from registry_hooks.queue import Task
from registry_hooks.rules_file import read_rules
from tests.jobs.check.test_own_model import CHECKS
from tests.jobs.source.test_parents import PLUGIN, value_of
from tests.registry_hooks.support import holder, register, write_rules
from tests.support.command_line import ok

pytestmark = pytest.mark.slow

MERGE = "plugins: add.py, base: a@v1, destination: sum, alias: new, steps: [{step: add, with: {term: '{version}'}}]"


def rules(settings, top=""):
    Path("hooks").mkdir(exist_ok=True)
    Path("hooks/add.py").write_text(PLUGIN)
    Path("hooks/checks.py").write_text(CHECKS)
    return read_rules(write_rules(f"{top}\nrules: [{{name: rule, model: '*', {settings}}}]", "hooks/rules.yaml"))


def run(version, *settings):
    return attempt(Store.at(), rules(*settings), Task.of("rule", version))


def weights(value):
    torch.save({"fc.weight": torch.full((2, 2), float(value))}, path := Path(f"{value}.pt").resolve())
    return path


def test_each_new_version_is_merged_into_the_base_and_the_newest_keeps_the_alias(store):
    ok("import", weights(1), "--name", "a")
    older, newer = (register(store.client, "term", weights(value)) for value in (10, 100))
    assert [run(version, MERGE).status for version in (newer, older, older)] == ["created", "created", "reused"]
    assert (value_of("sum@new"), value_of("sum@v2")) == (101, 11)
    store.client.delete_model_version("sum", "2")
    assert run(older, MERGE).status == "deleted"


def test_fence_covers_every_parent(store):
    own = register(store.client, "a", weights(1))
    outside = register(store.client, "term", source=weights(10))
    assert "outside the places" in run(outside, MERGE).reason
    for ref in ("term@v1", "../10.pt"):
        settings = f"plugins: [add.py], steps: [{{step: add, with: {{term: {ref}}}}}]"
        assert "outside the places" in run(own, settings).reason
        assert run(own, settings, "allow_sources: ..").status == "created"


def test_rule_without_steps_evaluates_and_moves_an_alias(store):
    settings = "eval: 'checks.py:total', require: total>10, alias: good, fits: fresh.pt"
    rules(settings)
    shutil.copy(weights(0), "hooks/fresh.pt")
    good, bad = (register(store.client, "net", weights(value)) for value in (5, 1))
    assert run(good, settings).status == "unchanged" and "total is 4" in run(bad, settings).reason
    assert holder(store, "good", "net") == 1


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ("eval: '../checks.py:total'", "only code from the rules file's folder"),
        ("plugins: /etc/steps.py, steps: [add]", "only code from the rules file's folder"),
        ("plugins: '{version}/steps.py', steps: [add]", "no Python file"),
        ("base: a@v1, destination: b, steps: [use-ema]", "does not use the version"),
        ("into: '{version}'", "base already"),
        ("base: a@v1, into: '{version}'", "which model gets its results"),
        ("as: rosinality", "a version is stored as"),
        ("max_shard_size: large", "is not a size"),
    ],
)
def test_faulty_rule_is_refused_with_its_line(settings, words):
    with pytest.raises(InputError, match=f"line 1.*{words}"):
        rules(settings)


def test_changed_code_changes_the_rules_key():
    def keys():
        rule = read_rules("hooks/rules.yaml").by_name["rule"]
        return rule.work_key, rule.key

    rules(f"{MERGE}, eval: 'checks.py:total'")
    first = keys()
    Path("hooks/checks.py").write_text(CHECKS + "\nLIMIT = 1")
    second = keys()
    Path("hooks/add.py").write_text(PLUGIN + "\nLIMIT = 1")
    assert first[0] == second[0] != keys()[0] and first[1] != second[1]
