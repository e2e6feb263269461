"""Write a small random LoRA adapter for the six-layer MiniLM of docs/reference/hub.md: make_adapter.py FOLDER."""

import json
import sys
from pathlib import Path

import torch

LAYERS, WIDTH, RANK = 6, 384, 4


def main(folder: Path) -> None:
    random, tensors = torch.Generator().manual_seed(0), {}
    for layer in range(LAYERS):
        module = f"base_model.model.bert.encoder.layer.{layer}.attention.self.value"
        tensors[f"{module}.lora_A.weight"] = 0.03 * torch.randn(RANK, WIDTH, generator=random)
        tensors[f"{module}.lora_B.weight"] = 0.03 * torch.randn(WIDTH, RANK, generator=random)
    folder.mkdir(parents=True, exist_ok=True)
    torch.save(tensors, folder / "adapter_model.bin")
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "target_modules": ["value"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
