"""A worker reads the Hub only where `allow_sources` says so."""

from modelops.jobs.source.resolve import resolve_version
from modelops.registry.client.store import Store
from registry_hooks.jobs import attempt
from registry_hooks.queue import Task
from registry_hooks.rules_file import read_rules
from tests.registry_hooks.support import register, write_rules
from tests.support import folders
from tests.support.command_line import ok
from tests.support.hub import hub  # noqa: F401


def run(version, settings, allowed):
    rules = read_rules(write_rules(f"allow_sources: [{allowed}]\nrules: [{{name: rule, model: '*', {settings}}}]"))
    return attempt(Store.at(), rules, Task.of("rule", version))


def test_neither_a_rule_nor_a_version_reaches_the_hub_unless_it_is_allowed(store, hub):  # noqa: F811
    folders.model("toy")
    folders.adapter("lora")
    commit = hub.push("acme/toy", "toy")
    ok("import", "lora", "--name", "lora")
    merge = "base: 'hf://acme/toy', destination: tuned, steps: [{step: merge-adapter, with: {adapter: '{version}'}}]"
    jobs = [
        (resolve_version(Store.at(), "lora@v1", "trigger a rule"), merge),
        (register(store.client, "linked", source="hf://acme/toy"), "steps: [{step: cast, with: {dtype: float16}}]"),
    ]
    for job in jobs:
        assert "outside the places" in run(*job, "'hf://acme/other', 'https://huggingface.co'").reason
    assert hub.log == []
    assert [run(*job, "'hf://acme'").status for job in jobs] == ["created", "created"]
    assert f"hf://acme/toy@{commit}" in [item["ref"] for item in ok("lineage", "tuned@v1")["ancestors"]]
