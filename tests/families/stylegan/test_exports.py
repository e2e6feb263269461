"""The files for other code bases. Small stand-ins take the place of NVIDIA's two checkouts."""

import json
import os
import pickle
import pickletools
from pathlib import Path

import numpy as np
import pytest
import torch

import modelops
from examples import make_stylegan
from modelops.families.stylegan.network.discriminator import Discriminator
from modelops.families.stylegan.network.generator import Generator
from tests.families.stylegan.pickles import convert, flattened, load, save, tiny
from tests.support.cases import case
from tests.support.command_line import fails, ok

pytestmark = pytest.mark.slow

MODULES = {"stylegan2-ada-pytorch": "training.networks", "stylegan3": "training.networks_stylegan2"}


def unpickled(path, repository):
    def build(kind, arguments):
        nested = dict(arguments)
        network = kind(**nested.pop("synthesis_kwargs", {}), **nested)
        network.arguments = arguments
        return network

    class Checkout(pickle.Unpickler):
        def find_class(self, module, name):
            if not module.startswith("training"):
                return super().find_class(module, name)
            assert module == MODULES[repository]
            return lambda **arguments: build({"Generator": Generator, "Discriminator": Discriminator}[name], arguments)

    with open(path, "rb") as file:
        return Checkout(file).load()


def export(source, repository, *flags):
    return ok("transform", "--model", source, "--samples", 0, "--output", "export.pkl", "--as", repository, *flags)


@pytest.mark.parametrize("repository", MODULES)
@pytest.mark.parametrize("name", ["tf_ada_options", "pt_ada"])
def test_nvidias_formats_build_the_networks_by_class_name(name, repository):
    folder = case("stylegan", name)
    expected, arrays = json.loads((folder / "case.json").read_text()), np.load(folder / "expected.npz")
    reply = export(folder / "input.pkl", repository)
    found = unpickled("export.pkl", repository)

    z, c, images, labels = (torch.from_numpy(arrays[key]) for key in ("z", "c", "d_img", "d_c"))
    for part in ("G", "G_ema"):
        np.testing.assert_allclose(found[part](z, c), arrays[f"{part}.img"], rtol=0, atol=2e-4)
    np.testing.assert_allclose(found["D"](images, labels), arrays["D.logits8"], rtol=0, atol=2e-5)
    assert not any(found[part].training for part in ("G", "D", "G_ema"))
    assert found["training_set_kwargs"] == expected.get("training_set_kwargs")
    assert any("augment_pipe" in text for text in reply["warnings"]) == (name == "pt_ada")

    # Every option is spelled out, under the names and the nesting that NVIDIA's own converter uses.
    reference = json.loads((case("stylegan", "tf_ada_options") / "case.json").read_text())
    for part, arguments in reference["upstream_unedited"][repository]["init_kwargs"].items():
        assert found[part].arguments.keys() == arguments.keys()
        assert flattened(found[part].arguments).keys() == flattened(arguments).keys()


def test_the_pickle_suits_old_releases_of_python_numpy_and_torch():
    export(save(tiny()), "stylegan3", "--apply", "cast", "--dtype", "bfloat16", "--to", "pytorch")
    opcodes = list(pickletools.genops(Path("export.pkl").read_bytes()))
    assert max(opcode.proto for opcode, _, _ in opcodes) == 3
    assert {argument for opcode, argument, _ in opcodes if opcode.name == "GLOBAL"} == {
        *("functools partial", "operator methodcaller", "numpy ndarray", "torch tensor"),
        *("training.networks_stylegan2 Generator", "training.networks_stylegan2 Discriminator"),
    }
    assert unpickled("export.pkl", "stylegan3")["G"](torch.ones(1, 6)).isfinite().all()


def test_pull_exports_a_version_that_was_never_converted_and_the_export_cannot_be_imported(store):
    ok("import", save(tiny()), "--name", "faces")
    pulled = ok("pull", "faces@v1", "--output", "out", "--as", "stylegan3")["checkpoint"]
    z = torch.ones(1, 6)
    assert torch.equal(unpickled(pulled, "stylegan3")["G_ema"](z), modelops.load_network("faces@v1")(z))
    assert "functools.partial" in fails(2, "import", pulled, "--name", "faces", "--drop-unknown")
    assert store.versions("faces") == [1]


def test_a_stripped_checkpoint_still_gives_the_three_networks_that_nvidias_loader_wants():
    reply = export(save(tiny()), "stylegan2-ada-pytorch", "--to", "pytorch", "--apply", "strip-training-state")
    found, z = unpickled("export.pkl", "stylegan2-ada-pytorch"), torch.ones(1, 6)
    assert torch.equal(found["G"](z), modelops.load_network("input.pkl", "G_ema")(z))
    assert isinstance(found["D"], Discriminator)
    assert ["copy of G_ema" in reply["warnings"][0], "untrained D" in reply["warnings"][1]] == [True, True]


def test_a_clamp_that_no_image_can_reach_does_not_stand_in_the_way():
    networks = load("tf_ada_skip_d_clamp")
    networks[1].static_kwargs["conv_clamp"] = 256
    export(save(networks), "stylegan3")
    assert "clamp_fromrgb" not in unpickled("export.pkl", "stylegan3")["D"].arguments["epilogue_kwargs"]


@pytest.mark.parametrize(
    ("name", "repository", "reasons"),
    [
        ("tf_sg2_conditional", "stylegan3", ["labels as the original StyleGAN2"]),
        ("tf_sg2_wide_dense", "stylegan2-ada-pytorch", ["dense layer has 12 outputs"]),
        ("tf_ada_skip_d_clamp", "stylegan3", ["clamps its 4x4 FromRGB"]),
        ("pt_stylegan3", "stylegan2-ada-pytorch", ["StyleGAN3 generator"]),
        ("pt_encoder", "stylegan3", ["no G,", "no D,", "no G_ema,"]),
        ("pt_encoder", "rosinality", ["no network for E"]),
        ("tf_ada_options", "rosinality", ["resnet", "labels", "conv_clamp", "lr_multiplier", "20, 22 and 16", "block"]),
    ],
)
def test_a_network_that_does_not_fit_is_told_why(name, repository, reasons):
    source = case("stylegan", name) / "input.pkl"
    message = fails(2, "transform", "--model", source, "--output", "export.pkl", "--as", repository)
    assert all(reason in message for reason in reasons), message
    assert not os.listdir()


def test_another_family_is_refused(jasper_v1):
    assert "is for StyleGAN" in fails(2, "pull", jasper_v1, "--output", "out", "--as", "rosinality")


def test_rosinality_gets_its_keys_and_shapes_with_our_values():
    wanted = json.loads(case("stylegan", "rosinality_g_ema_1024_keys.json").read_text())
    # Its widths cannot shrink, so this stops at 8 pixels, where the keys are a subset of the full model's.
    source = save(make_stylegan.networks(**make_stylegan.CONFIG_F | {"resolution": 8}))
    ours = convert(source)[1]["G_ema"]
    pulled = ok("pull", "converted.pt", "--output", "out", "--as", "rosinality")
    found = torch.load(pulled["checkpoint"], weights_only=True)

    early = ("style", "input", "conv1", "to_rgb1", "convs.0.", "convs.1.", "to_rgbs.0.")
    noises = [f"noises.noise_{number}" for number in range(3)]
    theirs = found["g_ema"]
    assert {key: list(tensor.shape) for key, tensor in theirs.items()} == {
        key: shape for key, shape in wanted.items() if key.startswith(early) or key in noises
    }
    for key, origin in {
        "style.8.bias": "mapping.fc7.bias",
        "conv1.conv.weight": "synthesis.b4.conv1.weight",
        "convs.0.conv.weight": "synthesis.b8.conv0.weight",
        "convs.1.conv.modulation.bias": "synthesis.b8.conv1.affine.bias",
        "convs.1.activate.bias": "synthesis.b8.conv1.bias",
        "noises.noise_1": "synthesis.b8.conv0.noise_const",
        "to_rgbs.0.bias": "synthesis.b8.torgb.bias",
    }.items():
        assert torch.equal(theirs[key].flatten(), ours[origin].flatten()), key
    assert theirs["convs.0.conv.blur.kernel"].sum() == theirs["to_rgbs.0.upsample.kernel"].sum() == 4
    assert torch.equal(found["latent_avg"], ours["mapping.w_avg"])
    assert pulled["warnings"] == []


def test_a_generator_alone_gets_an_untrained_d_of_its_size():
    reply = export(save({"G_ema": load("pt_ada")["G_ema"]}), "stylegan3")
    critic = unpickled("export.pkl", "stylegan3")["D"]
    assert (critic.c_dim, critic.img_resolution, critic.img_channels) == (4, 16, 3)
    assert "untrained D" in reply["warnings"][1]


@pytest.mark.parametrize(
    ("variable", "bias", "fits"),
    [
        ("4x4/Conv/bias", 0, True),
        ("4x4/Conv/bias", 100, False),  # under the clamp, but not well under it
        ("8x8/ToRGB/bias", -1000, False),
        ("8x8/Conv1/bias", np.nan, False),
    ],
)
def test_rosinality_takes_a_clamp_only_if_sampled_activations_stay_well_below_it(variable, bias, fits):
    networks = make_stylegan.networks(**make_stylegan.CONFIG_F | {"resolution": 8, "latent": 8})
    dict(networks[2].components["synthesis"].variables)[variable][0] = bias
    convert(save(networks), "--force-fp16")
    command = ("pull", "converted.pt", "--output", "out", "--as", "rosinality")
    if not fits:
        assert "where they must stay within 64" in fails(2, *command)
        return
    clamped = ok(*command)
    assert "conv_clamp 256 was left out" in clamped["warnings"][0]
    unclamped = ok("pull", "input.pkl", "--output", "plain", "--as", "rosinality")
    torch.testing.assert_close(*(torch.load(reply["checkpoint"]) for reply in (clamped, unclamped)), rtol=0, atol=0)
