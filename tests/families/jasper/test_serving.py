"""Versions that run: through `mlflow.pyfunc`, and served where modelops cannot be imported."""

import base64
import io
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import requests
import soundfile
import torch

import modelops
from modelops.registry.client.store import import_mlflow
from tests.families.jasper.samples import HEARD, TONES, config, converted, saved, tones
from tests.support.command_line import modules_imported_by
from tests.support.servers import free_port, running

pytestmark = pytest.mark.slow

PATHS = [TONES / f"utt{index}.wav" for index in range(3)]
FILES = [path.read_bytes() for path in PATHS]
TEXTS = [base64.b64encode(file).decode() for file in FILES]
WAVEFORMS = [soundfile.read(path, dtype="float32")[0] for path in PATHS]
LISTS = [waveform.tolist() for waveform in WAVEFORMS]


def encoded(rate, format):
    file = io.BytesIO()
    soundfile.write(file, WAVEFORMS[0], rate, format=format)
    return file.getvalue()


def load(uri, version):
    import_mlflow()
    import mlflow

    mlflow.set_tracking_uri(uri)
    try:
        return mlflow.pyfunc.load_model(f"models:/{version}")
    finally:
        mlflow.set_tracking_uri(None)


@pytest.fixture(scope="module")
def uri(tmp_path_factory, empty_database):
    """A store with the trained checkpoint as jasper@v1, and converted as jasper@v2."""
    uri = f"sqlite:///{shutil.copy(empty_database, tmp_path_factory.mktemp('store'))}"
    modelops.import_checkpoint(TONES / "input.pt", "jasper", sidecars=[TONES / "v1.toml"], tracking_uri=uri)
    modelops.transform("jasper@v1", tracking_uri=uri)
    return uri


@pytest.fixture(scope="module")
def model(uri):
    return load(uri, "jasper/2")


@pytest.mark.parametrize(
    ("given", "count"),
    [
        ({"audio": FILES}, 3),
        ({"audio": FILES[0]}, 1),
        ({"audio": encoded(16000, "FLAC")}, 1),
        ({"audio": TEXTS}, 3),
        ({"audio": PATHS}, 3),
        ({"audio": WAVEFORMS}, 3),
        ({"audio": LISTS}, 3),
        ({"audio": WAVEFORMS[0]}, 1),
        ({"audio": WAVEFORMS[0][None].astype(np.float64)}, 1),
        ({"audio": soundfile.read(PATHS[0], dtype="int16")[0]}, 1),
        ([{"audio": waveform} for waveform in WAVEFORMS], 3),
        (pd.DataFrame({"audio": [FILES[0], WAVEFORMS[1]]}, index=[7, 3]), 2),
        (pd.DataFrame({"audio": []}), 0),
    ],
)
def test_files_and_samples_become_text(model, given, count):
    assert model.predict(given) == HEARD[:count]


@pytest.mark.parametrize(
    ("audio", "params", "cause"),
    [
        ([FILES[0], encoded(8000, "WAV")], None, "clip 2 is sampled at 8000 Hz"),
        ([WAVEFORMS[0]], {"sample_rate": 44100}, "clip 1 is sampled at 44100 Hz"),
        ([str(PATHS[0])], None, "not an audio file in base64"),
        ([b"RIFF"], None, "cannot be read as WAV or FLAC"),
        ([np.stack([WAVEFORMS[0]] * 2, axis=1)], None, "not a flat list of samples"),
        ([[0.0] * 100], None, "has 100 samples"),
        ([[0.0] * 999 + [float("nan")]], None, "NaN"),
        ([FILES[0], None], None, "clip 2 is not a flat list"),
    ],
)
def test_audio_that_would_be_misheard_is_refused(model, audio, params, cause):
    with pytest.raises(ValueError, match=cause):
        model.predict({"audio": audio}, params)


def test_the_model_has_a_signature_and_gives_up_its_network(model):
    signature = model.metadata.signature
    assert signature.inputs.input_names() == ["audio"] and signature.outputs.input_types()[0].name == "string"
    assert isinstance(model.get_raw_model(), torch.nn.Module) and not model.get_raw_model().training


def test_a_version_serves_where_modelops_cannot_be_imported(uri, tmp_path):
    Path("shadow").mkdir()
    Path("shadow/modelops.py").write_text("raise ImportError('modelops is not installed')")
    url = f"http://127.0.0.1:{(port := free_port())}"
    command = [sys.executable, "-m", "mlflow", "models", "serve", "-m", "models:/jasper/2", "--env-manager", "local"]
    env = {
        "MLFLOW_TRACKING_URI": uri,
        "PYTHONPATH": str(tmp_path / "shadow"),
        "PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin",
    }
    bodies = [
        ({"inputs": TEXTS}, 3),
        ({"inputs": LISTS}, 3),
        ({"inputs": LISTS[0]}, 1),
        ({"inputs": {"audio": TEXTS[0]}}, 1),
        ({"inputs": {"audio": LISTS}, "params": {"sample_rate": 16000}}, 3),
        ({"inputs": [{"audio": text} for text in TEXTS]}, 3),
        ({"instances": TEXTS}, 3),
        ({"instances": [{"audio": text} for text in TEXTS]}, 3),
        ({"dataframe_records": [{"audio": samples} for samples in LISTS]}, 3),
        ({"dataframe_split": {"columns": ["audio"], "data": [[text] for text in TEXTS]}}, 3),
    ]
    with running([*command, "--host", "127.0.0.1", "--port", port], tmp_path / "serve.log", f"{url}/ping", env):
        replies = [requests.post(f"{url}/invocations", json=body, timeout=120).json() for body, _ in bodies]
        refusal = requests.post(f"{url}/invocations", json={"inputs": ["a.wav"]}, timeout=120)
    assert replies == [{"predictions": HEARD[:count]} for _, count in bodies]
    assert refusal.status_code == 400 and "not an audio file in base64" in refusal.json()["message"]


def test_an_imported_legacy_file_of_bare_half_precision_weights_runs(uri):
    state = {key: t.half() if t.is_floating_point() else t for key, t in converted(tones()["state_dict"])[1].items()}
    torch.save(state, "bare.pt", _use_new_zipfile_serialization=False)
    modelops.import_checkpoint("bare.pt", "bare", sidecars=[TONES / "v2.yaml"], tracking_uri=uri)
    assert load(uri, "bare/1").predict({"audio": FILES[:2]}) == HEARD[:2]


@pytest.mark.parametrize(
    ("is_v2", "change", "reason"),
    [
        (False, ("name:", "name:"), "runs once it is converted to jasper:v2"),
        (True, None, "there is no config sidecar"),
        (True, ("kernel_size: [5]", "kernel_size: [7]"), "the weights do not match the config"),
        (True, ("activation: relu", "activation: gelu"), "is not a valid Jasper config"),
        (True, ("per_feature", "all_features"), "cannot compute the audio features"),
    ],
)
def test_a_version_that_cannot_run_says_why_and_claims_no_flavour(store, is_v2, change, reason):
    source = saved(converted(tones())[1]) if is_v2 else TONES / "input.pt"
    result = modelops.import_checkpoint(source, "jasper", sidecars=[config(change, source="v2.yaml")] if change else [])
    assert reason in result.notes[-1]
    folder = store.client.get_model_version_download_uri("jasper", 1).removeprefix("file://")
    assert "python_function" not in Path(folder, "MLmodel").read_text()


def test_attaching_the_network_does_not_make_a_remap_import_torch(store):
    imported = modules_imported_by("transform", "--model", TONES / "input.pt", "--with", config(), "--name", "jasper")
    assert not imported & {"torch", "soundfile"}
    folder = store.client.get_model_version_download_uri("jasper", 1).removeprefix("file://")
    pins = Path(folder, "requirements.txt").read_text().split()
    assert [pin.partition("==")[0] for pin in pins] == ["mlflow", "torch", "numpy", "soundfile"]
