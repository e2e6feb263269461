"""Serving a transformers folder with `import --task`, and measuring its drift on fixed tokens."""

import json
import sys
from pathlib import Path

import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from modelops.jobs.check.token_drift import _tokens
from tests.support import folders
from tests.support.command_line import fails, ok
from tests.support.folders import contents
from tests.support.hub import hub  # noqa: F401

pytestmark = pytest.mark.slow

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "good", "bad", "film"]
SIZES = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
BF16 = ("--apply", "cast", "--dtype", "bfloat16")
TASK = ("--name", "toy", "--task", "text-classification")


def tokenizer(*more):
    return hf.BertTokenizer(vocab={word: number for number, word in enumerate([*WORDS, *more])})


def saved(kind="BertForSequenceClassification", folder="toy", **settings):
    torch.manual_seed(0)
    kind = getattr(hf, kind)
    model = kind(kind.config_class(**{"vocab_size": len(WORDS), "initializer_range": 0.5, **(settings or SIZES)}))
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return model.eval()


def edit_weights(change, folder="toy"):
    change(state := load_file(f"{folder}/model.safetensors"))
    save_file(state, f"{folder}/model.safetensors", {"format": "pt"})


def served(version):
    import mlflow

    mlflow.set_tracking_uri(None)
    ok("pull", f"toy@v{version}", "--output", f"v{version}")
    return mlflow.pyfunc.load_model(f"v{version}")


def score(model, words, text):
    return model(**words(text, return_tensors="pt")).logits.float().softmax(-1).max().item()


def test_version_and_its_child_predict_as_the_model_does(store, hub):  # noqa: F811
    model = saved()
    assert ok("import", "toy", "--name", "toy")["version"] == 1
    assert [ok("import", "toy", *TASK)["status"] for _ in range(2)] == ["created", "reused"]
    assert hub.log == []
    ok("verify", "toy@v2", "--replay")
    assert served(2).predict(["a good film"])["score"][0] == pytest.approx(score(model, tokenizer(), "a good film"))
    assert contents("v2/model") == contents("toy")
    assert {line.partition("==")[0] for line in Path("v2/requirements.txt").read_text().split()} == {
        "mlflow",
        "torch",
        "transformers",
    }
    local = [str(Path.cwd().parent).encode(), b"modelops-tmp"]
    assert [path for path, content in contents("v2").items() if any(part in content for part in local)] == []
    ok("transform", "--model", "toy@v2", *BF16)
    assert served(3).get_raw_model().model.dtype == torch.bfloat16
    again = ok("transform", "--model", "toy@v2", *BF16, "--drift")
    assert again["status"] == "reused" and again["metrics"]["drift.max_abs"] > 0


def test_version_gets_a_task_afterwards_with_a_given_tokenizer(store):
    model = saved()
    for name in ("tokenizer.json", "tokenizer_config.json"):
        Path("toy", name).rename(name)
    ok("import", "toy", "--name", "toy")
    assert "no tokenizer" in fails(2, "import", "toy@v1", *TASK)
    ok("import", "toy@v1", *TASK, "--with", "tokenizer.json", "--with", "tokenizer_config.json")
    assert served(2).predict(["bad"])["score"][0] == pytest.approx(score(model, tokenizer(), "bad"))
    assert "MLflow model already" in fails(2, "import", "toy@v2", *TASK)


@pytest.mark.parametrize(
    ("kind", "task", "text"),
    [
        ("BertForMaskedLM", "fill-mask", "a [MASK] film"),
        ("BertForTokenClassification", "token-classification", "a film"),
        ("BertModel", "feature-extraction", "a film"),
        ("LlamaForCausalLM", "text-generation", "a film"),
        (
            "BertForSequenceClassification",
            "zero-shot-classification",
            {"sequences": "a film", "candidate_labels": ["good", "bad"], "hypothesis_template": "a {}"},
        ),
    ],
)
def test_every_other_task_predicts(store, kind, task, text):
    saved(kind)
    ok("import", "toy", "--name", "toy", "--task", task)
    assert len(served(1).predict(text))


def test_what_could_not_be_served_is_refused(store, monkeypatch):
    saved("BertForMaskedLM")
    assert "use --task fill-mask" in fails(2, "import", "toy", *TASK)
    assert "'text-classification'" in fails(2, "import", "toy", "--name", "toy", "--task", "text_classification")
    assert "for a folder" in fails(2, "import", "toy/model.safetensors", *TASK)
    saved()
    edit_weights(lambda state: state.pop("classifier.weight"))
    assert "--accept load" in fails(3, "import", "toy", *TASK)
    folders.write("toy/tokenizer_config.json", {"auto_map": {"AutoTokenizer": ["own.Words", None]}})
    assert "remote code" in fails(2, "import", "toy", *TASK)
    Path("toy/model.safetensors").rename("toy/model.fp16.safetensors")
    assert "no variant" in fails(2, "import", "toy", *TASK)
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "pip install 'modelops[hf]'" in fails(2, "import", "toy", *TASK)
    assert store.versions("toy") == []


@pytest.mark.parametrize("home", ["lora", "given"])
def test_merge_changes_both_copies_of_the_tokenizer(store, home):
    import peft

    model = saved()
    Path("toy/vocab.txt").write_text("\n".join(WORDS))
    ok("import", "toy", *TASK)
    model.resize_token_embeddings(len(WORDS) + 1, mean_resizing=False)
    settings = peft.LoraConfig(target_modules=["value"], modules_to_save=["word_embeddings"], init_lora_weights=False)
    (tuned := peft.get_peft_model(model, settings).eval()).save_pretrained("lora", save_embedding_layers=False)
    (words := tokenizer("superb")).save_pretrained(home)
    given = [word for path in Path("given").glob("*") for word in ("--with", path)]
    ok("transform", "--model", "toy@v1", "--apply", "merge-adapter", "--adapter", "lora", *given)
    assert served(2).predict(["superb"])["score"][0] == pytest.approx(score(tuned, words, "superb"), abs=1e-5)
    for folder in ("v2/model", "v2/components/tokenizer"):
        assert contents(folder)["tokenizer.json"] == contents(home)["tokenizer.json"]
        assert "vocab.txt" not in contents(folder)


def drift(*steps):
    return ok("transform", "--model", "toy", *steps, "--drift", "--output", "out")["metrics"]


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("BertForSequenceClassification", {**SIZES, "max_position_embeddings": 12}),
        ("BertModel", SIZES),
        ("GPT2LMHeadModel", {"n_embd": 8, "n_layer": 1, "n_head": 2}),
        ("T5ForConditionalGeneration", {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2}),
        ("BartForSequenceClassification", {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1}),
    ],
)
def test_drift_is_the_difference_between_the_folders_as_they_load(kind, settings):
    model = saved(kind, **settings)
    metrics, config = drift(*BF16), json.loads(Path("toy/config.json").read_text())
    names = ["input_ids", "decoder_input_ids"][: 1 + model.config.is_encoder_decoder]

    def run(folder):
        loaded = type(model).from_pretrained(folder, attn_implementation="eager")
        found = [loaded(**dict.fromkeys(names, torch.tensor([row]))) for row in _tokens(config, config)]
        arrays = [array for each in found for array in (each.values() if kind == "BertModel" else [each.logits])]
        return torch.cat([array.double().flatten() for array in arrays])

    difference = (run("out") - run("toy")).abs()
    assert metrics["drift.max_abs"] == pytest.approx(difference.max().item()) and metrics["drift.max_abs"] > 0
    assert metrics["drift.mean_abs"] == pytest.approx(difference.mean().item())


def test_gate_tells_a_harmless_renaming_from_one_that_loads_and_is_wrong():
    saved("GPT2LMHeadModel", n_embd=8, n_layer=1, n_head=2)
    gate = ("--drift", "--require", "drift.max_abs <= 0")
    assert drift("--apply", "rename-keys", "--rule", r"^transformer\. ->", *gate)["drift.max_abs"] == 0
    edit_weights(lambda state: state["transformer.h.0.ln_1.weight"].mul_(3))
    swap = ("--apply", "rename-keys", "--rule", "ln_1 -> ln_x", "--rule", "ln_2 -> ln_1", "--rule", "ln_x -> ln_2")
    assert "drift.max_abs" in fails(3, "transform", "--model", "toy", *swap, *gate, "--output", "wrong")
    assert not Path("wrong").exists()


def refusal(*more):
    gate = ("--drift", "--require", "drift.max_abs < 1000")
    return fails(3, "transform", "--model", "toy", *BF16, *gate, *more, "--output", "out")


def test_gate_fails_with_the_reason_where_drift_cannot_be_measured(monkeypatch):
    saved("ViTModel", **SIZES, image_size=16)
    assert "takes pixel_values" in (said := refusal()) and "--eval" in said
    saved()
    edit_weights(lambda state: state.pop("classifier.weight"))
    assert "classifier.weight is missing" in refusal()
    monkeypatch.setitem(sys.modules, "transformers", None)
    assert "pip install 'modelops[hf]'" in refusal()


def test_one_network_of_several_is_run_only_if_it_is_named():
    folders.pipeline("toy", "unet", "text_encoder")
    Path("toy/text_encoder/diffusion_pytorch_model.safetensors").unlink()
    saved("BertModel", "toy/text_encoder")
    assert "--eval-part" in refusal()
    assert drift(*BF16, "--eval-part", "text_encoder")["drift.max_abs"] > 0
