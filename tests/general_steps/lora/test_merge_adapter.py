"""merge-adapter gives what PEFT's merge_and_unload gives, in a folder that transformers loads."""

import copy
import json
import shutil
from dataclasses import replace
from pathlib import Path

import mlflow
import peft
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file
from torch import nn

from modelops.engine.step import Effects
from modelops.general_steps import blockwise
from modelops.general_steps.lora import arithmetic
from modelops.general_steps.lora.step import merge_adapter
from modelops.testing import check_step
from tests.formats.containers.models import hide_transformers, said, save_as_bin, tokenizer
from tests.formats.containers.test_other_libraries import download
from tests.general_steps.lora.adapters import (
    MERGE,
    WEIGHTS,
    assert_loads_like,
    edit_tensors,
    logits,
    merge,
    merged_by_peft,
    quietly,
    refusal,
    save_base,
    train,
)
from tests.support.command_line import ok

pytestmark = pytest.mark.slow

DTYPES = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
REAL_BLOCK = blockwise.BLOCK_VALUES
AS_PEFT = ("--accept", "ties")
QV = ["q_proj", "v_proj"]
PATTERNS = {
    "rank_pattern": {r"layers\.1\..*v_proj": 5, "v_proj": 2, "proj": 7},
    "alpha_pattern": {"^model.layers.0.self_attn.q_proj": 20},
}
VARIANTS = {
    "plain": ("llama", "all-linear", {}),
    "rslora with patterns": ("llama", QV, {"use_rslora": True, **PATTERNS}),
    "dora": ("untied llama", ["q_proj", "up_proj", "embed_tokens", "lm_head"], {"use_dora": True}),
    "transposed": ("gpt2", ["c_attn", "c_proj", "wpe"], {}),
    "transposed dora": ("gpt2", ["c_attn", "c_proj"], {"use_dora": True}),
    "tied embedding and head": ("llama", ["embed_tokens", "lm_head"], {}),
    "biases and a saved head": ("bert", ["query"], {"bias": "all", "lora_bias": True, "task_type": "SEQ_CLS"}),
    "trained tokens": ("llama", QV, {"trainable_token_indices": [39, 1, 4]}),
}
TIES = {
    "saved head": ("llama", QV, {"modules_to_save": ["lm_head"]}, False),
    "saved embedding": ("llama", QV, {"modules_to_save": ["embed_tokens"]}, False),
    "both saved": ("llama", QV, {"modules_to_save": ["embed_tokens", "lm_head"]}, False),
    "saved and kept tied": ("llama", QV, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}, True),
    "adapted embedding": ("llama", ["embed_tokens"], {}, True),
    "tokens by name": ("llama", QV, {"trainable_token_indices": {"embed_tokens": [3, 9]}}, True),
    "neither": ("llama", QV, {}, True),
    "bert's saved embedding": ("masked bert", ["query"], {"modules_to_save": ["word_embeddings"]}, False),
    "bert's biases": ("masked bert", ["query"], {"bias": "all"}, True),
    "bart's saved head": ("bart", QV, {"modules_to_save": ["lm_head"]}, False),
    "t5's saved head": ("t5", ["q", "v"], {"modules_to_save": ["lm_head"]}, True),
}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    """So that even a tiny weight is merged in several blocks, the last of them short."""
    monkeypatch.setattr(blockwise, "BLOCK_VALUES", 112)


def config_of(folder):
    return json.loads(Path(folder, "config.json").read_text())


@DTYPES
@pytest.mark.parametrize("variant", VARIANTS)
def test_weights_and_logits_are_those_of_peft(variant, dtype):
    base, targets, settings = VARIANTS[variant]
    adapted = train(save_base(base, dtype), targets, **settings)
    merge(*AS_PEFT * (variant == "tied embedding and head"))
    assert_loads_like(merged_by_peft(adapted))
    assert Path("out/config.json").read_bytes() == Path("model/config.json").read_bytes()
    assert load_file("out/model.safetensors").keys() == load_file("model/model.safetensors").keys()


@pytest.mark.parametrize(("size", "has_extra"), [(None, False), (44, True)])
@pytest.mark.parametrize("case", TIES)
def test_ties_and_the_vocabulary_are_true_in_the_config(case, size, has_extra, monkeypatch):
    if not has_extra:
        hide_transformers(monkeypatch)
    base, targets, settings, stays_tied = TIES[case]
    model = save_base(base)
    model.resize_token_embeddings(size, mean_resizing=False)
    adapted = train(model, targets, **settings)
    reply = merge(*AS_PEFT * (case == "adapted embedding"))
    assert_loads_like(merged_by_peft(adapted))
    assert (config_of("out")["vocab_size"], config_of("out")["tie_word_embeddings"]) == (size or 40, stays_tied)
    assert ("tokenizer" in said(reply)) == bool(size)


def test_a_vocabulary_can_shrink_and_gain_trained_tokens():
    model = save_base("llama", torch.bfloat16)
    model.resize_token_embeddings(30)
    adapted = train(model, QV, trainable_token_indices=[26, 29])
    merge()
    assert assert_loads_like(merged_by_peft(adapted)).config.vocab_size == 30


def test_a_resized_vocabulary_brings_the_adapters_tokenizer(store):
    model, words = save_base("llama"), tokenizer()
    words.save_pretrained("model")
    Path("model/added_tokens.json").write_text('{"stale": 8}')
    words.add_tokens(["<tool>"])
    model.resize_token_embeddings(41, mean_resizing=False)
    train(model, QV)
    words.save_pretrained("adapter")
    assert ok("transform", "--model", "model", *MERGE, "--name", "net")["warnings"] == []
    assert ok("verify", "net@v1")["ok"] and ok("pull", "net@v1", "--output", "out")
    assert hf.AutoTokenizer.from_pretrained("out").get_vocab() == words.get_vocab()

    merge("--with", "model/tokenizer.json", output="given")
    assert Path("given/tokenizer.json").read_bytes() == Path("model/tokenizer.json").read_bytes()


@pytest.mark.parametrize(
    ("base", "targets"),
    [("llama", ["lm_head"]), ("llama", ["embed_tokens"]), ("llama", ["embed_tokens", "lm_head"]), ("t5", ["lm_head"])],
)
def test_factors_for_a_tied_weight_are_refused_and_untying_gives_the_trained_outputs(base, targets):
    model = save_base(base)
    adapted = train(model, targets)
    assert "--untie" in refusal(code=3)
    merge("--untie")
    torch.testing.assert_close(logits(type(model).from_pretrained("out")), logits(adapted))


@pytest.mark.parametrize("has_extra", [False, True])
def test_a_tied_head_with_an_unusual_name_is_found(has_extra, monkeypatch):
    if not has_extra:
        hide_transformers(monkeypatch)
    torch.manual_seed(0)
    config = hf.XLMConfig(vocab_size=40, emb_dim=16, n_layers=1, n_heads=2)
    hf.XLMWithLMHeadModel(config).save_pretrained("model")
    adapted = train(hf.XLMWithLMHeadModel.from_pretrained("model"), ["embeddings"])
    assert "would reach pred_layer.proj.weight" in refusal(code=3)
    merge("--untie")
    torch.testing.assert_close(logits(hf.XLMWithLMHeadModel.from_pretrained("out")), logits(adapted))


def test_names_in_memory_are_recorded_so_that_a_replay_needs_no_library(store, monkeypatch):
    adapted = train(save_base("vit"), ["q_proj"])
    ok("import", "model", "--name", "base")
    ok("import", "adapter", "--name", "lora")
    reply = ok("transform", "--model", "base@v1", *MERGE[:-1], "lora@v1", "--name", "tuned")
    stored_as = {"vit.layers.*.attention.q_proj.weight": "vit.encoder.layer.*.attention.attention.query.weight"}
    assert reply["steps"][0]["params"]["stored_as"] == stored_as
    hide_transformers(monkeypatch)
    assert ok("verify", "tuned@v1", "--replay")["ok"] and ok("pull", "tuned@v1", "--output", "out")
    assert_loads_like(merged_by_peft(adapted))


def test_without_the_library_a_class_that_may_lack_its_pooler_is_refused(monkeypatch):
    save_base("masked bert")
    train(hf.AutoModelForSequenceClassification.from_pretrained("model"), ["query"], task_type="SEQ_CLS")
    assert "bert.pooler.dense.weight is missing" in refusal(code=3)
    hide_transformers(monkeypatch)
    message = refusal(code=3)
    assert "pooler" in message and "modelops[hf]" in message and "--accept load" in message


@pytest.mark.parametrize("wrapper", ["_orig_mod.", "module._orig_mod.", "net."])
def test_a_wrappers_prefix_stays_out_of_the_result(wrapper):
    adapted = train(save_base("llama"), QV, modules_to_save=["lm_head"])
    edit_tensors(WEIGHTS, lambda old: {key.replace(".model.", f".model.{wrapper}", 1): old[key] for key in old})
    merge()
    assert_loads_like(merged_by_peft(adapted))


def test_a_template_settings_and_labels_beside_the_adapter_are_taken():
    model = save_base("bert")
    tokenizer().save_pretrained("model")
    train(model, ["query"], task_type="SEQ_CLS")
    model.config.id2label = {number: f"kind {number}" for number in range(model.config.num_labels)}
    model.config.save_pretrained("adapter")
    Path("adapter/chat_template.jinja").write_text("{{ messages }}")
    Path("adapter/preprocessor_config.json").write_text('{"size": 4}')
    merge()
    words = hf.AutoTokenizer.from_pretrained("out")
    assert (words.chat_template, words.get_vocab()) == ("{{ messages }}", tokenizer().get_vocab())
    assert config_of("out")["id2label"]["1"] == "kind 1" and Path("out/preprocessor_config.json").exists()


def test_a_sentence_transformers_adapter_brings_its_pooling():
    from sentence_transformers import SentenceTransformer

    save_base("bert").bert.save_pretrained("plain")
    tokenizer().save_pretrained("plain")
    (model := SentenceTransformer("plain")).save("model")
    with quietly():
        model.add_adapter(peft.LoraConfig(r=2, target_modules=["query"], init_lora_weights=False))
    model[1] = type(model[1])(16, pooling_mode="cls")
    model.save("adapter")
    assert "pooling" in refusal(source="plain", code=3)
    merge()
    torch.testing.assert_close(SentenceTransformer("out").encode(["a b"]), model.encode(["a b"]))


def test_the_declared_effects_are_those_of_the_adapter():
    train(save_base("llama"), ["q_proj"])
    effects = []
    spy = replace(merge_adapter, effects=lambda *given: effects.append(merge_adapter.effects(*given)) or effects[-1])
    check_step(spy, "model", adapter="adapter")
    assert effects[0] == Effects(changes=[f"model.layers.{number}.self_attn.q_proj.weight" for number in (0, 1)])


def test_a_change_that_embedding_and_head_share_is_added_once():
    """PEFT's own merge adds it through each name, so the reference is the model that was trained."""
    adapted = train(save_base("llama"), ["embed_tokens"], ensure_weight_tying=True)
    assert merge()["warnings"] == []
    torch.testing.assert_close(logits(hf.LlamaForCausalLM.from_pretrained("out")), logits(adapted))


@pytest.mark.parametrize("stored", ["in one storage", "as copies", "apart"])
def test_a_head_that_the_file_holds_is_tied_only_if_it_loads_so(stored):
    if stored == "in one storage":
        save_as_bin("llama")
    else:
        save_base("llama")
        offset = stored == "apart"
        edit_tensors(
            "model/model.safetensors", lambda old: {**old, "lm_head.weight": old["model.embed_tokens.weight"] + offset}
        )
    adapted = train(hf.LlamaForCausalLM.from_pretrained("model"), ["embed_tokens"])
    assert ("accepted" in [check["outcome"] for check in merge(*AS_PEFT)["checks"]]) == (stored != "apart")
    assert_loads_like(merged_by_peft(adapted))


def test_a_lone_file_has_omitted_ties_only_by_the_config_that_comes_with_it():
    adapted = train(save_base("llama"), ["lm_head"])
    assert "lm_head.weight is not in the base" in refusal(source="model/model.safetensors")
    merge(*AS_PEFT, "--with", "model/config.json", source="model/model.safetensors", output="lone.pt")
    torch.testing.assert_close(
        torch.load("lone.pt")["model.embed_tokens.weight"], merged_by_peft(adapted).lm_head.weight
    )


def test_the_old_names_of_a_layer_norms_tensors_are_found():
    adapted = train(save_base("bert"), ["query"], modules_to_save=["LayerNorm"])

    def old_name(key):
        return key.replace("LayerNorm.weight", "LayerNorm.gamma").replace("LayerNorm.bias", "LayerNorm.beta")

    edit_tensors("model/model.safetensors", lambda tensors: {old_name(key): tensors[key] for key in tensors})
    assert merge()["metrics"]["tensors.added"] == 0
    assert_loads_like(merged_by_peft(adapted))


def test_square_transposed_layers_are_merged_rightly_when_the_saved_flag_is_wrong():
    adapted = train(save_base("gpt2"), ["c_proj", "lm_head"])
    assert json.loads(Path("adapter/adapter_config.json").read_text())["fan_in_fan_out"] is False
    merge(*AS_PEFT)
    expected = assert_loads_like(merged_by_peft(adapted)).transformer.h[0].attn.c_proj.weight
    # Without a config, the other layers of the block tell.
    edit_tensors(WEIGHTS, lambda old: {key: item for key, item in old.items() if "lm_head" not in key})
    merge(source="model/model.safetensors", output="lone.pt")
    torch.testing.assert_close(torch.load("lone.pt")["transformer.h.0.attn.c_proj.weight"], expected)


@pytest.mark.parametrize("has_extra", [False, True])
@pytest.mark.parametrize("base", ["untied llama", "bert"])
def test_a_head_for_another_task_brings_its_class_and_its_labels(base, has_extra, monkeypatch):
    if not has_extra:
        hide_transformers(monkeypatch)
    save_base(base, torch.bfloat16)
    model = hf.AutoModelForSequenceClassification.from_pretrained("model", num_labels=5, ignore_mismatched_sizes=True)
    adapted = train(model, ["query" if base == "bert" else "q_proj"], task_type="SEQ_CLS")
    assert "LABEL_0" in said(merge())
    assert_loads_like(merged_by_peft(adapted))


@pytest.mark.parametrize("saved", [None, ["lm_head"]])
def test_the_base_may_lack_the_prefix(saved):
    model = save_base("gpt2")
    edit_tensors("model/model.safetensors", lambda old: {key.removeprefix("transformer."): old[key] for key in old})
    adapted = train(model, ["c_attn"], modules_to_save=saved)
    merge()
    assert_loads_like(merged_by_peft(adapted))
    # transformers 4 ignores a head beside keys without the prefix.
    assert ("transformer.wte.weight" in load_file("out/model.safetensors")) == bool(saved)


def test_the_adapter_may_lack_the_prefix():
    model = save_base("bert")
    model.bert = merged_by_peft(train(model.bert, ["query"]))
    merge()
    assert_loads_like(model)


def test_rules_bridge_names_and_patterns_go_by_the_names_that_were_trained(monkeypatch):
    hide_transformers(monkeypatch)
    adapted = train(save_base("vit"), ["q_proj", "projection"], alpha_pattern={"q_proj": 30})
    message = refusal()
    assert "vit.layers.1.attention.q_proj.weight is not in the base" in message and "--adapter-rule" in message
    merge("--adapter-rule", r"layers\.(\d+) -> encoder.layer.\1", "--adapter-rule", "q_proj -> attention.query")
    assert_loads_like(merged_by_peft(adapted))


@DTYPES
@pytest.mark.parametrize("use_dora", [False, True])
def test_convolutions_and_attention_in_a_lone_checkpoint(use_dora, dtype):
    torch.manual_seed(0)
    layers = {"a": nn.Conv1d(4, 6, 3), "b": nn.Conv2d(5, 5, (3, 2)), "c": nn.Conv2d(4, 6, 1), "d": nn.Conv3d(2, 6, 2)}
    layers |= {} if use_dora else {"attention": nn.MultiheadAttention(8, 2)}
    model = nn.ModuleDict({**layers, "norm": nn.BatchNorm1d(6)}).to(dtype)
    torch.save({"state_dict": model.state_dict(), "epoch": 3}, "base.pt")
    adapted = train(model, list(layers), use_dora=use_dora, modules_to_save=["norm"])
    merge(source="base.pt", output="out.pt")
    torch.testing.assert_close(torch.load("out.pt"), {"state_dict": merged_by_peft(adapted).state_dict(), "epoch": 3})


def test_an_adapter_saved_in_half_precision_as_a_torch_file():
    model = save_base("llama", torch.bfloat16, max_shard_size="3kB")
    train(copy.deepcopy(model), QV)
    torch.save({key: item.half() for key, item in load_file(WEIGHTS).items()}, "adapter/adapter_model.bin")
    Path(WEIGHTS).unlink()
    merge()
    assert_loads_like(merged_by_peft(peft.PeftModel.from_pretrained(model, "adapter")))
    assert Path("out/model.safetensors.index.json").exists()


def test_products_are_whole_however_they_are_tiled(monkeypatch):
    monkeypatch.setattr(arithmetic, "_ONE_THREAD_PRODUCTS", 80)
    adapted = train(save_base("gpt2"), ["c_attn", "wte"])
    merge(*AS_PEFT)
    assert_loads_like(merged_by_peft(adapted))


def test_the_layers_and_the_size_of_the_change_are_logged():
    model = save_base("llama", torch.bfloat16)
    before = {key: item.double() for key, item in model.state_dict().items() if "q_proj" in key or "v_proj" in key}
    after = merged_by_peft(train(model, QV)).state_dict()
    old, new = (torch.cat([state[key].double().flatten() for key in before]) for state in (before, after))
    metrics = merge()["metrics"]
    assert (metrics["adapter.layers_merged"], metrics["tensors.changed"]) == (4, 4)
    assert metrics["adapter.relative_change"] == pytest.approx(float((new - old).norm() / old.norm()), rel=1e-5)


def test_in_a_folder_of_several_networks_the_adapter_finds_its_own():
    adapted = train(save_base("bert"), ["query"])
    Path("model/2_Dense").mkdir()
    torch.save({"linear.weight": torch.ones(2, 16)}, "model/2_Dense/pytorch_model.bin")
    Path("model/modules.json").write_text('[{"path": ""}, {"path": "2_Dense"}]')
    assert merge()["warnings"] == [] and Path("out/2_Dense/pytorch_model.bin").exists()
    assert_loads_like(merged_by_peft(adapted))


def test_of_several_adapters_the_one_that_peft_loads_is_merged():
    model = save_base("llama")
    train(copy.deepcopy(model), ["k_proj"], "adapter/reference")
    adapted = train(model, QV)
    assert "reference" in said(merge())
    assert_loads_like(merged_by_peft(adapted))


def test_a_base_and_an_adapter_inside_mlflow_models_give_one_that_mlflow_loads(store):
    def log(model, folder):
        components = {"model": model, "tokenizer": tokenizer()}
        with quietly():
            mlflow.transformers.save_model(components, folder, task="text-classification", pip_requirements=[])

    log(model := save_base("bert"), "logged")
    adapted = train(model, ["query"], task_type="SEQ_CLS")
    # MLflow looks an adapter's base up on the Hub as it logs one, so its layout is made here.
    shutil.copytree("adapter", "logged-adapter/peft")
    Path("logged-adapter/MLmodel").write_text("flavors: {transformers: {peft_adaptor: peft}}")
    ok("import", "logged", "--name", "base")
    ok("import", "logged-adapter", "--name", "lora")
    reply = ok("transform", "--model", "base@v1", *MERGE[:-1], "lora@v1", "--name", "tuned")
    assert reply["warnings"] == [] and reply["metrics"]["adapter.relative_change"] > 0
    loaded = mlflow.transformers.load_model("models:/tuned/1").model
    torch.testing.assert_close(loaded.state_dict(), merged_by_peft(adapted).state_dict())


def test_the_mlflow_flavour_stays_with_a_resized_and_untied_model_but_not_with_another_class(store):
    model = save_base("llama")
    with quietly():
        components = {"model": model, "tokenizer": tokenizer()}
        mlflow.transformers.save_model(components, "logged", task="text-generation", pip_requirements=[])
    model.resize_token_embeddings(44, mean_resizing=False)
    adapted = train(model, QV, modules_to_save=["embed_tokens", "lm_head"])
    (words := tokenizer()).add_tokens(["<tool>"])
    words.save_pretrained("adapter")
    assert ok("transform", "--model", "logged", *MERGE, "--name", "tuned")["warnings"] == []
    loaded = mlflow.transformers.load_model("models:/tuned/1")
    torch.testing.assert_close(loaded.model.state_dict(), merged_by_peft(adapted).state_dict())
    assert "<tool>" in loaded.tokenizer.get_vocab()

    train(hf.AutoModelForSequenceClassification.from_pretrained("model"), QV, task_type="SEQ_CLS")
    assert "its config names another class" in said(merge(source="logged"))


def test_a_config_inside_an_mlflow_model_is_kept_true():
    model = save_base("llama")
    model.resize_token_embeddings(44, mean_resizing=False)
    train(model, QV, modules_to_save=["lm_head"])
    shutil.copytree("model", "logged/model")
    Path("logged/MLmodel").write_text("flavors: {transformers: {model_binary: model}}")
    config = json.loads(check_step("merge-adapter", "logged", adapter="adapter").sidecars["model/config.json"])
    assert (config["vocab_size"], config["tie_word_embeddings"]) == (44, False)


@pytest.mark.server
def test_a_published_model(monkeypatch):
    monkeypatch.setattr(blockwise, "BLOCK_VALUES", REAL_BLOCK)
    source = download("cross-encoder/ms-marco-MiniLM-L6-v2")
    model = hf.AutoModelForSequenceClassification.from_pretrained(source)
    targets = ["query", "value", "intermediate.dense", "word_embeddings"]
    adapted = train(model, targets, r=8, lora_alpha=1, task_type="SEQ_CLS")
    assert merge(source=source)["metrics"]["adapter.layers_merged"] == 19
    assert_loads_like(merged_by_peft(adapted))
