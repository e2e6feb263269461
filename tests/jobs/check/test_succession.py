"""An alias moves only to a version whose weights are numbers, and that loads as the holder does."""

import pytest
import torch

from tests.support.command_line import fails, ok
from tests.support.folders import HALF, weights, write

LIVE = ("--alias", "live")


def holder(store, name="net"):
    return int(store.client.get_model_version_by_alias(name, "live").version)


def test_neither_a_job_nor_promote_moves_it_to_nan(store):
    torch.save(weights() | {"attention.mask": torch.tensor([0, -torch.inf])}, "good.pt")
    torch.save(weights(torch.nan), "bad.pt")
    ok("import", "good.pt", "--name", "net", *LIVE)
    jobs = (("import", "bad.pt", "--name", "net"), ("transform", "--model", "bad.pt", *HALF, "--name", "net"))
    for job in jobs:
        assert "fc.weight" in fails(3, *job, *LIVE)
    assert store.versions("net") == [1]
    for job in jobs:
        version = ok(*job)["version"]
        assert "--accept nan" in fails(3, *job, *LIVE)
        assert "--accept nan" in fails(3, "promote", f"net@v{version}", *LIVE)
    assert holder(store) == 1
    ok("promote", "net@v2", *LIVE, "--accept", "nan")
    assert store.client.get_model_version("net", "2").tags["modelops.alias.live"].endswith("--accept nan")
    ok("promote", "net@v1", *LIVE)
    assert ok("rollback", "net", *LIVE)["version"] == 2


def test_a_safetensors_file_stays_one_and_keeps_its_alias_from_another_format(store):
    write("model.safetensors", weights())
    ok("import", "model.safetensors", "--name", "net", *LIVE)
    job = ("transform", "--model", "net@v1", *HALF)
    ok(*job, *LIVE)
    assert ok("pull", "net@live", "--output", "out")["checkpoint"] == "out/model.safetensors"
    assert "it lacks the safetensors format" in fails(3, *job, "--as", "torch", *LIVE)
    assert holder(store) == 2
    ok(*job, "--as", "torch", *LIVE, "--accept", "loader")
    assert ok(*job, "--as", "torch")["status"] == "reused"
    ok(*job, "--output", "out.pt")
    assert torch.load("out.pt", weights_only=True).keys() == weights().keys()


@pytest.mark.parametrize("nest", [lambda module: module, lambda module: {"model": module, "epoch": 3}])
def test_a_module_gives_neither_its_alias_nor_its_file_to_its_state_dict(store, nest):
    torch.save(nest(torch.nn.Sequential(torch.nn.Linear(2, 2))), "in.pt")
    ok("import", "in.pt", "--name", "net", *LIVE)
    assert "the network itself" in fails(3, "transform", "--model", "net@live", *HALF, *LIVE)
    assert "holds a network" in fails(2, "transform", "--model", "in.pt", *HALF, "--output", "in.pt", "--overwrite")
    assert "holds a network" in fails(2, "pull", "in.pt", "--as", "torch", "--output", ".", "--overwrite")


def test_an_mlflow_flavour_must_survive_but_other_keys_are_no_reason(store):
    write("served/MLmodel", "flavors: {python_function: {loader_module: mine}}")
    torch.save(weights(), "served/net.pt")
    ok("import", "served", "--name", "net", *LIVE)
    ok("transform", "--model", "net@live", *HALF, *LIVE)
    rename = ("transform", "--model", "net@live", "--apply", "rename-keys", "--rule", "fc -> head")
    assert "the MLflow flavour python_function" in fails(3, *rename, *LIVE)
    ok(*rename, *LIVE, "--accept", "loader")
    ok("transform", "--model", "net@live", "--apply", "rename-keys", "--rule", "head -> out", *LIVE)
    assert holder(store) == 4


def test_our_own_pyfunc_counts_only_within_its_layout(imported):
    ok("transform", "--model", "jasper@v1", "--to", "v2", *LIVE)
    assert "python_function" in fails(3, "transform", "--model", "jasper@v2", "--as", "safetensors", *LIVE)
    ok("promote", "jasper@v1", *LIVE)
