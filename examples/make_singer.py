"""Write a small DiffSinger experiment with random weights: `python make_singer.py FOLDER`."""

import json
import sys
from pathlib import Path

import torch
import yaml
from torch import nn

SPEAKERS = ("alto", "bass", "mezzo", "tenor", "treble")


def network(hidden_size: int = 32) -> nn.Module:
    """A cut-down acoustic model, whose language table has the same shape as its speaker table."""
    encoder = {
        "txt_embed": nn.Embedding(40, hidden_size),
        "lang_embed": nn.Embedding(len(SPEAKERS), hidden_size),
        "dur_embed": nn.Linear(1, hidden_size),
        "spk_embed": nn.Embedding(len(SPEAKERS), hidden_size),
    }
    diffusion = nn.ModuleDict({"output_projection": nn.Conv1d(hidden_size, 16, 1)})
    diffusion.register_buffer("spec_min", torch.full((1, 1, 16), -12.0))
    return nn.ModuleDict({"model": nn.ModuleDict({"fs2": nn.ModuleDict(encoder), "diffusion": diffusion})})


def checkpoint(hidden_size: int = 32) -> dict[str, object]:
    torch.manual_seed(0)
    model = network(hidden_size)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.StepLR(optimizer, 10_000)
    sum(parameter.square().sum() for parameter in model.parameters()).backward()
    optimizer.step()
    return {
        "epoch": 0,
        "global_step": 1,
        "state_dict": model.state_dict(),
        "optimizer_states": [optimizer.state_dict()],
        "lr_schedulers": [schedule.state_dict()],
        "category": "acoustic",
    }


def write_experiment(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    datasets = [{"speaker": name, "spk_id": row, "raw_data_dir": f"data/{name}"} for row, name in enumerate(SPEAKERS)]
    config = {"use_spk_id": True, "num_spk": len(SPEAKERS), "hidden_size": 32, "datasets": datasets}
    torch.save(checkpoint(), folder / "model_ckpt_steps_1.ckpt")
    (folder / "spk_map.json").write_text(json.dumps({name: row for row, name in enumerate(SPEAKERS)}))
    (folder / "config.yaml").write_text(yaml.safe_dump(config))


if __name__ == "__main__":
    write_experiment(Path(sys.argv[1]))
    print(f"wrote a checkpoint, spk_map.json and config.yaml to {sys.argv[1]}")
