"""`merge-adapter` and `average` on a sharded Llama of 0.75 billion parameters in bfloat16."""

import json
import math
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file

from benchmarks.harness import MODELOPS, Contender, Row, interleave, ratio_row

_LIMIT_MIB = 500
_MIB_FOR_A_PARENT = 8
_RANK = 16
_WIDTH, _INNER, _LAYERS, _TOKENS = 2048, 5632, 12, 32000
_LINEAR = {
    **{f"self_attn.{name}_proj": (_WIDTH, _WIDTH) for name in "qkvo"},
    **{f"mlp.{name}_proj": (_INNER, _WIDTH) for name in ("gate", "up")},
    "mlp.down_proj": (_WIDTH, _INNER),
}
_WITH_PEFT = """
import os, sys, peft, transformers
base, adapter, output = sys.argv[1:]
model = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(base), adapter)
model.merge_and_unload().save_pretrained(output)
for file in os.scandir(output):
    os.fsync(os.open(file, os.O_RDONLY))
"""


def write_llama(folder: Path, seed: int) -> None:
    """The embedding and the head have a shard each, and so has each layer."""
    shards = [{"model.embed_tokens.weight": (_TOKENS, _WIDTH)}]
    norms = {"input_layernorm": (_WIDTH,), "post_attention_layernorm": (_WIDTH,)}
    for layer in range(_LAYERS):
        shards.append({f"model.layers.{layer}.{name}.weight": shape for name, shape in (_LINEAR | norms).items()})
    shards.append({"model.norm.weight": (_WIDTH,), "lm_head.weight": (_TOKENS, _WIDTH)})
    torch.manual_seed(seed)
    noise, weight_map = (torch.randn(max(_TOKENS, _INNER) * _WIDTH) * 0.02).bfloat16(), {}
    folder.mkdir()
    for number, shapes in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        tensors = {key: noise[: math.prod(shape)].reshape(shape).clone() for key, shape in shapes.items()}
        save_file(tensors, folder / name, {"format": "pt"})
        weight_map |= dict.fromkeys(shapes, name)
    sizes = {"hidden_size": _WIDTH, "intermediate_size": _INNER, "num_hidden_layers": _LAYERS, "vocab_size": _TOKENS}
    config = {"model_type": "llama", "dtype": "bfloat16", "tie_word_embeddings": False, "num_attention_heads": 16}
    (folder / "config.json").write_text(json.dumps(config | sizes))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def write_adapter(folder: Path) -> None:
    tensors = {
        f"base_model.model.model.layers.{layer}.{name}.lora_{factor}.weight": torch.randn(shape) * 0.02
        for layer in range(_LAYERS)
        for name, (rows, columns) in _LINEAR.items()
        for factor, shape in (("A", (_RANK, columns)), ("B", (rows, _RANK)))
    }
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
    config = {"peft_type": "LORA", "r": _RANK, "lora_alpha": 32, "target_modules": list(_LINEAR)}
    (folder / "adapter_config.json").write_text(json.dumps(config))


def run(folder: Path) -> Iterator[Row]:
    base, adapter, output = folder / "base", folder / "adapter", folder / "out"
    write_llama(base, 0)
    write_adapter(adapter)

    def clear() -> None:
        shutil.rmtree(output, ignore_errors=True)

    def transform(*flags: object) -> Contender:
        return Contender([*MODELOPS, "transform", "--model", base, *flags, "--output", output], before=clear)

    merge = transform("--apply", "merge-adapter", "--adapter", adapter)
    (ours,) = interleave(merge, rounds=1)
    measured = f"{ours.peak_mib:.0f} MiB, {ours.wall:.1f} s"
    yield Row("merge-adapter on 0.75 billion parameters", measured, f"{_LIMIT_MIB} MiB", ours.peak_mib < _LIMIT_MIB)

    write_llama(folder / "other-1", 1)
    for number in range(2, 8):
        shutil.copytree(folder / "other-1", folder / f"other-{number}", copy_function=os.link)
    limit: float = _LIMIT_MIB
    for count in (2, 8):
        others = [word for number in range(1, count) for word in ("--other", folder / f"other-{number}")]
        (ours,) = interleave(transform("--apply", "average", *others), rounds=1)
        measured = f"{ours.peak_mib:.0f} MiB, {ours.wall:.1f} s"
        yield Row(f"average of {count} such models", measured, f"{limit:.0f} MiB", ours.peak_mib < limit)
        limit = ours.peak_mib + 6 * _MIB_FOR_A_PARENT

    ours, theirs = interleave(merge, Contender([sys.executable, "-c", _WITH_PEFT, base, adapter, output], before=clear))
    yield ratio_row("merge-adapter, rank 16 on every linear layer, against PEFT", ours, theirs, 0.6, _LIMIT_MIB)
