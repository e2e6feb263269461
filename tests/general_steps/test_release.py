"""strip-training-state and `--as safetensors`: the way from a training checkpoint to a release."""

from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from examples import make_jasper, make_singer
from tests.general_steps.trained import apply, network, refusal, training_checkpoint, weights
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
    ok("transform", "--model", "in.safetensors", *flags)
    assert safe_open("out.safetensors", "pt").metadata()["licence"] == "MIT"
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


@pytest.mark.parametrize(
    "state", [{"ema_state_dict": weights(2), "decay": 0.9}, {"shadow_params": [torch.ones(2)]}, {"copy": weights(2)}]
)
def test_a_callback_that_holds_an_average_is_not_stripped(state):
    best = {"best_k_models": {"ema.ckpt": torch.tensor(0.5)}}
    result, reply = apply(
        {"state_dict": weights(1), "callbacks": {"Mine": state, "Best": best}}, "strip-training-state"
    )
    assert_same(result, {"state_dict": weights(1), "callbacks": {"Mine": state}})
    assert not reply["warnings"]


def test_an_average_in_a_wrapper_outlives_the_optimizer_and_master_weights_do_not():
    average = {"ema": (torch.ones(2),), "decay": 0.9}
    wrapper = {"opt": {"state": {}, "param_groups": []}, "master_params": weights(3), **average}
    result, reply = apply({"state_dict": weights(1), "optimizer_states": [wrapper]}, "strip-training-state")
    assert_same(result["optimizer_states"], [average])
    assert not reply["warnings"]


def test_an_average_among_the_moments_is_not_lost_unasked():
    optimizer = {"state": {0: {"param_ema": torch.ones(2)}}, "param_groups": []}
    job = {"state_dict": weights(1), "optimizer_states": [optimizer]}, "strip-training-state"
    assert "optimizer_states/0/state/0/param_ema would be lost" in refusal(3, *job)
    assert apply(*job, "--accept", "ema")[0]["optimizer_states"] == []


def test_an_average_that_has_become_the_weights_is_not_mourned():
    tree = {"state_dict": weights(1), "optimizer": {"state": {}, "param_groups": [], "ema": weights(2)}}
    result, reply = apply(tree, "use-ema", "--apply", "strip-training-state")
    assert_same(result, {"state_dict": weights(2)})
    assert not reply["warnings"]


@pytest.mark.parametrize("entry", ["optimizer", "optimizer_states"])
def test_stripping_is_not_offered_to_a_job_that_strips(entry):
    stateless = torch.optim.SGD(network().parameters()).state_dict()
    tree = {"state_dict": weights(1), entry: stateless if entry == "optimizer" else [stateless]}
    assert "--apply strip-training-state" in apply(tree, "cast", "--dtype", "fp16")[1]["warnings"][0]
    assert not apply(tree, "cast", "--dtype", "fp16", "--apply", "strip-training-state")[1]["warnings"]


def quantized():
    return torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(torch.nn.Linear(4, 4))).state_dict()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("make", "name"),
    [
        (quantized, "_packed_params"),
        (lambda: {"state_dict": quantized(), "ema": weights(2)}, "_packed_params"),
        (lambda: {"model": {**weights(1), "adj": torch.eye(2).to_sparse()}}, "model/adj"),
        (lambda: {**weights(1), "1.weight": torch.ones(2, device="meta")}, "1.weight"),
        (lambda: {**weights(1), "0._extra_state": {"scale": torch.ones(2)}}, "0._extra_state"),
        (lambda: {"model": {"net": weights(1), "codes": torch.ones(2)}}, "model/codes"),
        (lambda: {"model": [torch.ones(2)], "ema": weights(2)}, "weights: model"),
    ],
)
def test_safetensors_that_would_lack_main_weights_is_refused(make, name):
    torch.save(make(), "in.pt")
    assert name in fails(2, "transform", "--model", "in.pt", "--output", "out.safetensors")
    assert not Path("out.safetensors").exists()


def test_what_is_not_among_the_main_weights_is_only_named():
    tree = {"model": {**weights(1), "0._extra_state": {"version": 2}}, "graph": torch.eye(2).to_sparse()}
    torch.save(tree, "in.pt")
    reply = ok("transform", "--model", "in.pt", "--output", "out.safetensors")
    assert reply["warnings"][0].endswith("Left out: model/0._extra_state, graph.")
