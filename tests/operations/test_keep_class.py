"""A version remembers the classes that were kept for it."""

import enum
import json
import shutil
from pathlib import Path

import pytest
import torch

import modelops
from tests.support.checkpoints import stored_file
from tests.support.command_line import fails, ok

WEIGHTS = {"fc.weight": torch.ones(2, 2), "fc.bias": torch.ones(2)}
HALF = ("--apply", "cast", "--dtype", "float16")
STAGE = f"{__name__}.Stage"


class Stage(enum.Enum):
    WARM_UP = 1


@pytest.fixture(autouse=True)
def source(own_folder):
    torch.save({"state_dict": WEIGHTS, "stage": Stage.WARM_UP}, "in.pt")


def recorded(store, number):
    return json.loads(stored_file(store, number, "lineage.json").read_text())["kept_classes"]


def test_later_commands_on_the_version_and_its_child_need_no_flag(store):
    ok("import", "in.pt", "--name", "jasper", "--keep-class", "tests.*")
    ok("transform", "--model", "jasper@v1", *HALF)
    for number in (1, 2):
        ref = f"jasper@v{number}"
        assert recorded(store, number) == [STAGE]
        assert f"`{STAGE}`" in store.client.get_model_version("jasper", str(number)).description
        assert ok("verify", ref, "--replay")["warnings"] == []
        assert (seen := ok("inspect", ref))["warnings"] == [] and "stage" in seen["values"]
        pulled = ok("pull", ref, "--output", f"v{number}")
        assert STAGE in pulled["warnings"][0]
        assert torch.load(pulled["checkpoint"], weights_only=False)["stage"] is Stage.WARM_UP
    assert (difference := ok("diff", "jasper@v1", "jasper@v2"))["values"] == difference["warnings"] == []
    assert STAGE not in " ".join(ok("pull", "jasper@v2", "--as", "safetensors", "--output", "flat")["warnings"])


def test_job_is_known_by_the_classes_that_it_keeps_and_not_by_the_patterns(store):
    jobs = [["--drop-unknown"], ["--keep-class", STAGE], ["--keep-class", "tests.*", "--drop-unknown"]]
    assert [ok("import", "in.pt", "--name", "jasper", *flags)["version"] for flags in jobs] == [1, 2, 2]
    assert "--keep-class" in fails(2, "transform", "--model", "jasper@v1", *HALF)
    assert [ok("transform", "--model", "jasper@v1", *HALF, *flags)["version"] for flags in jobs] == [3, 4, 4]
    assert [recorded(store, number) for number in (3, 4)] == [[], [STAGE]]
    assert ok("verify", "jasper@v4", "--replay")["ok"]


def test_class_whose_value_a_step_removed_is_not_recorded_but_still_replays(store):
    Path("recipe.yaml").write_text("steps:\n  - strip-training-state\n")
    torch.save({"state_dict": WEIGHTS, "optimizer": {"stage": Stage.WARM_UP}}, "in.pt")
    modelops.transform("in.pt", recipe="recipe.yaml", name="jasper", keep_classes=STAGE)
    assert recorded(store, 1) == [] and ok("pull", "jasper@v1", "--output", "out")["warnings"] == []
    assert ok("verify", "jasper@v1", "--replay")["ok"]


def test_folder_cannot_grant_itself_a_class(store):
    modelops.import_checkpoint("in.pt", "jasper", keep_classes=[STAGE])
    shutil.copytree(stored_file(store, 1, ""), "copy")
    assert STAGE in fails(2, "transform", "--model", "copy", *HALF, "--output", "out.pt")


def test_import_stores_a_module_that_is_a_setting_and_its_warning_gives_the_flag(store):
    torch.save({"state_dict": WEIGHTS, "criterion": torch.nn.MSELoss()}, "in.pt")
    flag = "--keep-class torch.nn.modules.loss.MSELoss"
    (warning,) = ok("import", "in.pt", "--name", "jasper")["warnings"]
    assert "'criterion'" in warning and flag in warning
    assert ok("verify", "jasper@v1")["warnings"] == []
    assert flag in fails(2, "transform", "--model", "jasper@v1", *HALF)
    ok("transform", "--model", "jasper@v1", *HALF, *flag.split())
    assert ok("verify", "jasper@v2", "--replay")["ok"]
    assert isinstance(
        torch.load(stored_file(store, 2, "data/in.pt"), weights_only=False)["criterion"], torch.nn.MSELoss
    )


def test_network_loads_from_a_version_with_a_kept_class(store, jasper_v1):
    torch.save({**torch.load(jasper_v1), "stage": Stage.WARM_UP}, jasper_v1)
    modelops.import_checkpoint(jasper_v1, "jasper", sidecars=["jasper.toml"], keep_classes=STAGE)
    assert isinstance(modelops.load_network("jasper@v1"), torch.nn.Module)


def test_pose_export_takes_the_flag_that_its_refusal_offers():
    poses = [torch.rand(70, 4)]
    torch.save({"outputs": poses, "reference": poses, "stage": Stage.WARM_UP}, "poses.pt")
    export = ("export", "poses", "poses.pt", "--output", "out")
    assert f"--keep-class {STAGE}" in fails(2, *export)
    assert ok(*export, "--keep-class", STAGE)["metrics"]["chunks"] == 1
