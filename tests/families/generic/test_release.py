"""strip-training-state and `--as safetensors`: the way from a training checkpoint to a release."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from examples import make_jasper, make_singer
from tests.families.generic.trained import apply, network, refusal, training_checkpoint
from tests.support.checkpoints import assert_same
from tests.support.command_line import fails, ok


def test_stripping_keeps_whatever_inference_might_need():
    tree = training_checkpoint()
    needed = {"noise_scheduler": {"betas": torch.ones(3)}, "feature_scaler": {"mean": 0.5}, "config": {"lr": 1}}
    result, _ = apply({**tree, **needed, "trainer": {"adam": tree["opt"]}}, "strip-training-state")
    assert_same(result, {**{key: tree[key] for key in ("epoch", "model", "model_ema")}, **needed, "trainer": {}})
    assert "no training state" in refusal(3, result, "strip-training-state")


@pytest.mark.parametrize("is_diffsinger", [True, False])
def test_lightnings_lists_are_emptied_and_not_removed(is_diffsinger):
    tree = {**make_singer.checkpoint(), "callbacks": {"best": "/home/someone/run.ckpt"}}
    if not is_diffsinger:
        tree.update(state_dict=network().state_dict(), category=None)
    result, _ = apply(tree, "strip-training-state")
    del tree["callbacks"]
    assert_same(result, {**tree, "optimizer_states": [], "lr_schedulers": []})


def test_a_family_decides_what_is_training_state():
    result, reply = apply(make_jasper.checkpoint(), "strip-training-state")
    assert (list(result), reply["layout"]) == (["epoch", "state_dict", "ema_state_dict"], "jasper:v1")


def test_a_pull_as_safetensors_loads_strictly_and_says_what_it_left_out(store):
    torch.save(tree := training_checkpoint(), "net.pt")
    ok("import", "net.pt", "--name", "net")
    reply = ok("pull", "net@v1", "--output", "out", "--as", "safetensors")
    weights = load_file(reply["checkpoint"])
    network().load_state_dict(weights)
    assert all(weights[key].equal(tensor) for key, tensor in tree["model"].items())
    assert Path(reply["checkpoint"]).name == "net.safetensors"
    assert reply["warnings"][0].endswith("Left out: epoch, model_ema, opt, scheduler, scaler, rng_state.")
    assert "1 tied tensor" in reply["warnings"][1]


def test_safetensors_goes_through_a_step_and_back():
    state = {"b": torch.rand(3), "a": torch.arange(3), "empty": torch.ones(0, 2), "one": torch.tensor(True)}
    save_file(state, "in.safetensors", {"format": "pt", "licence": "MIT"})
    flags = ("--apply", "cast", "--dtype", "bfloat16", "--output", "out.safetensors")
    assert "metadata: licence" in ok("transform", "--model", "in.safetensors", *flags)["warnings"][0]
    for key, tensor in load_file("out.safetensors").items():
        assert_same(tensor, state[key].bfloat16() if state[key].is_floating_point() else state.pop(key))
    assert list(state) == ["b", "empty"]


def test_networks_of_equal_rank_are_all_written_under_their_names():
    torch.save({"gen": {"w": torch.ones(1)}, "disc": {"w": torch.ones(2)}}, "in.pt")
    ok("transform", "--model", "in.pt", "--output", "out.bin", "--as", "safetensors")
    assert load_file("out.bin").keys() == {"gen.w", "disc.w"}


def test_what_safetensors_cannot_hold_is_refused():
    torch.save({"w": torch.ones(1, dtype=torch.complex128)}, "in.pt")
    assert "w is complex128" in fails(2, "transform", "--model", "in.pt", "--output", "out.safetensors")
    assert not Path("out.safetensors").exists()
