"""Our network, front end and decoding against the outputs of the original code."""

import json
import warnings
from dataclasses import replace

import numpy as np
import pytest
import soundfile
import torch

import modelops
from modelops.base.errors import CannotRunError
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.findings import notes_in
from modelops.families.jasper import V1, V2, runtime
from modelops.families.jasper.network.front_end import FrontEnd
from modelops.families.jasper.network.model import Jasper
from modelops.families.jasper.settings import setup_of
from modelops.tensors.data import Computed
from modelops.tensors.dtypes import dtype_named
from modelops.tensors.tensor import Tensor
from tests.families.jasper.samples import HEARD, TONES, config, listing, saved, tones
from tests.support.cases import cases

WAVEFORMS = [soundfile.read(TONES / f"utt{index}.wav", dtype="float32")[0] for index in range(3)]


@pytest.fixture(scope="module")
def trained():
    return modelops.load_network(TONES / "input.pt", sidecars=[TONES / "v2.yaml"])


@pytest.mark.parametrize("sidecar", ["v1.toml", "v2.yaml"])
@pytest.mark.parametrize("folder", cases("jasper", "*/input.pt"))
def test_outputs_are_those_of_the_original_network(folder, sidecar):
    want, stored = json.loads((folder / "case.json").read_text())["expected"], np.load(folder / "expected.npz")
    for part, name in (("state_dict", "v2_log_probs"), ("ema_state_dict", "v2_ema_log_probs")):
        if name not in stored:
            continue
        network = modelops.load_network(folder / "input.pt", part, sidecars=[folder / sidecar])
        with torch.no_grad():
            log_probs, lengths = network(torch.tensor(stored["features"]), torch.tensor(stored["feature_lengths"]))

        assert not network.training and list(network.state_dict()) == want["key_order"]
        np.testing.assert_allclose(log_probs, stored[name], rtol=0, atol=want["tolerance"]["log_probs_atol"])
        assert network.decode(log_probs, [log_probs.shape[1]] * len(log_probs)) == want[part]["text_all_frames"]
        if "v2_lengths" in stored:
            assert lengths.tolist() == stored["v2_lengths"].tolist()
            assert network.decode(log_probs, lengths) == want[part]["text_valid_frames"]


def test_features_are_those_of_the_original_front_end(trained):
    stored = np.load(TONES / "expected.npz")
    features, lengths = trained.features(WAVEFORMS)
    np.testing.assert_allclose(features, stored["v2_features"], rtol=0, atol=2e-3)
    assert lengths.tolist() == stored["feature_lengths"].tolist()
    for index, waveform in enumerate(WAVEFORMS):
        alone = trained.features([waveform])[0][0]
        np.testing.assert_allclose(alone, stored[f"v2_features_utt{index}_alone"], rtol=0, atol=2e-3)


def test_mel_filters_are_those_of_the_original_front_end():
    filters = FrontEnd(**setup_of(published(), None).front_end()).mel_filters()
    np.testing.assert_allclose(filters, np.load(TONES / "expected.npz")["mel_filters"], rtol=0, atol=1e-7)


def test_audio_is_transcribed_as_by_the_original_code(trained):
    assert trained.transcribe(WAVEFORMS) == HEARD


def test_dither_is_applied_and_is_the_same_every_time(trained):
    dithered = modelops.load_network(TONES / "input.pt", sidecars=[config(("dither = 0.0", "dither = 0.001"))])
    state = torch.get_rng_state()
    first, second = (dithered.features(WAVEFORMS)[0] for _ in range(2))
    assert torch.equal(first, second) and torch.equal(state, torch.get_rng_state())
    assert not torch.allclose(first, trained.features(WAVEFORMS)[0], atol=1e-3)


def test_a_registered_version_brings_its_config(store):
    modelops.import_checkpoint(TONES / "input.pt", "jasper", sidecars=[TONES / "v1.toml"])
    modelops.transform("jasper@v1", to="v2")
    with warnings.catch_warnings(action="error", category=UserWarning):
        network = modelops.load_network("jasper@v2")
    assert isinstance(network, torch.nn.Module) and network.transcribe(WAVEFORMS) == HEARD


@pytest.mark.parametrize(
    ("changes", "part", "cause"),
    [
        (None, None, "there is no config sidecar"),
        ([("kernel = [5]", "kernel = [7]")], None, r"has shape \[20, 64, 5\], not \[20, 64, 7\]"),
        ([], "G", "Jasper has no part 'G'"),
    ],
)
def test_a_network_is_never_built_on_a_guess(changes, part, cause):
    with pytest.raises(modelops.InputError, match=cause):
        modelops.load_network(TONES / "input.pt", part, sidecars=[] if changes is None else [config(*changes)])


def test_asking_for_ema_weights_that_were_never_kept_warns():
    source = saved({"state_dict": tones()["state_dict"]})
    with pytest.warns(UserWarning, match="no EMA weights of its own"):
        modelops.load_network(source, "ema", sidecars=[TONES / "v1.toml"])


@pytest.mark.parametrize(
    "change",
    [('"per_feature"', '"all_features"'), ('"logfbank"', '"logspect"'), ("n_fft = 512", "n_fft = 1000000000")],
)
def test_features_that_we_cannot_compute_leave_only_the_network(change):
    network = modelops.load_network(TONES / "input.pt", sidecars=[config(change)])
    assert network(torch.zeros(1, 64, 32), torch.tensor([31]))[1].tolist() == [16]
    with pytest.raises(ValueError, match="not implemented"):
        network.transcribe(WAVEFORMS)


def published(keep=lambda key: True):
    """Jasper 10x5dr in v2, whose 1.3 GB of weights cannot be read."""

    def tensor(row):
        return Tensor(tuple(row["shape"]), Computed(dtype_named(row["dtype"]), 0, 0, None))

    state = {row["v2"]: tensor(row) for row in listing() if row["v2"] and keep(row["v2"])}
    return Checkpoint({"state_dict": state}, layout=V2)


def test_the_published_settings_build_the_published_network():
    checkpoint = published()
    with torch.device("meta"):
        network = Jasper(setup_of(checkpoint, None).settings())
    shapes = [(key, tuple(tensor.shape)) for key, tensor in network.state_dict().items()]
    assert shapes == [(key, tensor.shape) for key, tensor in checkpoint.tree["state_dict"].items()]
    assert sum(parameter.numel() for parameter in network.parameters()) == 332_632_349
    first = [block.conv[0] for block in network.encoder.layers]
    assert [(conv.stride[0], conv.dilation[0]) for conv in first] == [(2, 1), *[(1, 1)] * 10, (1, 2), (1, 1)]
    assert all(conv.masking for conv in first) and "".join(network.labels) == " abcdefghijklmnopqrstuvwxyz'"


def test_assuming_the_published_settings_is_said_everywhere(monkeypatch):
    monkeypatch.setattr(runtime, "_network", lambda setup: None)
    with pytest.warns(UserWarning, match="published settings are assumed"):
        V2.runtime.load_network(published(), None)
    for layout in (V1, V2):
        assert "published settings are assumed" in notes_in(layout.check(published()), warnings=False)[0]
    assert "published settings are assumed" in V2.runtime.bundle(published()).settings["assumptions"][0]


def test_the_plain_residual_10x5_is_known_too():
    state = dict(published(lambda key: ".res." not in key or ".res.0." in key).tree["state_dict"])
    for block in range(1, 11):
        filters, channels, _ = state[f"encoder.layers.{block}.conv.0.weight"].shape
        key = f"encoder.layers.{block}.res.0.0.weight"
        state[key] = replace(state[key], shape=(filters, channels, 1))
    blocks = setup_of(Checkpoint(state, layout=V2), None).settings()["blocks"]
    assert [len(block["skips"]) for block in blocks] == [0, *[1] * 10, 0, 0]


def test_nearly_published_shapes_are_not_assumed_to_be_them():
    with pytest.raises(CannotRunError, match="there is no config sidecar"):
        V2.runtime.bundle(published(lambda key: not key.startswith("encoder.layers.10.conv.16.")))
