"""A child keeps its parent's MLflow flavours for as long as they are true."""

import json
import os
import sys
from dataclasses import replace
from pathlib import Path

import mlflow
import pytest
import requests
import torch
import transformers as hf
import yaml

from modelops import Effects, step
from modelops.jobs.plugins.installed import catalogue
from tests.formats.containers.models import BF16, assert_loads_as, assert_same_weights, contents, said, save, tokenizer
from tests.formats.torch.test_patching import BATCH, network
from tests.support import servers
from tests.support.checkpoints import stored_file
from tests.support.command_line import fails, ok

pytestmark = pytest.mark.slow

RENAME = ("--apply", "rename-keys", "--rule", "^ -> net.", "--accept", "load")


def save_pipeline(path="model"):
    model = save("bert", "plain")
    pipeline = hf.pipeline("text-classification", model=model, tokenizer=tokenizer())
    Path("helper.py").write_text("THRESHOLD = 0.5\n")
    options = {"input_example": ["good film"], "code_paths": ["helper.py"], "metadata": {"team": "films"}}
    mlflow.transformers.save_model(
        pipeline, path, pip_requirements=["transformers"], torch_dtype=torch.float32, **options
    )
    return model


def register_folder(registry, path="model"):
    run_id = registry.client.create_run("0").info.run_id
    registry.client.log_artifacts(run_id, path, "model")
    registry.client.create_registered_model(registry.name)
    registry.client.create_model_version(registry.name, f"runs:/{run_id}/model", run_id)


def mlmodel(folder):
    return yaml.safe_load(Path(folder, "MLmodel").read_text())


def test_a_sharded_transformers_model_loads_in_bfloat16_as_its_parent_loaded(store, monkeypatch):
    monkeypatch.setenv("MLFLOW_HUGGINGFACE_MODEL_MAX_SHARD_SIZE", "6KB")
    model = save_pipeline()
    register_folder(store)
    assert len(ok("inspect", "jasper@v1")["shards"]) > 1
    result = ok("transform", "--model", "jasper@v1", *BF16, "--alias", "candidate")
    assert result["warnings"] == []
    assert_same_weights(mlflow.transformers.load_model("models:/jasper@candidate").model, model, torch.bfloat16)
    assert len(mlflow.pyfunc.load_model("models:/jasper@candidate").predict(["good film", "bad film"])) == 2
    parent, child = mlmodel("model"), mlmodel(stored_file(store, 2, ""))
    assert all(child[key] == parent[key] for key in ("signature", "saved_input_example_info", "metadata"))
    assert child["flavors"].keys() == {"modelops", *parent["flavors"]}
    assert child["run_id"] == result["run_id"] and child["model_uuid"] == child["model_id"] != parent["model_uuid"]
    assert ok("verify", "jasper@v2", "--replay")["ok"]

    ok("transform", "--model", "jasper@v2", "--max-shard-size", "1GB")
    assert ok("pull", "jasper@v3", "--output", "out")["checkpoint"] == "out/model/model.safetensors"
    assert {name for name in contents("out") if "safetensors" not in name} == {
        name for name in contents("model") if "safetensors" not in name
    }
    assert mlmodel("out")["flavors"].keys() == parent["flavors"].keys()
    assert_same_weights(mlflow.transformers.load_model("out").model, model, torch.bfloat16)


def test_an_imported_model_loads_and_comes_back_byte_for_byte(store):
    model = save_pipeline()
    first = ok("import", "model", "--name", "jasper")
    assert_same_weights(mlflow.transformers.load_model("models:/jasper/1").model, model, torch.float32)
    assert ok("import", "jasper@v1", "--name", "again")["digest"] == first["digest"]
    for ref in ("jasper@v1", "again@v1"):
        ok("pull", ref, "--output", ref.replace("@", "-"))
        assert contents(ref.replace("@", "-")) == contents("model") and ok("verify", ref, "--replay")["ok"]
    Path("model/manifest.json").write_text("{}")
    assert "manifest.json" in fails(2, "import", "model", "--name", "jasper")


def test_the_child_is_served_through_a_proxied_store(server, tmp_path):
    save_pipeline()
    register_folder(server)
    ok("transform", "--model", f"{server.name}@v1", *BF16, "--alias", "candidate")
    url = f"http://127.0.0.1:{(port := servers.free_port())}"
    command = [sys.executable, "-m", "mlflow", "models", "serve", "-m", f"models:/{server.name}@candidate"]
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    with servers.running([*command, "--env-manager", "local", "--port", port], tmp_path / "log", f"{url}/ping", path):
        reply = requests.post(f"{url}/invocations", json={"inputs": ["good film"]}, timeout=60).json()
    assert reply["predictions"][0]["label"].startswith("LABEL_")


def test_renamed_keys_cost_the_flavour_and_the_terminal_and_the_page_say_so(store):
    model = save_pipeline()
    register_folder(store)
    assert "loses the MLflow flavour" in said(ok("transform", "--model", "jasper@v1", *RENAME, "--dry-run"))
    assert "loses the MLflow flavour" in said(ok("transform", "--model", "jasper@v1", *RENAME))
    assert "loses the MLflow flavour" in store.client.get_model_version("jasper", "2").description
    assert (
        list(mlmodel(stored_file(store, 2, ""))["flavors"]) == ["modelops"]
        and ok("verify", "jasper@v2", "--replay")["ok"]
    )
    ok("transform", "--model", "jasper@v2", "--apply", "rename-keys", "--rule", r"^net\. ->", "--output", "out")
    assert_loads_as("out", model)
    assert hf.AutoTokenizer.from_pretrained("out").tokenize("good film") == ["good", "film"]


def test_a_sentence_transformers_model_keeps_its_flavour(store):
    from sentence_transformers import SentenceTransformer

    save("bert", "base")
    model = SentenceTransformer("base")
    mlflow.sentence_transformers.save_model(model, "model", pip_requirements=["sentence-transformers"])
    ok("transform", "--model", "model", *BF16, "--name", "net")
    assert_same_weights(mlflow.sentence_transformers.load_model("models:/net/1"), model, torch.bfloat16)


def save_pyfunc(artifacts):
    class Total(mlflow.pyfunc.PythonModel):
        def load_context(self, context):
            self.saved = torch.load(context.artifacts["weights"], weights_only=True)

        def predict(self, context, model_input):
            return {key: str(tensor.dtype) for key, tensor in self.saved["state_dict"].items()}

    mlflow.pyfunc.save_model("model", python_model=Total(), artifacts=artifacts, pip_requirements=["torch"])


@pytest.mark.filterwarnings("ignore:.*type hints")
def test_a_pyfuncs_checkpoint_is_edited_in_its_place_with_its_familys_sidecars(store):
    from examples import make_singer

    make_singer.write_experiment(Path("singer"))
    (checkpoint,) = Path("singer").glob("*.ckpt")
    save_pyfunc({"weights": str(checkpoint), "speakers": "singer/spk_map.json"})
    ok("import", "model", "--name", "net")
    ok("transform", "--model", "net@v1", "--apply", "spk-embed", "--drop", "bass", *BF16)
    assert set(mlflow.pyfunc.load_model("models:/net/2").predict([0]).values()) == {"torch.bfloat16"}
    ok("pull", "net@v2", "--output", "out"), ok("verify", "net@v2", "--replay")
    assert contents("out").keys() == contents("model").keys()
    assert "bass" not in json.loads(Path("out/artifacts/spk_map.json").read_text())

    assert "loses the MLflow flavour" in said(ok("transform", "--model", "net@v1", *RENAME))
    assert ok("pull", "net@v3", "--output", "lone")["files"] == [f"lone/{checkpoint.name}", "lone/spk_map.json"]


@step("halve", revision=1, effects=Effects(changes="*"))
def halve(checkpoint):
    halved = {
        tensor.data: tensor.map(lambda values: values / 2)
        for path, tensor in checkpoint.tensors().items()
        if path in EDITED
    }
    return checkpoint.map_tensors(
        lambda path, tensor: replace(tensor, data=halved[tensor.data].data) if path in EDITED else tensor
    )


EDITED = ("first.weight", "last.weight", "turned")


@pytest.mark.filterwarnings("ignore:No complete tensor found")
@pytest.mark.parametrize("serialization", ["pt2", "pickle"])
def test_a_pytorch_model_keeps_its_flavour_when_only_values_change(store, serialization, monkeypatch):
    monkeypatch.setitem(catalogue().steps, "halve", halve)
    module, batch = network(), torch.cat([BATCH, BATCH])
    options = {"serialization_format": serialization, "input_example": batch.numpy(), "pip_requirements": ["torch"]}
    mlflow.pytorch.save_model(module, "model", **options)
    register_folder(store)
    assert "exactly as safe to load" in " ".join(ok("transform", "--model", "jasper@v1", "--apply", "halve")["notes"])
    assert "exactly as safe to load" in store.client.get_model_version("jasper", "2").description
    with torch.no_grad():
        module.first.weight /= 2
        module.turned /= 2
    assert torch.equal(mlflow.pytorch.load_model("models:/jasper/2")(batch), module(batch))
    assert ok("verify", "jasper@v2", "--replay")["ok"]
    pulled = ok("pull", "jasper@v2", "--output", "out")
    assert torch.equal(torch.load(pulled["checkpoint"], weights_only=True)["turned"], module.turned)
    assert torch.equal(mlflow.pytorch.load_model("out")(batch), module(batch))
    assert "is now" in said(ok("transform", "--model", "jasper@v2", "--apply", "cast", "--dtype", "float16"))
    assert list(mlmodel(stored_file(store, 3, ""))["flavors"]) == ["modelops"]
