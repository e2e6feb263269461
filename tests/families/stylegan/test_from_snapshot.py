"""Settings from pickled modules, and telling StyleGAN2 from its forks."""

import pytest
import torch

import modelops
from modelops.core.errors import CannotRunError
from modelops.testing import check_step
from tests.families.stylegan.pickles import convert, load, outcomes, save
from tests.support.cases import case


def test_the_steps_keep_their_contract():
    converted = check_step("stylegan-pickle-to-pytorch", case("stylegan", "pt_ada") / "input.pkl")
    assert check_step("force-fp16", converted).get("init_kwargs")["D"]["conv_clamp"] == 256


def test_whichever_entries_are_present_are_converted():
    reply, found = convert(save({"G": load("pt_ada")["G"], "E": load("pt_encoder")["E"]}), "--samples", 1)
    assert list(found) == ["G", "E", "init_kwargs", "kinds", "training_set_kwargs", "format"]
    assert found["kinds"] == {"G": "StyleGAN2 generator", "E": "Encoder"}
    assert outcomes(reply)["the network runs"] == "passed"
    with pytest.raises(CannotRunError, match="no network for E"):
        modelops.load_network("converted.pt", "E")


def test_attributes_win_over_recorded_arguments():
    generator = load("pt_ada")["G"]
    generator.state()["_init_kwargs"]["synthesis_kwargs"].update(channel_base=32768, num_fp16_res=4, conv_clamp=7)
    for size in (4, 8, 16):
        generator.state(f"synthesis.b{size}")["_buffers"]["resample_filter"] = torch.tensor([[1, 2], [2, 4]]) / 9
        if size > 4:
            generator.state(f"synthesis.b{size}.conv0")["_buffers"]["resample_filter"] = torch.ones(2, 2) / 4
    generator.state("synthesis.b16")["use_fp16"] = True
    found = convert(save({"G_ema": generator}))[1]["init_kwargs"]["G_ema"]
    assert (found["channel_base"], found["channel_max"], found["num_fp16_res"]) == (80, 14, 1)
    assert found["conv_clamp"] is None
    assert found["resample_filter"] == pytest.approx([1 / 3, 2 / 3])


def with_option(generator):
    generator.state()["_init_kwargs"]["mapping_kwargs"]["attention"] = True


def with_tensor(generator):
    generator.state("synthesis")["_buffers"]["gate"] = torch.ones(1)


def with_module(generator):
    generator.state("mapping")["_modules"]["dropout"] = torch.nn.Dropout()


def with_odd_layer(generator):
    generator.state("synthesis.b8.conv1")["activation"] = "relu"


@pytest.mark.parametrize(
    ("edit", "reason"),
    [
        (with_option, "the option attention is unknown"),
        (with_tensor, "synthesis.gate has no place"),
        (with_module, "extra module mapping.dropout"),
        (with_odd_layer, "differ in activation"),
    ],
)
def test_a_fork_that_keeps_the_class_name_is_extracted_but_not_run(edit, reason):
    generator = load("pt_ada")["G_ema"]
    edit(generator)
    reply, found = convert(save({"G_ema": generator}), "--samples", 1, "--force-fp16")
    assert reason in reply["warnings"][0]
    assert outcomes(reply)["the network runs"] == "not run"
    assert found["init_kwargs"]["G_ema"]["synthesis_kwargs"]["num_fp16_res"] == 4


def test_a_generator_around_a_stylegan2_backbone_is_extracted_with_its_attributes():
    snapshot = load("pt_ada")
    wrapper = load("pt_encoder")["E"]
    wrapper.meta["class_name"] = "TriPlaneGenerator"
    del wrapper.state()["_init_kwargs"]
    wrapper.state().update(rendering_kwargs={"depth_resolution": 48}, _modules={"backbone": snapshot["G"]})
    reply, found = convert(save({"G_ema": wrapper, "D": snapshot["D"]}), "--samples", 1)
    assert found["init_kwargs"]["G_ema"] == {"rendering_kwargs": {"depth_resolution": 48}}
    assert "backbone.mapping.w_avg" in found["G_ema"]
    assert (outcomes(reply)["the networks load strictly"], outcomes(reply)["the network runs"]) == ("passed", "not run")


def test_force_fp16_says_so_when_there_is_nothing_to_set():
    reply, _ = convert(case("stylegan", "pt_encoder") / "input.pkl", "--force-fp16")
    assert "nothing to set" in reply["warnings"][0]
