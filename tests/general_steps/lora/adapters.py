"""Tiny adapters, made and merged by PEFT itself."""

import json
import warnings
from contextlib import contextmanager
from pathlib import Path

import peft
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from tests.formats.containers.models import ARCHITECTURES, to_folder
from tests.support.command_line import fails

MERGE = ("--apply", "merge-adapter", "--adapter", "adapter")
WEIGHTS = "adapter/adapter_model.safetensors"
TOKENS = torch.tensor([[3, 1, 4, 15, 9, 26]])
_SMALL = {
    "vocab_size": 40,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}
_BART = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 24}.items()
}
BASES = {
    **ARCHITECTURES,
    "untied llama": lambda: hf.LlamaForCausalLM(hf.LlamaConfig(**_SMALL)),
    "masked bert": lambda: hf.BertForMaskedLM(hf.BertConfig(**_SMALL, max_position_embeddings=16)),
    "bart": lambda: hf.BartForConditionalGeneration(hf.BartConfig(vocab_size=40, d_model=16, **_BART)),
    "vit": lambda: hf.ViTForImageClassification(hf.ViTConfig(**_SMALL, image_size=8, patch_size=4)),
}


CONFIG = "adapter/adapter_config.json"
FC = {"fc.weight": torch.ones(4, 3), "fc.bias": torch.ones(4)}
FACTORS = {"fc.lora_A.weight": torch.ones(2, 3), "fc.lora_B.weight": torch.ones(4, 2)}


def write_by_hand(base=FC, adapter=FACTORS, **settings):
    """With these factors and PEFT's default alpha, each weight gains 8."""
    torch.save(base, "base.pt")
    Path("adapter").mkdir(exist_ok=True)
    save_file({f"base_model.model.{key}": tensor.clone() for key, tensor in adapter.items()}, WEIGHTS)
    Path(CONFIG).write_text(json.dumps({"peft_type": "LORA", "r": 2, **settings}))


@contextmanager
def quietly():
    """PEFT warns of most of what these tests ask of it."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def save_base(name, dtype=torch.float32, **options):
    """The model as it loads from the folder `model`."""
    torch.manual_seed(0)
    model = BASES[name]().to(dtype)
    model.save_pretrained("model", **options)
    return type(model).from_pretrained("model")


def train(model, targets, folder="adapter", **settings):
    """Saves an adapter in which all that can be trained has moved, and returns the model with it."""
    torch.manual_seed(1)
    with quietly():
        adapted = peft.get_peft_model(model, peft.LoraConfig(**{"r": 3, "target_modules": targets, **settings}))
        with torch.no_grad():
            for parameter in adapted.parameters():
                if parameter.requires_grad:
                    parameter += torch.randn_like(parameter) * 0.1
        adapted.save_pretrained(folder)
    return adapted.eval()


def merged_by_peft(adapted):
    with quietly():
        return adapted.merge_and_unload()


def merge(*flags, **places):
    return to_folder(*MERGE, *flags, **places)


def refusal(*flags, source="model", code=2):
    return fails(code, "transform", "--model", source, *MERGE, *flags, "--output", "out")


def logits(model):
    inputs = {"input_ids": TOKENS, **({"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {})}
    if model.main_input_name == "pixel_values":
        inputs = {"pixel_values": torch.linspace(-1, 1, 192).reshape(1, 3, 8, 8)}
    with torch.no_grad():
        return model(**inputs).logits


def assert_loads_like(expected, folder="out"):
    """By the class that its config names, with no key missing or left over."""
    (name,) = hf.AutoConfig.from_pretrained(folder).architectures
    loaded, report = getattr(hf, name).from_pretrained(folder, output_loading_info=True)
    assert type(loaded) is type(expected) and not any(report.values()), report
    torch.testing.assert_close(loaded.state_dict(), expected.state_dict())
    torch.testing.assert_close(logits(loaded), logits(expected))
    return loaded


def edit_tensors(path, change):
    tensors = load_file(path)
    save_file({key: tensor.clone() for key, tensor in change(tensors).items()}, path, {"format": "pt"})
