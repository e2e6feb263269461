"""MLflow's search hides a whole name once one of its versions has the prompt tag. No file is lost to that."""

from unittest import mock

import pytest
import torch

from modelops.registry.client.versions import PROMPT_TAG
from modelops.registry.gc.references import References
from tests.registry.gc.support import NOW, Stored, abandon, collect, reasons, register
from tests.support.command_line import fails, ok

pytestmark = pytest.mark.slow


def import_versions(registry, count):
    for value in range(count):
        torch.save({"w": torch.full([3], value)}, "in.pt")
        ok("import", "in.pt", "--name", registry.name)
    return [Stored.of(registry.client, registry.name, number + 1) for number in range(count)]


@pytest.mark.parametrize(("kind", "tagged", "hidden"), [("store", 1, 3), ("store", 3, 1), ("server", 3, 1)])
def test_nothing_is_deleted_until_the_tag_is_removed(request, kind, tagged, hidden):
    registry = request.getfixturevalue(kind)
    first, unused, last = import_versions(registry, 3)
    unused.delete_version()
    versions = registry.client._get_registry_client()
    versions.set_model_version_tag(registry.name, str(tagged), PROMPT_TAG, "true")
    try:
        listing = ok(*NOW)
        assert f"{registry.name}@v{hidden}" in listing["warnings"][0]
        assert {first.run_id, last.run_id}.isdisjoint(folder["run_id"] for folder in listing["unused"])
        assert f"nothing was deleted: the registry has {registry.name}@v{hidden}," in fails(2, *NOW, "--yes")
        assert first.files() and unused.files() and last.files()
    finally:
        versions.delete_model_version_tag(registry.name, str(tagged), PROMPT_TAG)
    collect()
    assert first.files() and not unused.files() and last.files()


def test_the_tag_of_a_deleted_version_still_hides_the_others_until_they_are_moved(store):
    tagged, live = import_versions(store, 2)
    store.client.set_model_version_tag(store.name, "1", PROMPT_TAG, "true")
    store.client._get_registry_client().delete_model_version(store.name, "1")
    assert "jasper@v2" in fails(2, *NOW, "--yes")
    store.client.copy_model_version("models:/jasper/2", "moved")
    live.delete_version()
    collect()
    assert not tagged.files() and ok("verify", "moved@v1")["ok"]


def test_a_copy_onto_a_prompts_name(net):
    net.client.register_prompt("greeting", "Hello")
    net.client.copy_model_version("models:/net/1", "greeting")
    net.delete_version()
    assert "greeting@v2" in fails(2, *NOW, "--yes") and net.files()
    net.client.copy_model_version("models:/greeting/2", "moved")
    net.client.delete_prompt_version("greeting", "2")
    assert "moved@v1 refers to it" in reasons(collect()) and ok("verify", "moved@v1")["ok"]


def test_a_hidden_version_that_is_registered_just_before_the_deletion(net):
    net.client.register_prompt("greeting", "Hello")
    net.delete_version()
    real = References.catch_up

    def catch_up(references):
        net.client._get_registry_client().create_model_version("greeting", net.uri, await_creation_for=0)
        real(references)

    with mock.patch.object(References, "catch_up", catch_up):
        assert "gc stopped: the registry has greeting@v2" in fails(2, *NOW, "--yes")
    assert net.files()


def test_prompts_and_gaps_in_the_numbers_do_not_stop_gc(net):
    for text in ("Hello", "Hi"):
        net.client.register_prompt("greeting", text)
    register(net.client, "s3://somewhere/else", "net")
    net.delete_version()
    assert reasons(collect()) == "" and not net.files()


def test_a_rerun_keeps_the_files_of_a_hidden_version_whose_job_was_killed_after_its_commit(store, tiny):
    abandon("import", tiny, "--name", "net", at="modelops.jobs.register.finish_run")
    net = Stored.of(store.client, "net")
    store.client.rename_registered_model("net", "renamed")
    store.client.set_model_version_tag("renamed", "1", PROMPT_TAG, "true")
    ok("import", tiny, "--name", "net")
    assert net.files() and store.client.get_run(net.run_id).info.status == "FINISHED"


def test_a_name_whose_versions_are_hidden_takes_no_new_one_and_has_no_latest(net, tiny):
    net.client.set_model_version_tag("net", "1", PROMPT_TAG, "true")
    for command in (("import", tiny, "--name", "net"), ("inspect", "net@latest")):
        assert "search does not list them" in fails(2, *command)
    assert [int(version.version) for version in net.client.get_registered_model("net").latest_versions] == [1]
