"""Fusing qkv and gate/up, and transposing `down_proj`, in a Llama of 0.75 billion parameters, against a script."""

import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import MODELOPS, Contender, Row, interleave, ratio_row, without_load_check
from benchmarks.llama_files import LAYERS, RECIPE, write_llama

SCRIPT = """
import json, os, shutil, sys
from pathlib import Path
import torch
from safetensors.torch import load_file, save_file

model, out = map(Path, sys.argv[1:])
out.mkdir()
homes = {}
for file in sorted(model.glob("*.safetensors")):
    state = load_file(file)
    for key in list(state):
        for fused, parts in (("qkv", ("q", "k", "v")), ("gate_up", ("gate", "up"))):
            if key.endswith(first := f".{parts[0]}_proj.weight"):
                start = key.removesuffix(first)
                tensors = [state.pop(f"{start}.{part}_proj.weight") for part in parts]
                state[f"{start}.{fused}_proj.weight"] = torch.cat(tensors)
        if key.endswith(".down_proj.weight"):
            state[key] = state[key].T.contiguous()
    save_file(state, out / file.name, {"format": "pt"})
    homes |= dict.fromkeys(state, file.name)
shutil.copy(model / "config.json", out)
(out / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": homes}))
for file in [*out.iterdir(), out]:
    os.fsync(os.open(file, os.O_RDONLY))
"""


def run(folder: Path) -> Iterator[Row]:
    model, recipe, output = folder / "model", folder / "fuse.yaml", folder / "out"
    write_llama(model, LAYERS[1], "bfloat16")
    recipe.write_text(RECIPE)
    command = [*MODELOPS, "transform", "--model", model, "--recipe", recipe, "--accept", "load", "--output", output]
    ours = Contender(command, without_load_check(folder), lambda: shutil.rmtree(output, ignore_errors=True))
    mine, theirs = interleave(ours, Contender([sys.executable, "-c", SCRIPT, model, output], before=ours.before))
    name = f"remap of a bfloat16 folder, against load_file, torch.cat and save_file ({theirs.peak_mib:,.0f} MiB)"
    yield ratio_row(name, mine, theirs, 0.8, 300)
