"""StyleGAN3's and EG3D's networks come out as they went in."""

import gzip
import json
import os
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from modelops.families.stylegan import program
from tests.families.stylegan import checkout
from tests.families.stylegan.checkout import SIZES, as_plain_class, built, loaded, persistent, trained_eg3d
from tests.families.stylegan.pickles import convert, load, save
from tests.support.cases import case
from tests.support.command_line import fails, ok

Z = torch.linspace(-1, 1, 8).reshape(2, 4)


class Recorder(torch.nn.Module):
    """Takes any arguments and any tensors, and keeps them."""

    def __init__(self, **arguments):
        super().__init__()

    def load_state_dict(self, state):
        self.given = state


RECORDERS = dict.fromkeys(checkout.CLASSES, Recorder)


def pull(source, format_name):
    reply = ok("pull", source, "--output", "out", "--overwrite", "--as", format_name)
    return reply["checkpoint"], " ".join(reply["warnings"])


def refusal(source, format_name):
    message = fails(2, "transform", "--model", source, "--samples", 0, "--output", "no.pkl", "--as", format_name)
    assert not os.path.exists("no.pkl")
    return message


def eg3d_snapshot():
    networks = {"G": trained_eg3d(), "D": built(checkout.DualDiscriminator, channel_max=5, **SIZES)}
    networks["G_ema"] = trained_eg3d()
    return networks, save({name: persistent(network) for name, network in networks.items()})


def test_an_eg3d_version_comes_out_with_what_training_set(store):
    networks, source = eg3d_snapshot()
    ok("import", source, "--name", "heads")
    ok("transform", "--model", "heads@v1", "--to", "pytorch")
    for ref in ("heads@v1", "heads@v2"):
        path, warnings = pull(ref, "eg3d")
        found = loaded(path)
        assert warnings == ""
        assert list(found) == ["G", "D", "G_ema", "augment_pipe", "training_set_kwargs"]
        for name, network in networks.items():
            assert type(found[name]) is type(network) and found[name]._init_kwargs == network._init_kwargs
            torch.testing.assert_close(found[name].state_dict(), network.state_dict(), rtol=0, atol=0)
            assert not found[name].training and not any(item.requires_grad for item in found[name].parameters())
        assert torch.equal(found["G_ema"](Z), networks["G_ema"](Z))
    assert "functools.partial" in fails(2, "import", path, "--name", "heads", "--drop-unknown")


def test_a_snapshot_saved_by_eg3d_itself_comes_out_though_it_has_only_g_ema():
    Path("in.pkl").write_bytes(gzip.decompress((case("reports", "files") / "eg3d.pkl.gz").read_bytes()))
    converted = convert("in.pkl")[1]
    path, warnings = pull("converted.pt", "eg3d")
    found = loaded(path, RECORDERS)
    assert "copy of G_ema" in warnings and "untrained D" in warnings
    assert (found["G_ema"].neural_rendering_resolution, found["G_ema"].rendering_kwargs["ray_end"]) == (128, 3.3)
    assert found["G_ema"].dataset_label_std.shape == (25,)
    torch.testing.assert_close(found["G_ema"].given, dict(converted["G_ema"]), rtol=0, atol=0)
    assert found["D"]._init_kwargs == {"c_dim": 25, "img_resolution": 128, "img_channels": 3}


def test_a_stripped_eg3d_checkpoint_keeps_the_class_and_the_settings_of_its_d():
    convert(eg3d_snapshot()[1], "--to", "pytorch", "--apply", "strip-training-state")
    critic = loaded(pull("converted.pt", "eg3d")[0])["D"]
    assert (type(critic), critic.out.out_features) == (checkout.DualDiscriminator, 5)


def test_eg3d_converted_without_attributes_is_refused():
    converted = convert(eg3d_snapshot()[1])[1]
    del converted["attributes"]  # as release 1 wrote it
    torch.save(converted, "old.pt")
    message = fails(2, "pull", "old.pt", "--output", "out", "--as", "eg3d")
    assert "neural_rendering_resolution, rendering_kwargs" in message and "original pickle" in message


def test_a_snapshot_saved_by_stylegan3_itself_comes_out_with_its_arguments_and_tensors():
    folder = case("stylegan", "pt_stylegan3")
    expected, tensors = json.loads((folder / "case.json").read_text()), load_file(folder / "expected_state.safetensors")
    found = loaded(
        pull(folder / "input.pkl", "stylegan3")[0],
        checkout.CLASSES | {"training.networks_stylegan3.Generator": Recorder},
    )
    for name in ("G", "G_ema"):
        assert found[name]._init_kwargs == expected["init_kwargs"][name]
        wanted = {key.removeprefix(f"{name}."): item for key, item in tensors.items() if key.startswith(f"{name}.")}
        torch.testing.assert_close(found[name].given, wanted, rtol=0, atol=0)
    assert torch.equal(found["D"].b4.out.weight, tensors["D.b4.out.weight"])


def test_stylegan3_gets_positional_arguments_and_needs_no_attributes():
    generator = built(checkout.AliasFree, 4, 2, 8, img_channels=3, output_scale=7)
    converted = convert(save({"G_ema": persistent(generator, "Generator"), "D": load("pt_ada")["D"]}))[1]
    del converted["attributes"]
    torch.save(converted, "old.pt")
    path, warnings = pull("old.pt", "stylegan3")
    assert torch.equal(loaded(path)["G_ema"](Z), generator(Z))
    assert "attributes" not in warnings


def test_tensors_that_float32_cannot_hold_keep_their_values():
    generator = trained_eg3d()
    exact = {"seen": torch.tensor(2**24 + 1), "fine": torch.tensor([1 + 1e-12], dtype=torch.float64)}
    for name, tensor in (exact | {"mask": torch.tensor([True, False]), "none": torch.ones(0, 2)}).items():
        generator.register_buffer(name, tensor)
    found = loaded(pull(save({"G_ema": persistent(generator)}), "eg3d")[0], RECORDERS)
    torch.testing.assert_close(found["G_ema"].given, dict(generator.state_dict()), rtol=0, atol=0)


def test_a_network_in_the_wrong_format_is_offered_the_one_that_fits():
    source = eg3d_snapshot()[1]
    for format_name in ("stylegan3", "stylegan2-ada-pytorch", "rosinality"):
        assert refusal(source, format_name).endswith("fits: eg3d.")
    message = refusal(case("stylegan", "pt_ada") / "input.pkl", "eg3d")
    assert "is not a TriPlaneGenerator" in message and message.endswith("stylegan2-ada-pytorch and stylegan3.")


def test_a_d_of_another_class_is_refused_and_the_hint_works():
    source = save({"G_ema": persistent(trained_eg3d()), "D": persistent(built(checkout.Encoder, 4), "Critic")})
    message = refusal(source, "eg3d")
    assert "D (Critic) is not a DualDiscriminator" in message and "strip-training-state" in message
    convert(source, "--to", "pytorch", "--apply", "strip-training-state")
    assert isinstance(loaded(pull("converted.pt", "eg3d")[0])["D"], checkout.DualDiscriminator)


@pytest.mark.parametrize("format_name", ["eg3d", "stylegan3"])
def test_a_generator_that_recorded_no_arguments_is_refused(format_name):
    generator = {
        "eg3d": as_plain_class(trained_eg3d()),
        "stylegan3": as_plain_class(checkout.AliasFree(4, **SIZES), "Generator"),
    }[format_name]
    assert "without its constructor's arguments" in refusal(save({"G_ema": generator}), format_name)


def test_a_tensor_that_the_pickle_cannot_hold_is_refused(monkeypatch):
    monkeypatch.setattr(program, "MAX_TENSOR_BYTES", 47)
    assert "G_ema's decoder.weight is over" in refusal(eg3d_snapshot()[1], "eg3d")
