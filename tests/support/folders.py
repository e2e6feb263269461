"""Model folders written without their libraries, for tests of what happens to files."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file

HALF = ("--apply", "cast", "--dtype", "float16")


def write(path, content):
    """Text, a state dict as safetensors, or anything else as JSON."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if str(path).endswith(".safetensors"):
        save_file(content, path)
    else:
        Path(path).write_text(content if isinstance(content, str) else json.dumps(content))


def weights(value=1.0):
    return {"fc.weight": torch.full((2, 2), value), "fc.bias": torch.full((2,), value)}


def model(folder, value=1.0, **files):
    write(f"{folder}/model.safetensors", weights(value))
    write(f"{folder}/config.json", {"model_type": "toy", "dtype": "float32", "value": value})
    for name, content in files.items():
        write(f"{folder}/{name}", content)


def sharded(folder, count, value=1.0, first=1):
    homes = {f"layers.{n}.weight": f"model-{n + first:05}-of-{count:05}.safetensors" for n in range(count)}
    for key, name in homes.items():
        write(f"{folder}/{name}", {key: torch.full((2, 2), value)})
    write(f"{folder}/model.safetensors.index.json", {"metadata": {}, "weight_map": homes})
    write(f"{folder}/config.json", {"model_type": "toy", "dtype": "float32", "value": value})


def adapter(folder, value=1.0):
    factors = {"lora_A": torch.full((1, 2), value), "lora_B": torch.ones(2, 1)}
    write(f"{folder}/adapter_model.safetensors", {f"base_model.model.fc.{k}.weight": v for k, v in factors.items()})
    write(f"{folder}/adapter_config.json", {"peft_type": "LORA", "r": 1, "lora_alpha": 1})


def pipeline(folder, *networks):
    write(f"{folder}/model_index.json", {"_class_name": "P", **{name: ["diffusers", "Net"] for name in networks}})
    for name in networks:
        write(f"{folder}/{name}/diffusion_pytorch_model.safetensors", weights())
        write(f"{folder}/{name}/config.json", {"_class_name": "Net"})


def contents(folder="."):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}
