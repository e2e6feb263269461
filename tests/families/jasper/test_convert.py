"""The step from v1 to v2, on the files that the cases do not cover."""

from collections import OrderedDict
from pathlib import Path

import pytest
import torch

from examples import make_jasper
from modelops.families.jasper.keys import v2_name
from tests.families.jasper.samples import TONES, config, converted, listing, saved, tones
from tests.support.command_line import cli, fails, ok

FIRST = "jasper_encoder.encoder.0.conv.0.weight"
BIAS = "jasper_decoder.decoder_layers.0.bias"


def refused(code, tree, *flags):
    message = fails(code, "transform", "--model", saved(tree), "--to", "v2", "--output", "out.pt", *flags)
    assert not Path("out.pt").exists()
    return message


def assert_holds(found, old):
    kept = [tensor for key, tensor in old.items() if "audio_preprocessor" not in key]
    assert all(key.startswith(("encoder.layers.", "decoder.layers.")) for key in found)
    assert all(torch.equal(one, other) for one, other in zip(found.values(), kept, strict=True))


def test_every_key_of_the_published_network_gets_its_v2_name():
    assert [v2_name(row["v1"]) for row in listing()] == [row["v2"] for row in listing()]


@pytest.mark.parametrize("prefix", ["", "module.", "module.module."])
def test_a_bare_state_dict_stays_bare(prefix):
    state = {prefix + key: tensor for key, tensor in tones()["state_dict"].items()}
    reply, found = converted(state)
    assert_holds(found, state)
    assert reply["warnings"] == []


def test_ema_weights_alone_are_converted():
    ema = tones()["ema_state_dict"]
    found = converted({"ema_state_dict": ema})[1]
    assert list(found) == ["ema_state_dict"]
    assert_holds(found["ema_state_dict"], ema)


def test_a_file_without_training_state_gets_none():
    reply, found = converted({"state_dict": tones()["state_dict"]})
    assert list(found) == ["state_dict", "ema_state_dict"]
    assert "optimizer.slots" not in reply["metrics"]


@pytest.mark.parametrize("ema", [{}, {"ema_state_dict": None}, {"ema_state_dict": {}}])
def test_missing_ema_weights_share_the_plain_ones_storage(ema):
    reply, found = converted({"state_dict": tones()["state_dict"], **ema})
    assert "no EMA weights" in reply["warnings"][0]
    assert [t.data_ptr() for t in found["ema_state_dict"].values()] == [
        t.data_ptr() for t in found["state_dict"].values()
    ]


def test_no_init_ema_leaves_ema_weights_out():
    reply, found = converted({"state_dict": tones()["state_dict"]}, "--no-init-ema")
    assert list(found) == ["state_dict"] and reply["warnings"] == []


def test_training_state_is_kept_and_loads_into_torch():
    source = make_jasper.checkpoint() | {"best_wer": 0.25, "notes": {"seed": 7}}
    found = converted(source)[1]
    assert (found["epoch"], found["best_wer"], found["notes"]) == (12, 0.25, {"seed": 7}) and "amp" not in found
    torch.testing.assert_close(found["optimizer"]["state"], source["optimizer"]["state"], rtol=0, atol=0)
    scaler = torch.amp.GradScaler("cpu")
    scaler.load_state_dict(found["scaler"])
    assert scaler.get_scale() == 8192


def test_metadata_follows_the_renamed_modules():
    source = make_jasper.checkpoint()["state_dict"]
    wrapped = OrderedDict((f"module.{key}", tensor) for key, tensor in source.items())
    wrapped._metadata = {f"module.{name}".rstrip("."): entry for name, entry in source._metadata.items()}
    for state in (source, wrapped):
        metadata = converted({"state_dict": state})[1]["state_dict"]._metadata
        assert metadata["encoder.layers.1.res.0.1"] == {"version": 2}
        assert {name.partition(".")[0] for name in metadata} == {"", "encoder", "decoder"}


def test_a_half_done_conversion_is_finished():
    source = tones()
    source["state_dict"] = converted(source)[1]["state_dict"]
    assert_holds(converted(source)[1]["ema_state_dict"], source["ema_state_dict"])


def test_twins_that_are_equal_copies_are_dropped():
    state = tones()["state_dict"]
    reply, found = converted(state | {f"acoustic_model.{key}": tensor.clone() for key, tensor in state.items()})
    assert_holds(found, state)
    assert reply["metrics"]["tensors.dropped"] == 60


@pytest.mark.parametrize(
    ("key", "value", "cause"),
    [
        ("acoustic_model.extra.weight", torch.ones(2), "acoustic_model.extra.weight has no twin"),
        (f"acoustic_model.acoustic_model.{BIAS}", torch.ones(29), "has no twin"),
        (f"acoustic_model.{BIAS}", torch.ones(29), f"acoustic_model.{BIAS} differs from its twin"),
        (f"module.{BIAS}", torch.ones(29), "both become 'decoder.layers.0.bias'"),
        ("decoder.layers.0.bias", torch.ones(29), "both become 'decoder.layers.0.bias'"),
        (BIAS, torch.ones(28), "decoder.layers.0.bias has shape [28], not [29]"),
        (BIAS, torch.ones(29, dtype=torch.int8), "decoder.layers.0.bias is int8, not floating"),
        (BIAS, None, "decoder.layers.0.bias is missing"),
        (FIRST, None, "encoder.layers.0.conv.0.weight is missing"),
        (FIRST, torch.ones(20, 64, 0), "encoder.layers.0.conv.0.weight is empty"),
        ("jasper_encoder.encoder.2.conv.0.weight", torch.ones(20, 20, 4), "needs stride 1 and an odd kernel"),
        ("criterion.weight", torch.ones(2), "criterion.weight is unexpected"),
    ],
)
def test_weights_that_v2_would_lose_or_reject_stop_the_conversion(key, value, cause):
    state = {name: tensor for name, tensor in (tones()["state_dict"] | {key: value}).items() if tensor is not None}
    assert cause in refused(3, {"state_dict": state})


def test_ema_weights_are_held_to_the_same_shapes():
    source = tones()
    source["ema_state_dict"][FIRST] = torch.ones(20, 64, 3)
    assert "ema_state_dict/encoder.layers.0.conv.0.weight has shape" in refused(3, source)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ((', "\'"]', "]"), "the config has 27 labels and a blank, but the decoder has 29 classes"),
        (("[labels]", "[[jasper]]\nfilters=8\nkernel=1\nrepeat=1\nresidual=false\n[labels]"), "config has 6 blocks"),
        (("repeat = 2", "repeat = 3"), "encoder.layers.1.conv.8.weight is missing"),
        (("features = 64", "features = 80"), "has shape [20, 64, 5], not [20, 80, 5]"),
        (("residual_dense = true", ""), "encoder.layers.2.res.1.0.weight is unexpected"),
    ],
)
def test_a_config_of_another_network_stops_the_conversion(change, cause):
    assert cause in refused(3, tones(), "--with", config(change))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (("n_fft = 512", "n_fft = 1024"), "featurizer.fb has shape"),
        (("size = 0.02", "size = 0.025"), "featurizer.window has shape"),
        (('"logfbank"', '"logspect"'), "only unspliced mel filterbanks"),
    ],
)
def test_a_config_that_gives_other_features_than_the_trainings_must_be_accepted(change, cause):
    message = refused(3, tones(), "--with", config(change))
    assert cause in message and "--accept config" in message
    converted(tones(), "--with", config(change), "--accept", "config")


def test_a_sidecar_that_is_no_jasper_config_is_not_passed_over_in_silence():
    Path("other.toml").write_text("[tool]\n# jasper: see elsewhere\n")
    assert "no 'jasper' section in other.toml" in converted(tones(), "--with", "other.toml")[0]["warnings"][0]


def reverse(optimizer):
    optimizer["param_groups"][0]["params"].reverse()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (reverse, "do not fit their parameters"),
        (lambda optimizer: optimizer["param_groups"][0]["params"].pop(), "has 28 parameters and the network 29"),
        (lambda optimizer: optimizer.pop("param_groups"), "is not a torch optimizer's state"),
    ],
)
def test_an_optimizer_that_cannot_resume_is_reported(damage, cause):
    source = tones()
    damage(source["optimizer"])
    reply = converted(source)[0]
    assert cause in reply["warnings"][0]
    assert reply["metrics"].get("optimizer.slots_matched", 0) < 29


def test_an_amp_entry_without_numbers_is_refused():
    assert "are not numbers" in refused(3, tones() | {"amp": {"loss_scaler0": {"loss_scale": "dynamic"}}})


def test_non_finite_values_are_counted():
    source = tones()
    source["state_dict"][BIAS][:2] = float("nan")
    assert converted(source)[0]["metrics"]["non_finite"] == 2


def folder_with(*changes):
    saved(tones())
    config(*changes)
    return "."


def test_inspect_gives_the_settings_of_the_config():
    details = ok("inspect", folder_with())["details"]
    assert (details["parameters"], details["classes"], details["config"]) == (14381, 29, "v1.toml")
    assert (details["activation"], details["masking"], details["blocks"][0]["stride"]) == ("relu", True, 2)
    assert "jasper:v1" in cli("inspect", ".").stdout


def test_inspect_claims_no_setting_that_only_a_config_has():
    details = ok("inspect", TONES / "input.pt")["details"]
    assert details["blocks"][1] == {"filters": 20, "kernel": 3, "repeat": 2, "residual": True, "dense": True}
    assert details["config"] == "none" and "masking" not in details


@pytest.mark.parametrize(
    ("change", "cause"),
    [(("features = 64", "features = 80"), "has shape"), (("[labels]", "[labels"), "not valid TOML")],
)
def test_inspect_describes_the_weights_when_the_config_is_wrong(change, cause):
    details = ok("inspect", folder_with(change))["details"]
    assert details["features"] == 64 and cause in details["config"]
