"""`--into` puts a training checkpoint's weights into a model that loads."""

import copy
from pathlib import Path

import mlflow
import pytest
import torch
import torch.distributed.checkpoint as distributed
import transformers as hf

from tests.formats.containers.models import assert_loads_as, assert_same_weights, contents, said, save, save_as_bin
from tests.formats.containers.test_flavours import register_folder, save_pipeline, save_pyfunc
from tests.formats.torch.test_patching import BATCH, network
from tests.support.command_line import fails, ok

pytestmark = pytest.mark.slow

UNWRAP = ("--apply", "rename-keys", "--rule", r"^model\. ->")
INTO = ("transform", "--model", "run.ckpt", "--into", "model")


def trained(model, dtype=None):
    model = copy.deepcopy(model).to(dtype=dtype)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.rand_like(parameter))
    return model


def test_lightning_checkpoint_gets_the_shards_tokenizer_and_omitted_tie(store):
    tuned = trained(save("llama", max_shard_size="6KB"), torch.bfloat16)
    Path("model/optimizer.pt").write_bytes(b"stale")
    state = {f"model.{key}": tensor for key, tensor in tuned.state_dict().items()}
    torch.save(
        {"state_dict": state, "optimizer_states": [{"state": {0: torch.ones(1)}, "param_groups": []}]}, "run.ckpt"
    )
    ok("import", "model", "--name", "llama")
    job = ("transform", "--model", "run.ckpt", *UNWRAP, "--into", "llama@v1", "--name", "tuned")
    assert ok(*job, "--dry-run")["status"] == "planned"
    made = ok(*job)
    assert "optimizer.pt" in said(made) and "lm_head.weight" in " ".join(made["notes"])
    ok("pull", "tuned@v1", "--output", "out")
    assert_loads_as("out", tuned, torch.bfloat16)
    assert contents("out").keys() == contents("model").keys() - {"optimizer.pt"}
    assert ok("lineage", "tuned@v1")["other_parents"] == ["llama@v1"]
    assert ok("verify", "tuned@v1", "--replay")["ok"] and ok(*job)["status"] == "reused"


@pytest.mark.parametrize("saver", [save, save_as_bin])
def test_distributed_checkpoint_fits_although_it_stores_a_tie_as_a_copy(saver):
    tuned = trained(saver("gpt2"))
    distributed.save({"model": tuned.state_dict(), "step": 9}, checkpoint_id="run", no_dist=True)
    ok("transform", "--model", "run", "--into", "model", "--output", "out")
    assert_loads_as("out", tuned)


@pytest.mark.parametrize("saver", [save, save_as_bin])
def test_head_that_came_untied_does_not_fit(saver):
    state = saver("gpt2").state_dict()
    torch.save(state | {"lm_head.weight": state["lm_head.weight"] + 1}, "run.ckpt")
    assert "lm_head.weight" in fails(3, *INTO, "--output", "out") and not Path("out").exists()


def test_differences_are_listed_by_pattern_and_make_no_version(store):
    state = {key.replace("mlp.up_", "mlp.in_"): tensor for key, tensor in save("llama").state_dict().items()}
    torch.save(state | {"model.norm.weight": torch.ones(3), "spare.weight": torch.ones(16)}, "run.ckpt")
    for flags in (("--name", "tuned"), ("--name", "tuned", "--dry-run")):
        error = fails(3, *INTO, *flags)
        assert "2 missing: model.layers.#.mlp.up_proj.weight (2 keys)" in error and "spare.weight" in error
        assert "model.norm.weight is [3], not [16]" in error
    assert store.versions("tuned") == []
    assert "--fits" in fails(2, "transform", "--model", "model", "--into", "run.ckpt", "--output", "out")


def test_two_networks_that_fit_are_not_chosen_between():
    state = save("bert").state_dict()
    torch.save({"student": state, "teacher": {key: tensor + 1 for key, tensor in state.items()}}, "run.ckpt")
    assert "student into the checkpoint, teacher into" in fails(2, *INTO, "--output", "out")


def test_result_is_served_by_the_flavour_that_it_went_into(store):
    tuned = trained(save_pipeline())
    register_folder(store)
    torch.save({"model": tuned.state_dict()}, "run.ckpt")
    ok("transform", "--model", "run.ckpt", "--into", "jasper@v1", "--name", "tuned")
    loaded = mlflow.transformers.load_model("models:/tuned/1").model
    assert isinstance(loaded, hf.BertForSequenceClassification)
    assert_same_weights(loaded, tuned, torch.float32)


def test_weights_go_into_a_pickled_module():
    mlflow.pytorch.save_model(model := network(), "model", pip_requirements=["torch"], serialization_format="pickle")
    torch.save({"state_dict": (tuned := trained(model)).state_dict()}, "run.ckpt")
    assert "loses" not in said(ok(*INTO, "--output", "out"))
    assert torch.equal(mlflow.pytorch.load_model("out")(BATCH), tuned(BATCH))


def test_counters_do_not_count_and_ties_are_those_that_average_knows():
    config = hf.DistilBertConfig(vocab_size=20, dim=8, n_layers=1, n_heads=2, hidden_dim=8, max_position_embeddings=8)
    (model := hf.DistilBertForMaskedLM(config)).save_pretrained("model")
    Path("model/optimizer_0").mkdir()
    Path("model/optimizer_0/__0_0.distcp").write_bytes(b"stale")
    tuned = trained(model).eval()
    torch.save({key: tensor.clone() for key, tensor in tuned.state_dict().items()} | {"epoch": 3}, "run.ckpt")
    ok(*INTO, "--output", "out")
    assert_loads_as("out", tuned)
    assert not Path("out/optimizer_0").exists()
    ok("transform", "--model", "model", "--apply", "average", "--other", "run.ckpt", "--output", "mean")


@pytest.mark.filterwarnings("ignore:.*type hints")
def test_the_targets_own_average_is_not_left_to_stand_for_the_new_weights():
    def filled(value):
        return {"fc.weight": torch.full((2, 2), value), "fc.bias": torch.full((2,), value)}

    torch.save({"state_dict": filled(1.0), "ema_state_dict": filled(2.0)}, "old.pt")
    torch.save(filled(3.0), "new.pt")
    save_pyfunc({"weights": "old.pt"})
    job = ("transform", "--model", "new.pt", "--into", "model", "--output", "out")
    assert "ema_state_dict would still be that of model" in fails(3, *job)
    ok(*job, "--accept", "ema")
    found = torch.load("out/artifacts/old.pt")
    assert [found[entry]["fc.bias"].tolist() for entry in ("state_dict", "ema_state_dict")] == [[3, 3], [2, 2]]
