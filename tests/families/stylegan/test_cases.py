"""Every StyleGAN case, against the tensors and outputs of the original programs."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import modelops
from tests.families.stylegan.pickles import convert, flattened, outcomes
from tests.support.cases import case, cases
from tests.support.command_line import fails

REASONS = {
    "tf_ada_spectral_norm": ["use_spectral_norm", "weight_sn"],
    "tf_fork_nonsquare": ["non-square", "3x5"],
    "tf_sg1_config_a": ["StyleGAN1"],
    "tf_sg2_config_d_fading": ["mid-growth", "0.5"],
    "tf_version_3": ["version is 3", "StyleGAN1"],
}


@pytest.mark.parametrize("folder", cases("stylegan"))
def test_each_case_has_its_expected_outcome(folder):
    expected = json.loads((folder / "case.json").read_text())
    if expected["expected_outcome"] == "refuse":
        message = fails(2, "transform", "--model", folder / "input.pkl", "--output", "converted.pt")
        assert all(reason in message for reason in REASONS[folder.name]), message
        assert not list(Path().iterdir())
        return

    reply, found = convert(folder / "input.pkl", "--samples", 1)
    assert reply["source_layout"] == {"tensorflow": "stylegan:tf", "pytorch": "stylegan:pickle"}[expected["container"]]
    assert (reply["layout"], reply["warnings"]) == ("stylegan:pytorch", [])
    assert found["training_set_kwargs"] == expected.get("training_set_kwargs")
    assert b"source removed" not in Path("converted.pt").read_bytes()
    if (folder / "expected_state.safetensors").exists():
        assert_same_tensors(found, load_file(folder / "expected_state.safetensors"), expected["tolerance"])
    for name, arguments in expected.get("init_kwargs", {}).items():
        assert flattened(arguments).items() <= flattened(found["init_kwargs"][name]).items(), name
    if expected["expected_outcome"] == "extract":
        assert outcomes(reply)["the network runs"] == "not run"
    else:
        assert outcomes(reply)["the network runs"] == "passed"
        assert_same_outputs("converted.pt", np.load(folder / "expected.npz"), expected["tolerance"])


@pytest.mark.parametrize("name", ["pt_ada", "pt_sg3repo_stylegan2", "pt_stylegan3", "tf_sg2_config_f"])
def test_force_fp16_gives_the_settings_of_nvidias_loader_and_keeps_the_tensors(name):
    folder = case("stylegan", name)
    expected = json.loads((folder / "case.json").read_text())
    wanted = expected["force_fp16_init_kwargs"]
    direct, found = convert(folder / "input.pkl", "--force-fp16")
    for part, arguments in wanted.get("stylegan3", wanted).items():
        # NVIDIA's converter gets this one option wrong.
        arguments = {key: value for key, value in flattened(arguments).items() if "mbstd_group_size" not in key}
        assert arguments.items() <= flattened(found["init_kwargs"][part]).items()
    assert_same_tensors(found, load_file(folder / "expected_state.safetensors"), expected["tolerance"])

    convert(folder / "input.pkl")
    if name == "pt_sg3repo_stylegan2":  # these are its repository's defaults
        assert "already" in fails(3, "transform", "--model", "converted.pt", "--apply", "force-fp16", "--dry-run")
    else:
        assert convert("converted.pt", "--apply", "force-fp16", output="later.pt")[0]["digest"] == direct["digest"]


def assert_same_tensors(found, expected, tolerance):
    flat = {f"{part}.{key}": tensor for part in found["kinds"] for key, tensor in found[part].items()}
    assert flat.keys() == expected.keys()
    for key, tensor in flat.items():
        atol = tolerance["resample_filter_atol" if key.endswith("resample_filter") else "state_atol"]
        torch.testing.assert_close(tensor, expected[key], rtol=0, atol=atol, msg=key)


def assert_same_outputs(path, arrays, tolerance):
    z, c, ws, images, labels = (torch.from_numpy(arrays[name]) for name in ("z", "c", "ws_in", "d_img", "d_c"))
    plain, average, critic = (modelops.load_network(path, part) for part in ("G", "G_ema", "D"))
    outputs = {
        "G.ws": plain.mapping(z, c),
        "G.img": plain(z, c),
        "G_ema.ws": average.mapping(z, c),
        "G_ema.img": average(z, c),
        "G_ema.img_psi07": average(z, c, truncation_psi=0.7),
        "G_ema.img_psi07_cut3": average(z, c, truncation_psi=0.7, truncation_cutoff=3),
        "G_ema.img_from_ws": average.synthesis(ws),
        "D.logits8": critic(images, labels),
        "D.logits4": critic(images[:4], labels[:4]),
    }
    for name, output in outputs.items():
        atol = tolerance["logits_atol" if "logits" in name else "img_atol" if "img" in name else "ws_atol"]
        np.testing.assert_allclose(output.numpy(), arrays[name], rtol=0, atol=atol, err_msg=name, strict=True)
