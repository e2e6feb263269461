"""The load check says what from_pretrained would, and a job that it cannot judge keeps a folder's keys."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from modelops.checkpoint import library
from tests.formats.containers.models import ARCHITECTURES, edit_json, hide_transformers, save_as_bin, to_folder
from tests.support.command_line import fails, ok

pytestmark = pytest.mark.slow

HALF = ("--apply", "cast", "--dtype", "float16")
DROP = ("--apply", "drop-keys", "--pattern", r"layers\.1\.mlp\.up_proj")
JOB = ("transform", "--model", "model")
WEIGHTS = "model/model.safetensors"
_SMALL = {"vocab_size": 40, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2}
MODELS = {
    **ARCHITECTURES,
    "vit": lambda: hf.ViTModel(hf.ViTConfig(**_SMALL, num_attention_heads=2, image_size=8, patch_size=4)),
    "mixtral": lambda: hf.MixtralForCausalLM(
        hf.MixtralConfig(**_SMALL, num_attention_heads=2, num_key_value_heads=2, num_local_experts=3)
    ),
}


def figures(reply):
    return [reply["metrics"][f"load.{kind}"] for kind in ("missing", "unexpected", "mismatched")]


def load_check(reply):
    (check,) = [check for check in reply["checks"] if check["id"] == "load"]
    return check["outcome"], check["detail"]


def edit_weights(change):
    save_file(change(load_file(WEIGHTS)), WEIGHTS, {"format": "pt"})


@pytest.mark.parametrize("as_on_disk", [True, False])
@pytest.mark.parametrize("name", MODELS)
def test_what_transformers_saves_passes(name, as_on_disk):
    MODELS[name]().save_pretrained("model", save_original_format=as_on_disk)
    reply = ok(*JOB, *HALF, "--dry-run")
    assert (load_check(reply)[0], figures(reply)) == ("passed", [0, 0, 0])


def test_the_bases_prefix_may_be_left_out():
    MODELS["gpt2"]().save_pretrained("model")
    assert figures(to_folder("--apply", "rename-keys", "--rule", r"^transformer\. ->")) == [0, 0, 0]


def test_a_missing_weight_fails_even_a_dry_run_unless_it_is_accepted():
    MODELS["llama"]().save_pretrained("model")
    message = fails(3, *JOB, *DROP, "--dry-run")
    assert "LlamaForCausalLM" in message and "model.layers.1.mlp.up_proj.weight is missing" in message
    reply = to_folder(*DROP, "--accept", "load")
    assert (load_check(reply)[0], figures(reply)) == ("accepted", [1, 0, 0])


def test_a_missing_expert_fails():
    MODELS["mixtral"]().save_pretrained("model")
    assert "experts" in fails(3, *JOB, "--apply", "drop-keys", "--pattern", r"experts\.2\.w1", "--dry-run")


def test_an_import_records_the_figures_that_from_pretrained_gives(store):
    MODELS["llama"]().save_pretrained("model")
    others = {"model.norm.weight": torch.ones(3), "extra.weight": torch.ones(1), "extra.bias": torch.ones(1)}
    edit_weights(lambda old: {key: old[key] for key in old if "layers.0.mlp" not in key} | others)
    _, info = hf.LlamaForCausalLM.from_pretrained("model", output_loading_info=True, ignore_mismatched_sizes=True)
    expected = [len(info[f"{kind}_keys"]) for kind in ("missing", "unexpected", "mismatched")]
    assert figures(ok("import", "model", "--name", "net")) == expected == [3, 2, 1]


@pytest.mark.parametrize("why", ["not installed", "remote code", "has no model class", "failed", "parent fails"])
def test_without_an_answer_only_new_keys_under_the_old_config_are_refused(why, monkeypatch):
    MODELS["llama"]().save_pretrained("model")
    Path("model/own.py").write_text("open('ran', 'w')")
    edits = {
        "remote code": {"auto_map": {"AutoModelForCausalLM": "own.Model"}},
        "has no model class": {"architectures": ["pipeline"]},
        "failed": {"hidden_act": "none such"},
        "parent fails": {"vocab_size": 7},
    }
    edit_json("model/config.json", lambda config: config.update(edits.get(why, {})))
    if why == "not installed":
        hide_transformers(monkeypatch)
    outcome, detail = load_check(to_folder(*HALF))
    assert outcome == "not run" and why in detail and not Path("ran").exists()
    message = fails(3, *JOB, *HALF, *DROP, "--dry-run")
    assert why in message and "--accept load" in message and ("modelops[hf]" in message) == (why == "not installed")


def test_a_kernel_that_the_config_names_is_not_looked_for():
    MODELS["llama"]().save_pretrained("model")
    edit_json("model/config.json", lambda config: config.update(_attn_implementation="flash_attention_2"))
    assert load_check(to_folder(*HALF))[0] == "passed"


def test_a_step_that_changes_one_of_two_tied_names_is_refused():
    save_as_bin("llama")
    assert "--accept ties" in fails(3, *JOB, "--plugin", _doubling_the_head(), "--apply", "double", "--output", "out")


def _doubling_the_head():
    Path("double.py").write_text(
        "from modelops import Effects, step\n"
        "@step('double', revision=1, effects=Effects(changes='lm_head.weight'))\n"
        "def double(checkpoint):\n"
        "    head = checkpoint.get('lm_head.weight').map(lambda values: 2 * values)\n"
        "    return checkpoint.with_entries({'lm_head.weight': head})\n"
    )
    return "double.py"


def test_a_cast_keeps_what_the_class_does_and_neither_a_rerun_nor_a_replay_asks(store, monkeypatch):
    MODELS["t5"]().save_pretrained("model")
    ok("import", "model", "--name", "net")
    job = ("transform", "--model", "net@v1", *HALF)
    assert ok(*job)["warnings"] == [] and ok("pull", "net@v2", "--output", "out")
    loaded = hf.T5ForConditionalGeneration.from_pretrained("model", dtype=torch.float16).state_dict()
    assert all(tensor.dtype == loaded[key].dtype for key, tensor in load_file("out/model.safetensors").items())
    monkeypatch.setattr(library, "_asking", lambda *_: pytest.fail("transformers was asked"))
    assert ok(*job)["status"] == "reused" and ok("verify", "net@v2", "--replay")["ok"]


def test_a_result_made_without_the_library_is_not_reused_with_it(store, monkeypatch):
    MODELS["t5"]().save_pretrained("model")
    ok("import", "model", "--name", "net")
    with monkeypatch.context() as patch:
        hide_transformers(patch)
        without = ok("transform", "--model", "net@v1", *HALF)
    assert ok("transform", "--model", "net@v1", *HALF)["digest"] != without["digest"]


def test_a_cast_keeps_what_a_diffusers_class_does():
    import diffusers

    kind, sizes = diffusers.WanTransformer3DModel, {"num_attention_heads": 2, "attention_head_dim": 12}
    kind(**sizes, text_dim=8, freq_dim=8, ffn_dim=8, num_layers=1).save_pretrained("model")
    to_folder(*HALF)
    loaded = kind.from_pretrained("model", torch_dtype=torch.float16).state_dict()
    types = {key: tensor.dtype for key, tensor in load_file("out/diffusion_pytorch_model.safetensors").items()}
    assert types == {key: loaded[key].dtype for key in types} and len(set(types.values())) == 2


def test_a_folder_that_names_no_class_imports_no_library():
    Path("model").mkdir()
    save_file({"fc.weight": torch.ones(2)}, WEIGHTS)
    Path("model/config.json").write_text(json.dumps({"model_type": "toy"}))
    code = (
        "import sys, modelops\n"
        "modelops.transform('model', apply='cast', params={'dtype': 'float16'}, output='out')\n"
        "assert not {'transformers', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
