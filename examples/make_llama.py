"""Write a tiny Llama with random weights to `llama/`, and a LoRA adapter to `lora/`: `python make_llama.py FOLDER`.

The adapter is trained on one sequence, and `score` measures a model on it. This needs transformers and peft.
"""

import sys
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.utils import logging

TOKENS = torch.arange(16).square().remainder(32)[None]

logging.disable_progress_bar()


def score(path):
    model = LlamaForCausalLM.from_pretrained(path)
    return {"loss": model(TOKENS, labels=TOKENS).loss.item()}


def write(folder):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    base = LlamaForCausalLM(LlamaConfig(vocab_size=32, initializer_range=0.2, **sizes))
    base.save_pretrained(folder / "llama")
    tuned = get_peft_model(base, LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM"))
    optimizer = torch.optim.SGD(tuned.parameters(), lr=0.02)
    for _ in range(20):
        optimizer.zero_grad()
        tuned(TOKENS, labels=TOKENS).loss.backward()
        optimizer.step()
    tuned.save_pretrained(folder / "lora", save_embedding_layers=False)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
