"""An alias moves only to verified files, and every move enters its history."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import modelops
from modelops.registry.aliases import turns
from modelops.registry.aliases.history import Alias
from modelops.registry.client.store import Store
from tests.faults.injection import in_processes
from tests.registry_hooks.support import holder, register, write_rules
from tests.support.checkpoints import flip_bit, stored_file
from tests.support.command_line import fails, ok

TO_V2 = ("transform", "--model", "jasper@v1", "--to", "v2")


def import_small(registry, count):
    torch.save({"w": torch.ones(2)}, "in.pt")
    for _ in range(count):
        ok("import", "in.pt", "--name", registry.name, "--force")


def history(registry, alias="live"):
    return registry.client.get_registered_model(registry.name).tags[f"modelops.moves.{alias}"]


@pytest.mark.parametrize(
    "name", ["data/jasper.pt", "data/jasper.yaml", "MLmodel", "lineage.json", "manifest.json", "code/*/model.py"]
)
def test_no_way_of_moving_an_alias_leads_to_a_damaged_file(imported, name):
    ok(*TO_V2, "--alias", "live")
    ok("promote", "jasper@v1", "--alias", "live")
    (path,) = stored_file(imported, 2, "").glob(name)
    path.write_bytes(path.read_bytes()[:-1] + b" ")
    for command in (("promote", "jasper@v2"), ("rollback", "jasper"), ("transform", "--model", "jasper@v2")):
        fails(3, *command, "--alias", "live")
    assert holder(imported, "live") == 1
    assert "modelops.damaged" not in imported.client.get_model_version("jasper", "2").tags
    assert ok(*TO_V2, "--alias", "live")["version"] == holder(imported, "live") == 3


def test_a_hook_makes_a_damaged_result_again_before_it_moves_the_alias(imported):
    ok(*TO_V2)
    flip_bit(stored_file(imported, 2))
    write_rules('rules: [{name: migrate, model: jasper, layout: "jasper:v1", to: v2, alias: live}]')
    assert [job["result"] for job in ok("hooks", "reconcile", "--wait")["jobs"]] == ["jasper@v3"]
    assert holder(imported, "live") == 3


def test_rollback_goes_back_to_a_model_that_it_cannot_read_but_not_to_one_that_is_gone(store):
    Path("model.onnx").write_text("not a checkpoint")
    foreign = register(store.client, "jasper", "model.onnx")
    store.client.set_registered_model_alias("jasper", "live", "1")
    import_small(store, 1)
    ok("promote", "jasper@v2", "--alias", "live")
    assert "was not verified" in ok("rollback", "jasper", "--alias", "live")["warnings"][0]
    ok("promote", "jasper@v2", "--alias", "live")
    shutil.rmtree(store.client.get_run(foreign.run_id).info.artifact_uri.removeprefix("file://"))
    assert "does not exist" in fails(2, "rollback", "jasper", "--alias", "live")


def assert_one_chain(registry, numbers):
    moves = [move.split(" to ") for move in history(registry).split(", ")]
    assert [before for before, _ in moves] == ["none", *(after for _, after in moves[:-1])]
    assert sorted(after for _, after in moves) == [f"v{number}" for number in numbers]
    assert moves[-1][1] == f"v{holder(registry, 'live')}"
    assert list(registry.client.get_registered_model(registry.name).tags) == ["modelops.moves.live"]


def test_moves_that_start_together_all_enter_the_history(store, monkeypatch):
    import_small(store, 4)
    together, real = threading.Barrier(4, timeout=60), turns.ownership
    monkeypatch.setattr(turns, "ownership", lambda: (together.wait(), real())[1])
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda number: modelops.promote(f"jasper@v{number}", "live"), range(1, 5)))
    assert_one_chain(store, range(1, 5))


def test_so_do_those_of_several_processes_through_a_server(server):
    import_small(server, 4)
    ran = in_processes([["promote", f"{server.name}@v{number}", "--alias", "live"] for number in range(1, 5)])
    assert [each.stderr for each in ran if each.code] == []
    assert_one_chain(server, range(1, 5))


def test_a_claim_from_a_machine_that_has_gone_is_waited_out(store, monkeypatch):
    import_small(store, 1)
    with turns.alias_turn(Store.at(), "jasper", "live"):
        (claim,) = store.client.get_registered_model("jasper").tags
    store.client.set_registered_model_tag("jasper", claim, "another-machine 1 0")
    monkeypatch.setattr(turns, "_ABANDONED_SECONDS", 0.2)
    ok("promote", "jasper@v1", "--alias", "live")
    assert_one_chain(store, [1])


def test_a_rollback_does_not_undo_a_move_that_overtook_it(store, monkeypatch):
    import_small(store, 3)
    for number in (1, 2):
        ok("promote", f"jasper@v{number}", "--alias", "live")
    real = Alias.last_move

    def overtaken(alias):
        monkeypatch.setattr(Alias, "last_move", real)
        modelops.promote("jasper@v3", "live")
        return real(alias)

    monkeypatch.setattr(Alias, "last_move", overtaken)
    assert "was moved while" in fails(2, "rollback", "jasper", "--alias", "live")
    assert holder(store, "live") == 3


def test_the_models_page_gets_one_short_line_and_the_version_says_who_moved_it(store, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", "release-bot")
    import_small(store, 2)
    for number in (1, 2):
        ok("promote", f"jasper@v{number}", "--alias", "live")
    assert store.client.get_registered_model("jasper").tags == {"modelops.moves.live": "none to v1, v1 to v2"}
    assert store.client.get_model_version("jasper", "2").tags["modelops.alias.live"].endswith(" from v1 by release-bot")
