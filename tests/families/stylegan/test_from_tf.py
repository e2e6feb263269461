"""TensorFlow's options and variables, beyond what the cases cover."""

import numpy as np
import pytest
import torch
from PIL import Image

import modelops
from modelops.testing import check_step
from tests.families.stylegan.pickles import convert, load, save, tiny
from tests.support.command_line import fails, modules_imported_by


def with_options(networks, generator=(), discriminator=()):
    for network, options in zip(networks, (generator, discriminator, generator), strict=True):
        network.static_kwargs.update(options)
    return networks


def refusal(top):
    return fails(2, "transform", "--model", save(top), "--output", "out.pt")


def test_the_step_keeps_its_contract():
    assert check_step("stylegan-tf-to-pytorch", save(tiny()), force_fp16=True).layout.name == "stylegan:pytorch"


@pytest.mark.slow
def test_a_conversion_without_samples_imports_no_torch():
    imported = modules_imported_by("transform", "--model", save(tiny()), "--samples", 0, "--output", "out.pt")
    assert not imported & {"torch", "mlflow", "PIL"}


def test_weights_wider_than_one_block_of_the_transposition_keep_their_values():
    networks = tiny(fmap_base=128, fmap_max=19, latent=70)
    _, found = convert(save(networks))
    synthesis, mapping = (dict(networks[2].components[key].variables) for key in ("synthesis", "mapping"))
    flipped = synthesis["8x8/Conv0_up/weight"][::-1, ::-1].transpose(3, 2, 0, 1)
    np.testing.assert_array_equal(found["G_ema"]["synthesis.b8.conv0.weight"], flipped)
    np.testing.assert_array_equal(found["G_ema"]["mapping.fc3.weight"], mapping["Dense3/weight"].T)


@pytest.mark.parametrize(("channels", "mode"), [(1, "L"), (2, "L"), (3, "RGB"), (4, "RGBA")])
def test_any_number_of_channels_converts_and_is_drawn(channels, mode, store):
    result = modelops.transform(save(tiny(channels=channels)), name="faces", samples=6)
    with open("samples.png", "wb") as file:
        file.write(store.artifact(result.run_id, "samples.png"))
    with Image.open("samples.png") as grid:
        assert (grid.mode, grid.size) == (mode, (4 * 128, 2 * 128))
    assert modelops.load_network("faces@v1")(torch.randn(2, 6)).shape == (2, channels, 8, 8)


def test_options_that_change_nothing_give_the_same_result():
    plain = convert(save(tiny()))[0]["digest"]
    both = {"structure": "auto", "dtype": "float32", "fmap_decay": 1.0, "use_spectral_norm": False, "score_max": None}
    ignored_by_sg2 = {"conv_clamp": 0.1, "num_fp16_res": 4}
    generator = {"fused_modconv": False, "truncation_psi_val": 0.7, "use_noise": False, "resolution": np.int64(8)}
    discriminator = {"freeze_layers": 2, "mapping_layers": 3, "resample_kernel": np.array([1, 3, 3, 1])}
    networks = with_options(tiny(), both | ignored_by_sg2 | generator, both | ignored_by_sg2 | discriminator)
    for network in networks:
        network.version = 5  # as ADA saves a network that it loaded
    reply = convert(save(list(networks)))[0]
    assert reply["digest"] == plain
    of_g, of_d = (note for note in reply["notes"] if "were ignored" in note)
    assert all(text in of_g for text in ("G and Gs", "conv_clamp=0.1", "truncation_psi_val=0.7", "use_noise=False"))
    assert all(text in of_d for text in ("of D", "freeze_layers=2", "structure='auto'", "use_spectral_norm=False"))
    assert "resolution" not in of_g and "resample_kernel" not in of_d


def test_an_option_known_only_to_a_component_counts():
    networks = tiny()
    networks[2].components["synthesis"].static_kwargs["nonlinearity"] = "relu"
    arguments = convert(save(networks))[1]["init_kwargs"]
    assert (arguments["G"]["activation"], arguments["G_ema"]["activation"]) == ("lrelu", "relu")


def test_a_long_filter_is_stored_as_one_row_and_acts_as_its_square():
    def images(taps):
        _, found = convert(save(with_options(tiny(), {"resample_kernel": taps})))
        return found["G"]["synthesis.b8.resample_filter"].shape, modelops.load_network("converted.pt")(torch.ones(1, 6))

    (short_shape, short), (long_shape, padded) = images([1, 4, 2, 1]), images([0, 0, 1, 4, 2, 1, 0, 0])
    assert (short_shape, long_shape) == ((4, 4), (8,))
    torch.testing.assert_close(padded, short)


def test_all_reasons_are_listed_at_once():
    networks = with_options(load("tf_ada_options"), {"fmap_decay": 0.5, "novelty": 1}, {"use_pagan": True})
    networks[1].version = 3
    networks[0].variables.append(("extra", np.ones(2, "f4")))
    networks[1].variables.pop()
    message = refusal(networks)
    for reason in (
        "G, Gs: the option fmap_decay=0.5 changes the network",
        "G, Gs: the option novelty is unknown",
        "G: its variables do not fit its options: 1 unexpected: extra",
        "D: its pickle version is 3",
        "D: the option use_pagan=True changes the network",
        "D: its variables do not fit its options: 1 missing: Output/bias",
    ):
        assert reason in message


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"normalize_latents": False}, "normalize_latents=False changes the network"),
        ({"dtype": "float16"}, "dtype='float16' changes the network"),
        ({"resolution_h": 8, "resolution_w": 16}, "non-square"),
        ({"min_h": 5, "min_w": 5, "res_log2": 1}, "starts at 5x5"),
        ({"resolution": 12}, "resolution is 12, but it should be a power of two"),
        ({"resolution": 1 << 40}, "less than or equal to 8192"),
        ({"nonlinearity": "gelu"}, "nonlinearity is 'gelu'"),
        ({"resample_kernel": [1, -1]}, "add up to zero"),
        ({"latent_size": 7}, "mapping/Dense0/weight is [6, 6], not [7, 6]"),
    ],
)
def test_an_option_that_cannot_be_honoured_is_named(options, reason):
    assert reason in refusal(with_options(tiny(), options))


def test_anything_but_the_three_networks_in_order_is_refused():
    generator, discriminator, average = tiny()
    assert "not in the order" in refusal((discriminator, generator, average))
    assert "2 networks instead of the three" in refusal((generator, discriminator))
    average.build_func_name, average.version = "G_style", 2
    del average.components
    message = refusal(average)
    assert all(reason in message for reason in ("a single network", "StyleGAN1", "version is 2"))


@pytest.mark.parametrize(
    "flags",
    [
        ("--apply", "cast", "--dtype", "float16"),
        ("--apply", "drop-keys", "--pattern", "noise"),
        ("--apply", "rename-keys", "--rule", "weight -> w"),
        ("--apply", "use-ema"),
    ],
)
def test_steps_on_weights_refuse_a_tensorflow_pickle_rather_than_miss_some_of_its_variables(flags):
    assert "convert it first" in fails(2, "transform", "--model", save(tiny()), *flags, "--output", "out.pt")
