"""A Llama of 0.75 billion parameters, or of some times that, as a sharded folder, an adapter or a DCP folder.

Run as a script, it is the four ranks that write the DCP folder.
"""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

_RANK, _PROCESSES = 16, 4
_WIDTH, _INNER, _TOKENS = 2048, 5632, 32000
_LINEAR = {
    **{f"self_attn.{name}_proj": (_WIDTH, _WIDTH) for name in "qkvo"},
    **{f"mlp.{name}_proj": (_INNER, _WIDTH) for name in ("gate", "up")},
    "mlp.down_proj": (_WIDTH, _INNER),
}
LAYERS = {1: 12, 10: 143}
"""By the multiple of the size that they give."""
RECIPE = """
steps:
  - step: remap
    with:
      rules:
        - from: {<m*>.q_proj.weight: q c, <m*>.k_proj.weight: k c, <m*>.v_proj.weight: v c}
          to: {<m*>.qkv_proj.weight: (q+k+v) c}
        - from: {<m*>.gate_proj.weight: g c, <m*>.up_proj.weight: u c}
          to: {<m*>.gate_up_proj.weight: (g+u) c}
        - from: {<m*>.down_proj.weight: o i}
          to: {<m*>.down_proj.weight: i o}
"""
"""Fuses the attention's and the gates' projections, and transposes one more."""


def _shards(layers: int) -> list[dict[str, tuple[int, ...]]]:
    """The embedding and the head have a shard each, and so has each layer."""
    parts = _LINEAR | {"input_layernorm": (_WIDTH,), "post_attention_layernorm": (_WIDTH,)}
    return [
        {"model.embed_tokens.weight": (_TOKENS, _WIDTH)},
        *({f"model.layers.{layer}.{name}.weight": shape for name, shape in parts.items()} for layer in range(layers)),
        {"model.norm.weight": (_WIDTH,), "lm_head.weight": (_TOKENS, _WIDTH)},
    ]


def write_llama(folder: Path, layers: int, dtype: str, seed: int = 0) -> None:
    torch.manual_seed(seed)
    noise, shards, weight_map = (torch.randn(_TOKENS * _WIDTH) * 0.02).to(getattr(torch, dtype)), _shards(layers), {}
    folder.mkdir()
    for number, shapes in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        tensors = {key: noise[: math.prod(shape)].reshape(shape).clone() for key, shape in shapes.items()}
        save_file(tensors, folder / name, {"format": "pt"})
        weight_map |= dict.fromkeys(shapes, name)
    sizes = {"hidden_size": _WIDTH, "intermediate_size": _INNER, "num_hidden_layers": layers, "vocab_size": _TOKENS}
    config = {"model_type": "llama", "dtype": dtype, "tie_word_embeddings": False, "num_attention_heads": 16}
    (folder / "config.json").write_text(json.dumps({"architectures": ["LlamaForCausalLM"]} | config | sizes))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))


def write_adapter(folder: Path, layers: int) -> None:
    tensors = {
        f"base_model.model.model.layers.{layer}.{name}.lora_{factor}.weight": torch.randn(shape) * 0.02
        for layer in range(layers)
        for name, (rows, columns) in _LINEAR.items()
        for factor, shape in (("A", (_RANK, columns)), ("B", (rows, _RANK)))
    }
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors", {"format": "pt"})
    config = {"peft_type": "LORA", "r": _RANK, "lora_alpha": 32, "target_modules": list(_LINEAR)}
    (folder / "adapter_config.json").write_text(json.dumps(config))


def write_distributed(folder: Path, layers: int) -> None:
    """In float32, with each tensor cut by rows among the ranks."""
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    subprocess.run([sys.executable, __file__, folder, str(layers)], check=True, env=environment)


def _save_as_rank(rank: int, folder: str, layers: int) -> None:
    from torch.distributed.tensor import DTensor, Shard, init_device_mesh

    dist.init_process_group("gloo", init_method=f"file://{folder}.ranks", rank=rank, world_size=_PROCESSES)
    mesh = init_device_mesh("cpu", (_PROCESSES,))
    shapes = {key: shape for shard in _shards(layers) for key, shape in shard.items()}
    # Tensors of one shape share their values, so that ten times the size fits in memory.
    parts = {shape: torch.randn(shape[0] // _PROCESSES, *shape[1:]) for shape in set(shapes.values())}
    state = {key: DTensor.from_local(parts[shape], mesh, [Shard(0)]) for key, shape in shapes.items()}
    dcp.save({"model": state}, checkpoint_id=folder)
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(
        _save_as_rank, (sys.argv[1], int(sys.argv[2])), _PROCESSES, start_method="fork"
    )
