from pathlib import Path

from tests.registry_hooks.support import MIGRATE, register, write_rules
from tests.support.command_line import cli, fails, ok


def behind(*name):
    return {item["ref"]: item["migrated_to"] for item in ok("status", *name)["behind"]}


def test_status_tells_migrated_versions_from_those_still_to_do(store, jasper_v1):
    ok("import", jasper_v1, "--name", "jasper")
    register(store.client, "jasper", jasper_v1)
    register(store.client, "other", jasper_v1)
    ok("transform", "--model", "jasper@v1", "--name", "converted")

    assert behind() == {"jasper@v1": ["converted@v1"], "jasper@v2": [], "other@v1": []}
    assert behind("jasper") == {"jasper@v1": ["converted@v1"], "jasper@v2": []}
    assert behind("converted") == {}
    assert "4 versions: 3 behind, of which 2 not migrated." in cli("status").stdout

    store.client.delete_model_version("converted", "1")
    assert ok("status")["pending"] == 3


def test_a_migration_counts_through_an_edit_in_between(store, jasper_v1):
    ok("import", jasper_v1, "--name", "jasper")
    ok("transform", "--model", "jasper@v1", "--apply", "cast", "--dtype", "float16")
    assert behind() == {"jasper@v1": [], "jasper@v2": []}

    ok("transform", "--model", "jasper@v2")
    assert behind() == {"jasper@v1": ["jasper@v3"], "jasper@v2": ["jasper@v3"]}


def test_status_goes_on_past_an_unreadable_version_and_shows_why_a_hook_failed(store, jasper_v1):
    Path("notes.txt").write_text("not a checkpoint")
    register(store.client, "a-readme", "notes.txt")
    register(store.client, "jasper", jasper_v1)
    cli("hooks", "reconcile", "--wait", "--rules", write_rules(MIGRATE + "    require: wer<=0.1"))

    found = ok("status")

    assert [item["ref"] for item in found["unreadable"]] == ["a-readme@v1"]
    assert "wer was not measured" in found["behind"][0]["errors"]["migrate"]


def test_status_names_a_missing_model(store):
    assert "no model named 'jasper'" in fails(2, "status", "jasper")


def test_status_creates_no_store():
    assert "there is no MLflow store" in fails(2, "status")
    assert not list(Path().iterdir())
