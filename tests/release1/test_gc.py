"""`gc` on the store and the queue that release 1 left."""

from pathlib import Path

from tests.support.command_line import ok

COLLECT = ("gc", "--older-than", "0", "--yes")


def stored():
    return {path for path in Path("mlruns").rglob("*") if path.is_file()}


def test_only_a_deleted_versions_folder_goes_and_pruned_jobs_stay_settled(released):
    before = stored()
    first = ok(*COLLECT)
    assert (first["unused"], first["spared"], stored()) == ([], [], before)
    assert first["pruned"]["hook job"] == 1
    assert ok("hooks", "reconcile", "--dry-run")["settled"] == 2

    model_id = released.client.get_model_version("jasper", "1").source.removeprefix("models:/")
    released.client.delete_model_version("jasper", "1")
    assert [folder["name"] for folder in ok(*COLLECT)["unused"]] == ["jasper@v1"]
    assert stored() == {path for path in before if model_id not in path.parts} != before
    assert ok("verify", "jasper@v2")["ok"]
