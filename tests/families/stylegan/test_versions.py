"""StyleGAN in the registry: validation, the general steps, and versions that run."""

import io
import json
import os
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import requests
import torch
from PIL import Image
from safetensors.torch import load_file

import modelops
from modelops.families.stylegan import runtime
from tests.families.stylegan.pickles import convert, outcomes, save, tiny
from tests.support import servers
from tests.support.cases import case
from tests.support.command_line import fails, ok

pytestmark = pytest.mark.slow


def as_pixels(images):
    return np.clip(127.5 * np.asarray(images) + 128, 0, 255).astype(np.uint8).transpose(0, 2, 3, 1)


def seeded(generator, seed, c=None, **options):
    return as_pixels(generator(torch.from_numpy(np.random.RandomState(seed).randn(1, generator.z_dim)), c, **options))


def assert_alike(found, expected):
    assert np.shape(found) == expected.shape
    assert np.abs(np.asarray(found, int) - expected).max() <= 1


def flavours(ref):
    import mlflow

    return set(mlflow.models.get_model_info(ref).flavors)


def test_a_conversion_is_registered_with_its_checks_and_its_picture(store):
    source = save(tiny(), "ffhq.pkl")
    assert ok("import", source, "--name", "ffhq")["layout"] == "stylegan:tf"
    reply = ok("transform", "--model", "ffhq@v1", "--to", "pytorch")

    assert Path(ok("pull", "ffhq@v1", "--output", "old")["checkpoint"]).read_bytes() == Path(source).read_bytes()
    assert ok("pull", "ffhq@v2", "--output", "new")["checkpoint"].endswith("ffhq.pt")
    assert set(outcomes(reply).values()) == {"passed"}
    assert {"every variable is accounted for", "the networks load strictly", "the network runs"} <= set(outcomes(reply))
    assert reply["metrics"]["tensors.dropped"] == 2  # the lod of G and of Gs
    assert "samples.png" in store.client.get_model_version("ffhq", "2").description
    grid = np.asarray(Image.open(io.BytesIO(store.artifact(reply["run_id"], "samples.png"))))
    generator = modelops.load_network("ffhq@v2")
    assert_alike(grid[::16, ::16], np.hstack([seeded(generator, seed)[0] for seed in range(4)]))
    assert ok("verify", "ffhq@v2", "--replay")["ok"]
    assert ok("transform", "--model", "ffhq@v1")["status"] == "reused"
    assert ok("transform", "--model", "ffhq@v2")["status"] == "unchanged"
    assert (flavours("models:/ffhq/1"), flavours("models:/ffhq/2")) == ({"modelops"}, {"modelops", "python_function"})


def test_the_ledger_gives_each_tensors_tensorflow_name(store):
    result = modelops.transform(save(tiny()), name="ffhq", samples=0)
    assert {check.name: check.outcome for check in result.checks}["the network runs"] == "not run"
    rows = json.loads(store.artifact(result.run_id, "ledger.json"))["data"]
    (row,) = [row for row in rows if "G_ema/synthesis.b8.conv0.affine.bias" in row]
    assert "changed" in row and "Gs/synthesis/8x8/Conv0_up/mod_bias" in row


def test_samples_that_are_rendered_later_are_shown_on_the_page(store):
    modelops.transform(save(tiny()), name="ffhq", samples=0)
    modelops.transform("ffhq@v1", samples=2)
    later, run = (
        store.client.get_model_version("ffhq", "1").description.partition("Later evaluations")[2],
        store.runs()[-1],
    )
    assert "[2 samples]" in later and f"path=samples.png&run_uuid={run.info.run_id}" in later
    assert store.artifact(run.info.run_id, "samples.png").startswith(b"\x89PNG")


def test_images_that_are_not_finite_make_no_version(store):
    networks = tiny()
    dict(networks[2].components["synthesis"].variables)["4x4/ToRGB/bias"][0] = np.nan
    assert "seed 0 gives NaN" in fails(3, "transform", "--model", save(networks), "--name", "ffhq")
    assert store.versions("ffhq") == []


def test_a_file_that_cannot_be_converted_is_imported_with_a_warning(store):
    reply = ok("import", save(tiny()[2]), "--name", "ffhq")
    assert "a single network" in reply["warnings"][0]


def test_a_network_too_large_to_run_is_converted_without_samples(monkeypatch):
    monkeypatch.setattr(runtime, "MAX_FEATURE_VALUES", 100)
    assert outcomes(convert(save(tiny()), "--samples", 1)[0])["the network runs"] == "not run"


def test_inspect_gives_the_same_settings_before_and_after_conversion():
    for name in ("tf_ada_options", "pt_ada"):
        source = case("stylegan", name) / "input.pkl"
        convert(source)
        details = ok("inspect", source)["details"]
        assert details == ok("inspect", "converted.pt")["details"]
        assert details["img_resolution"] == 16 and details["networks"]["D"]["runs"]


def test_an_edit_that_breaks_a_network_fails_its_check():
    convert(save(tiny()))
    broken = torch.load("converted.pt")
    del broken["D"]["b4.out.bias"]
    torch.save(broken, "broken.pt")
    message = fails(3, "transform", "--model", "broken.pt", "--apply", "force-fp16", "--dry-run")
    assert "D: 1 missing: b4.out.bias" in message
    torch.save(broken | {"format": 2}, "later.pt")
    assert "upgrade" in fails(2, "transform", "--model", "later.pt", "--apply", "force-fp16", "--dry-run")


def test_drift_is_measured_where_the_chosen_network_changed_and_only_there():
    source = case("stylegan", "tf_ada_options") / "input.pkl"

    def drift(*flags):
        reply, _ = convert(source, "--to", "pytorch", "--drift", *flags)
        assert ("drift.max_abs" in reply["metrics"]) != any("identical" in note for note in reply["notes"])
        return reply["metrics"].get("drift.max_abs")

    cast = ("--apply", "cast", "--dtype", "float16")
    assert 0 < drift(*cast) < 0.05
    assert 0 < drift(*cast, "--eval-part", "D") < 0.05
    assert drift("--force-fp16") > 0.1  # this network's clamp of 1.5 is often reached
    assert drift("--apply", "use-ema", "--eval-part", "G") > 0.1
    assert drift("--apply", "use-ema") is None
    assert drift("--apply", "strip-training-state") is None
    assert "no part 'X'" in fails(2, "transform", "--model", source, "--drift", "--eval-part", "X", "--output", "x.pt")


def test_stripping_leaves_g_ema_which_is_also_what_safetensors_gets():
    source = case("stylegan", "pt_ada") / "input.pkl"
    _, found = convert(source, "--to", "pytorch", "--apply", "strip-training-state", "--samples", 1)
    assert not {"G", "D", "augment_pipe"} & set(found)
    ok("transform", "--model", source, "--samples", 0, "--output", "weights.safetensors")
    torch.testing.assert_close(load_file("weights.safetensors"), dict(found["G_ema"]), rtol=0, atol=0)
    assert "--to pytorch" in fails(
        2, "transform", "--model", save(tiny()), "--apply", "strip-training-state", "--dry-run"
    )


def test_a_pyfunc_turns_seeds_or_latents_into_images(store):
    import mlflow

    folder = case("stylegan", "tf_ada_options")
    arrays = np.load(folder / "expected.npz")
    modelops.transform(folder / "input.pkl", name="ffhq", samples=0)
    model = mlflow.pyfunc.load_model("models:/ffhq/1")
    assert model.metadata.get_input_schema().input_names() == ["seed", "z", "label", "c"]
    assert model.metadata.get_output_schema().inputs[0].shape == (-1, 16, 16, 3)

    latents = {"z": arrays["z"], "c": arrays["c"]}
    assert_alike(model.predict(latents), as_pixels(arrays["G_ema.img"]))
    truncated = model.predict(
        pd.DataFrame({name: values.tolist() for name, values in latents.items()}),
        params={"truncation_psi": 0.7, "truncation_cutoff": 3},
    )
    assert_alike(truncated, as_pixels(arrays["G_ema.img_psi07_cut3"]))
    expected = seeded(modelops.load_network("ffhq@v1"), 85, torch.eye(3)[[2]])
    assert_alike(model.predict({"seed": [7, 85], "label": [0, 2]})[1:], expected)
    assert_alike(model.predict({"seed": 85, "label": 2}), expected)
    for request, message in (
        ({"seed": [1]}, "'label' from 0 to 2"),
        ({"seed": [1], "label": [3]}, "from 0 to 2, not 3"),
        ({"seed": [-1], "label": [0]}, "'seed' is a whole number"),
        ({"z": [[0.5]], "label": [0]}, "list of 20 finite numbers"),
        ({"seeds": [1]}, "'seed' or 'z'"),
    ):
        with pytest.raises(ValueError, match=message):
            model.predict(request)


def test_a_version_that_cannot_run_claims_no_pyfunc(store):
    result = modelops.transform(case("stylegan", "pt_encoder") / "input.pkl", name="encoder")
    assert flavours("models:/encoder/1") == {"modelops"}
    assert any("no pyfunc flavour" in note for note in result.notes)


def test_a_cast_version_is_served_where_modelops_cannot_be_imported(store, tmp_path):
    cast = {"to": "pytorch", "apply": ["cast"], "params": {"dtype": "bfloat16"}}
    modelops.transform(save(tiny()), name="ffhq", samples=0, **cast)
    generator = modelops.load_network("ffhq@v1")
    (tmp_path / "hidden").mkdir()
    (tmp_path / "hidden" / "modelops.py").write_text("raise ImportError('modelops is not installed here')")
    port = servers.free_port()
    serve = ["models", "serve", "-m", "models:/ffhq/1", "--env-manager", "local", "--host", "127.0.0.1", "--port", port]
    env = {"PYTHONPATH": str(tmp_path / "hidden"), "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    url = f"http://127.0.0.1:{port}"
    z = np.random.RandomState(5).randn(1, 6)
    with servers.running([sys.executable, "-m", "mlflow", *serve], tmp_path / "serve.log", f"{url}/ping", env):
        for body in (
            {"inputs": {"seed": [5]}},
            {"inputs": {"z": z.tolist()}},
            {"dataframe_records": [{"seed": 5}]},
            {"dataframe_split": {"columns": ["z"], "data": [z.tolist()]}},
        ):
            reply = requests.post(f"{url}/invocations", json=body | {"params": {"truncation_psi": 0.5}}, timeout=120)
            assert reply.ok, (json.dumps(body), reply.text)
            assert_alike(reply.json()["predictions"], seeded(generator, 5, truncation_psi=0.5))
