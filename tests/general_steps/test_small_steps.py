"""edit-config, graft and fold-weight-norm."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from tests.support.command_line import fails, ok
from tests.support.folders import model, pipeline, weights, write

FOLDER = ("transform", "--model", "base", "--output", "out", "--overwrite")
FILE = ("transform", "--model", "in.pt", "--output", "out.pt", "--overwrite")
EDIT, GRAFT = ("--apply", "edit-config"), ("--apply", "graft", "--donor", "donor.pt")


def config(folder="out"):
    return json.loads(Path(folder, "config.json").read_text())


def test_fields_are_set_in_place_with_the_types_that_were_meant():
    model("base", **{"config.json": {"layers": 4, "text": {"eps": 0.1, "act": "relu"}, "tied": True}})
    fields = ["layers=3", "text.eps=1e-5", "text.act=gelu", "tied=False", "new=[1, 2]"]
    ok(*FOLDER, *EDIT, *(word for field in fields for word in ("--fields", field)))
    expected = {"layers": 3, "text": {"eps": 1e-5, "act": "gelu"}, "tied": False, "new": [1, 2]}
    assert Path("out/config.json").read_text() == json.dumps(expected, indent=2) + "\n"
    assert "no config has a place for vision.eps" in fails(2, *FOLDER, *EDIT, "--fields", "vision.eps=1")
    assert "already" in fails(3, *FOLDER, *EDIT, "--fields", "layers=4")


def test_old_values_must_hold_and_make_the_edit_reversible():
    model("base", **{"config.json": {"layers": 4, "eps": 0.1}})
    write("r.yaml", "steps: [{step: edit-config, with: {fields: {layers: 3, eps: 1e-5}, was: {layers: 4, eps: 0.1}}}]")
    ok(*FOLDER, "--recipe", "r.yaml")
    assert config() == {"layers": 3, "eps": 1e-5}
    again = ("transform", "--model", "out", "--output", "back", "--recipe", "r.yaml")
    assert "layers is 3 in config.json, and not 4" in fails(2, *again)
    ok(*again, "--reverse")
    assert config("back") == config("base")
    write("r.yaml", "steps: [{step: edit-config, with: {fields: {layers: 3}}}]")
    assert "edit-config has no reverse" in fails(2, *FOLDER, "--recipe", "r.yaml", "--reverse")


def test_a_new_field_of_a_pipeline_names_its_network():
    pipeline("base", "unet", "vae")
    assert "unet/, vae/" in fails(2, *FOLDER, *EDIT, "--fields", "size=8")
    ok(*FOLDER, *EDIT, "--fields", "vae/size=8")
    assert (config("out/unet").get("size"), config("out/vae")["size"]) == (None, 8)


def test_a_graft_reaches_the_ema_and_the_optimizer_forgets_it(store):
    network = nn.ModuleDict({"body": nn.Linear(2, 2), "head": nn.Linear(2, 3)})
    optimizer = torch.optim.Adam(network.parameters())
    sum(parameter.sum() for parameter in network.parameters()).backward()
    optimizer.step()
    ema = {f"module.{key}": value + 1 for key, value in network.state_dict().items()}
    torch.save({"model": network.state_dict(), "ema": ema, "optimizer": optimizer.state_dict()}, "in.pt")
    torch.save({"state_dict": (donor := nn.ModuleDict({"fc": nn.Linear(2, 5)}).state_dict())}, "donor.pt")
    ok("transform", "--model", "in.pt", *GRAFT, "--take", r"^fc\. -> head.", "--name", "net")
    assert ok("verify", "net@v1", "--replay")["ok"]
    result = torch.load(ok("pull", "net@v1", "--output", "out")["checkpoint"])
    assert list(result["model"]) == list(network.state_dict())
    assert torch.equal(result["model"]["head.bias"], donor["fc.bias"])
    assert torch.equal(result["ema"]["module.head.weight"], donor["fc.weight"])
    assert torch.equal(result["ema"]["module.body.bias"], ema["module.body.bias"])
    assert (result["optimizer"]["param_groups"][0]["params"], list(result["optimizer"]["state"])) == (
        [0, 1, 2, 3],
        [0, 1],
    )


def test_a_new_weight_joins_its_module_in_a_folder():
    model("base", **{"model.safetensors": {"a.weight": torch.ones(2), "z.weight": torch.ones(2)}})
    torch.save({"a.bias": torch.zeros(2), "other.bias": torch.zeros(2)}, "donor.pt")
    ok(*FOLDER, *GRAFT, "--take", "^a", "--accept", "load")
    assert set(load_file("out/model.safetensors")) == {"a.weight", "a.bias", "z.weight"}
    assert "matches no key" in fails(2, *FOLDER, *GRAFT, "--take", "^b")
    assert "taken" in fails(2, *FOLDER, *GRAFT, "--take", r"^\w+ -> same")


def test_one_of_two_tied_weights_is_not_grafted_alone():
    table, new = torch.ones(4, 2), torch.zeros(4, 2)
    torch.save({"embed.weight": table, "head.weight": table}, "in.pt")
    torch.save({"embed.weight": new, "head.weight": new}, "donor.pt")
    assert "--accept ties" in fails(3, *FILE, *GRAFT, "--take", "head")
    ok(*FILE, *GRAFT, "--take", "weight")
    assert len({value.data_ptr() for value in torch.load("out.pt").values()}) == 1


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("norm", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
@pytest.mark.parametrize("dim", [0, 2, None])
def test_folded_weights_give_the_same_outputs_in_a_plain_network(norm, dim):
    normed, average = (nn.Sequential(norm(nn.Conv1d(2, 3, 4), dim=dim)) for _ in range(2))
    for parameter in normed.parameters():
        parameter.data *= torch.rand_like(parameter) + 1
    torch.save({"model": normed.state_dict(), "model_ema": average.state_dict()}, "in.pt")
    ok(*FILE, "--apply", "fold-weight-norm")
    plain, inputs = nn.Sequential(nn.Conv1d(2, 3, 4)), torch.randn(1, 2, 9)
    for entry, original in (("model", normed), ("model_ema", average)):
        plain.load_state_dict(torch.load("out.pt")[entry])
        torch.testing.assert_close(plain(inputs), original(inputs))


def test_folding_refuses_an_optimizer_and_a_checkpoint_without_norms():
    normed = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))
    torch.save({"model": normed.state_dict(), "optimizer": torch.optim.Adam(normed.parameters()).state_dict()}, "in.pt")
    assert "strip-training-state" in fails(2, *FILE, "--apply", "fold-weight-norm")
    ok(*FILE, "--apply", "strip-training-state", "--apply", "fold-weight-norm")
    torch.save(weights(), "in.pt")
    assert "no weight_g" in fails(2, *FILE, "--apply", "fold-weight-norm")
