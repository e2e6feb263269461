"""The networks' behaviour beyond the cases' fixed inputs."""

import copy
from typing import get_args

import pytest
import torch

import modelops
from modelops.base.errors import InputError
from modelops.families.stylegan import settings
from modelops.families.stylegan.network import discriminator, generator, layers
from modelops.families.stylegan.shapes import shapes
from tests.families.stylegan.pickles import convert
from tests.support.cases import case

SIZES = {"img_channels": 2, "channel_base": 64, "channel_max": 12}


def network(part=None):
    return modelops.load_network(case("stylegan", "tf_ada_options") / "input.pkl", part)


def inputs(count=2):
    return torch.randn(count, 20, generator=torch.Generator().manual_seed(0)), torch.eye(3)[torch.arange(count) % 3]


@pytest.mark.parametrize("architecture", ["orig", "skip", "resnet"])
@pytest.mark.parametrize(("c_dim", "sg2_labels", "size"), [(0, False, 4), (3, False, 16), (3, True, 8)])
def test_new_networks_have_the_tensors_that_their_settings_promise_and_all_of_them_learn(
    architecture, c_dim, sg2_labels, size
):
    common = SIZES | {"architecture": architecture, "c_dim": c_dim, "sg2_labels": sg2_labels, "img_resolution": size}
    wanted = settings.GeneratorSettings(z_dim=5, w_dim=7, **common), settings.DiscriminatorSettings(**common)
    maker, critic = generator.Generator(**wanted[0].model_dump()), discriminator.Discriminator(**wanted[1].model_dump())
    labels = torch.rand(4, c_dim)
    critic(maker(torch.randn(4, 5), labels, truncation_psi=0.5), labels).sum().backward()
    for built, promised in zip((maker, critic), wanted, strict=True):
        assert [(key, tensor.shape) for key, tensor in built.state_dict().items()] == list(shapes(promised).items())
        assert all(parameter.grad.isfinite().all() for parameter in built.parameters())


@pytest.mark.parametrize("activation", layers.ACTIVATIONS)
def test_gradients_reach_the_latent_through_every_activation(activation):
    z = torch.ones(1, 4, requires_grad=True)
    generator.Generator(4, 0, 4, 8, activation=activation, **SIZES)(z).sum().backward()
    assert z.grad.isfinite().all()


def test_the_settings_allow_exactly_the_activations_that_exist():
    assert set(get_args(settings.Activation)) == set(layers.ACTIVATIONS)


def test_loading_gives_g_ema_ready_to_call_and_draws_no_random_numbers():
    before = torch.get_rng_state()
    usual = network()
    assert torch.equal(before, torch.get_rng_state())
    assert not usual.training and not usual(*inputs()).requires_grad
    assert torch.equal(usual(*inputs()), network("g_EMA")(*inputs()))
    assert not torch.equal(usual(*inputs()), network("G")(*inputs()))
    with pytest.raises(InputError, match="no part 'H'"):
        network("H")


def test_noise_modes():
    maker, (z, c) = network(), inputs(1)
    fresh = maker(z.repeat(2, 1), c.repeat(2, 1), noise_mode="random")
    assert not torch.allclose(fresh[0], fresh[1])
    silent = maker(z, c, noise_mode="none")
    assert not torch.allclose(silent, maker(z, c))
    for name, parameter in maker.named_parameters():
        if name.endswith("noise_strength"):
            parameter.zero_()
    assert torch.equal(silent, maker(z, c))


def test_they_follow_their_parameters_device_and_type():
    maker, critic, (z, c) = network(), network("D"), inputs()
    images = maker(z.double(), c.double())
    assert images.dtype == torch.float32
    torch.testing.assert_close(maker.double()(z, c), images.double(), rtol=0, atol=1e-4)
    z, c = z.to("meta"), c.to("meta")
    assert critic.to("meta")(maker.to("meta")(z, c, 0.5, 2, "random"), c).is_meta


def test_half_precision_blocks_survive_styles_that_would_overflow(monkeypatch):
    torch.manual_seed(0)
    common = SIZES | {"c_dim": 0, "img_resolution": 16, "num_fp16_res": 1, "conv_clamp": 256}
    maker, critic = generator.Generator(z_dim=4, w_dim=4, **common), discriminator.Discriminator(**common)
    maker.requires_grad_(False).synthesis.b16.conv1.affine.bias.fill_(1e5)
    z = torch.randn(2, 4)
    images = maker(z)
    logits = critic(images)
    for module in (generator, discriminator):  # as on a GPU
        monkeypatch.setattr(module, "working_dtype", lambda use_fp16, weight: torch.half if use_fp16 else weight.dtype)
    assert [block.use_fp16 for block in maker.synthesis.children()] == [False, False, True]
    for half, full in ((maker(z), images), (critic(images), logits)):
        assert not torch.equal(half, full)
        torch.testing.assert_close(half, full, rtol=0, atol=0.03)
    assert torch.equal(maker(z, force_fp32=True), images)
    assert torch.equal(maker.synthesis(maker.mapping(z), force_fp32=True), images)
    assert torch.equal(critic(images, force_fp32=True), logits)


@pytest.mark.parametrize("part", ["G_ema", "D"])
def test_init_kwargs_are_the_stored_ones_and_build_the_network_again(part):
    stored = convert(case("stylegan", "tf_ada_options") / "input.pkl")[1]["init_kwargs"][part]
    loaded = copy.deepcopy(network(part))
    arguments = loaded.init_kwargs
    assert arguments == stored and arguments.mapping_kwargs.num_layers == stored["mapping_kwargs"]["num_layers"]
    arguments.conv_clamp = arguments.mapping_kwargs.lr_multiplier = 9
    assert arguments["conv_clamp"] == 9 and loaded.init_kwargs == stored
    type(loaded)(*loaded.init_args, **loaded.init_kwargs).load_state_dict(loaded.state_dict())


def test_inputs_that_do_not_fit_are_refused():
    maker, (z, c) = network(), inputs()
    for call, message in (
        (lambda: maker(z), r"c must have shape \[batch, 3\], not None"),
        (lambda: maker(z[0], c), r"z must have shape \[batch, 20\]"),
        (lambda: maker(z, c, noise_mode="fixed"), "noise_mode is one of"),
        (lambda: network("D")(torch.zeros(2, 3, 8, 8), c), "img must have shape"),
        (lambda: discriminator.Discriminator(0, 8, **SIZES)(torch.zeros(6, 2, 8, 8)), "at most 4 images or a multiple"),
    ):
        with pytest.raises(ValueError, match=message):
            call()
