"""Settings from pickled modules, and telling StyleGAN2 from its forks."""

import pytest
import torch

import modelops
from modelops.base.errors import CannotRunError
from modelops.testing import check_step
from tests.families.stylegan.checkout import Encoder, built, persistent, trained_eg3d
from tests.families.stylegan.pickles import convert, load, outcomes, save
from tests.support.cases import case
from tests.support.command_line import fails, ok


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
        (with_tensor, "unexpected: synthesis.gate"),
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


def test_an_extracted_network_keeps_its_plain_attributes_and_no_other_does():
    snapshot = load("pt_ada") | {"G_ema": persistent(trained_eg3d()), "E": load("pt_encoder")["E"]}
    sizes = {"c_dim": 2, "img_resolution": 8, "img_channels": 3}
    wanted = sizes | {"neural_rendering_resolution": 128, "rendering_kwargs": {"ray_end": 3.3}}
    found = convert(save(snapshot))[1]
    assert found["attributes"] == {"G_ema": wanted}
    assert found["init_kwargs"]["G_ema"]["rendering_kwargs"] == {"ray_end": 1.0}
    assert ok("inspect", "converted.pt")["details"]["networks"]["G_ema"]["attributes"] == wanted


def test_attributes_are_kept_whatever_their_keys_and_the_others_are_named():
    encoder = built(Encoder, 4)
    encoder.widths, encoder.latent_avg = {4: (512, None)}, torch.ones(2)
    file = save({"E": persistent(encoder)})
    assert "E.latent_avg would be lost" in fails(3, "transform", "--model", file, "--to", "pytorch", "--output", "x.pt")
    reply, found = convert(file, "--accept", "values")
    assert found["attributes"]["E"]["widths"] == {4: (512, None)}
    assert reply["warnings"][0].endswith("left out: E.latent_avg.")


def test_a_tensor_attribute_is_lost_by_no_other_way_either(store):
    encoder = built(Encoder, 4)
    encoder.latent_avg = torch.ones(2)
    file = save({"E": persistent(encoder)})
    ok("import", file, "--name", "gan")
    ok("pull", "gan@v1", "--output", "same")
    for job in (
        ("pull", "gan@v1", "--as", "torch", "--output", "pulled"),
        ("transform", "--model", "gan@v1", "--apply", "cast", "--dtype", "float16"),
    ):
        assert "E.latent_avg would be lost" in fails(3, *job)
        ok(*job, "--accept", "values")
    with pytest.raises(modelops.CannotRunError, match=r"E\.latent_avg would be lost"):
        modelops.load_network("gan@v1", network_class=Encoder)


@pytest.mark.parametrize(
    ("name", "digest"),
    [
        ("pt_ada", "8318941d38d0d6458f11c63b27e5e84a09054b7f56a5fb80a42d5addeb090b6c"),
        ("pt_encoder", "d76a3ca5b0528a111208760916a5beebc1c2461ffe683dc1f3c56d448f0a5889"),
    ],
)
def test_a_conversion_without_attributes_has_the_digest_that_release_1_gave(name, digest):
    assert convert(case("stylegan", name) / "input.pkl")[0]["digest"] == digest


@pytest.mark.parametrize("own", [["smile", "age"], {"G_ema": {"c_dim": 9}, "mean": torch.ones(2)}])
def test_a_snapshots_own_attributes_entry_makes_way(own):
    reply, found = convert(save({"G_ema": persistent(trained_eg3d()), "attributes": own}))
    assert repr(found["snapshot_attributes"]) == repr(own) and found["attributes"]["G_ema"]["c_dim"] == 2
    assert "is now snapshot_attributes" in reply["warnings"][0]


def test_options_that_were_dropped_or_overruled_are_recorded():
    generator = load("pt_ada")["G"]
    assert not any("ignored" in note for note in convert(save({"G": generator}))[0]["notes"])
    generator.state()["_init_kwargs"]["synthesis_kwargs"].update(fp16_channels_last=True, conv_clamp=7)
    generator.state()["_init_kwargs"]["mapping_kwargs"].update(lr_multiplier=0.5, layer_features=None)
    ignored = "conv_clamp=7, fp16_channels_last=True, mapping_kwargs.lr_multiplier=0.5"
    assert f"These options of G were ignored: {ignored}." in convert(save({"G": generator}))[0]["notes"]


def test_force_fp16_covers_e_and_the_attributes_that_would_undo_it():
    source = save({"E": persistent(built(Encoder, 4, num_fp16_res=0))})
    direct, found = convert(source, "--force-fp16", output="direct.pt")
    assert found["init_kwargs"]["E"] == {"num_fp16_res": 4, "conv_clamp": 256} and direct["warnings"] == []
    assert modelops.load_network("direct.pt", network_class=Encoder).conv_clamp == 256
    assert convert(source, "--to", "pytorch", "--apply", "force-fp16")[0]["digest"] == direct["digest"]


def test_force_fp16_warns_where_an_unknown_class_may_not_follow():
    encoder = built(Encoder, 4)
    encoder.use_fp16 = False
    reply, found = convert(save({"E": persistent(encoder)}), "--to", "pytorch", "--apply", "force-fp16")
    assert found["init_kwargs"]["E"] == {"num_fp16_res": 4, "conv_clamp": 256}
    assert "check that Encoder takes them" in reply["warnings"][0] and "use_fp16" in reply["warnings"][1]
