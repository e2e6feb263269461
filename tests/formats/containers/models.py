"""Tiny models, saved and judged by their own libraries."""

import json
from pathlib import Path

import torch
import transformers as hf

from tests.support.command_line import ok

_SMALL = {
    "vocab_size": 40,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
ARCHITECTURES = {
    "bert": lambda: hf.BertForSequenceClassification(hf.BertConfig(**_SMALL, max_position_embeddings=16)),
    "llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**_SMALL, tie_word_embeddings=True)),
    "gpt2": lambda: hf.GPT2LMHeadModel(
        hf.GPT2Config(vocab_size=40, n_embd=16, n_layer=1, n_head=2, n_positions=16, bos_token_id=1, eos_token_id=2)
    ),
    "t5": lambda: hf.T5ForConditionalGeneration(
        hf.T5Config(vocab_size=40, d_model=16, d_ff=24, d_kv=8, num_layers=1, num_heads=2)
    ),
    "clip": lambda: hf.CLIPModel(
        hf.CLIPConfig(
            text_config={**_SMALL, "bos_token_id": 1, "eos_token_id": 2},
            vision_config={**_SMALL, "image_size": 8, "patch_size": 4},
        )
    ),
}
BF16 = ("--apply", "cast", "--dtype", "bfloat16")


def tokenizer():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "good", "bad", "film"]
    return hf.BertTokenizer(vocab={word: number for number, word in enumerate(words)})


def save(architecture, folder="model", **options):
    torch.manual_seed(0)
    model = ARCHITECTURES[architecture]().eval()
    model.save_pretrained(folder, **options)
    tokenizer().save_pretrained(folder)
    return model


def save_as_bin(architecture, folder="model", shards=1):
    """As transformers 4 saved it, with tied weights under both names."""
    model = save(architecture, folder)
    Path(folder, "model.safetensors").unlink()
    state = model.state_dict()
    if shards == 1:
        torch.save(state, f"{folder}/pytorch_model.bin")
        return model
    names = [f"pytorch_model-{number + 1:05}-of-{shards:05}.bin" for number in range(shards)]
    homes = {key: names[index * shards // len(state)] for index, key in enumerate(state)}
    for name in names:
        torch.save({key: state[key] for key in state if homes[key] == name}, f"{folder}/{name}")
    Path(folder, "pytorch_model.bin.index.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}))
    return model


def assert_loads_as(folder, model, dtype=torch.float32, **options):
    """With no key missing or left over, and with the original's values in `dtype`."""
    loaded, report = type(model).from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values()), report
    assert_same_weights(loaded, model, dtype)
    return loaded


def assert_same_weights(loaded, model, dtype):
    found, expected = loaded.state_dict(), model.state_dict()
    assert found.keys() == expected.keys()
    for key, tensor in expected.items():
        wanted = tensor.to(dtype) if tensor.is_floating_point() else tensor
        assert torch.equal(found[key].to(wanted.dtype), wanted), key
    assert next(loaded.parameters()).dtype == dtype


def contents(folder):
    return {
        path.relative_to(folder).as_posix(): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()
    }


def to_folder(*arguments, source="model", output="out"):
    return ok("transform", "--model", source, "--output", output, *arguments)


def said(reply):
    return " ".join(reply["warnings"])


def edit_json(path, change):
    body = json.loads(Path(path).read_text())
    change(body)
    Path(path).write_text(json.dumps(body))


def hide_transformers(monkeypatch):
    """Make modelops behave as it does without the extra `hf`. The test itself can still use the library."""
    monkeypatch.setattr("modelops.checkpoint.library.find_spec", lambda name: None)
