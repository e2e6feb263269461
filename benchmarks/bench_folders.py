"""Peak memory on a sharded transformers folder, at two sizes."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

from benchmarks.harness import MODELOPS, Contender, Row, interleave

_LIMIT_MIB = 300
_JOBS = {
    "cast to a version": ("--apply", "cast", "--dtype", "bfloat16", "--name", "net", "--force"),
    "reshard to a folder": ("--max-shard-size", "2GB", "--output", "{folder}/out", "--overwrite"),
}


def _write_model(folder: Path, shards: int) -> None:
    """Each shard has 512 MiB, half of it in one tensor."""
    folder.mkdir()
    rows = np.random.default_rng(0).standard_normal((16384, 4096), dtype=np.float32)
    weight_map = {}
    for number in range(1, shards + 1):
        name = f"model-{number:05}-of-{shards:05}.safetensors"
        tensors = {f"layers.{number}.{index}.weight": part for index, part in enumerate([rows, *np.split(rows, 16)])}
        save_file(tensors, folder / name, {"format": "pt"})
        weight_map |= dict.fromkeys(tensors, name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": weight_map}))
    (folder / "config.json").write_text('{"model_type": "llama", "dtype": "float32"}')


def run(folder: Path) -> Iterator[Row]:
    for shards in (2, 12):
        _write_model(source := folder / "model", shards)
        for job, flags in _JOBS.items():
            command = [*MODELOPS, "transform", "--model", source, *(flag.format(folder=folder) for flag in flags)]
            (ours,) = interleave(Contender(command, {"MLFLOW_TRACKING_URI": f"sqlite:///{folder}/mlflow.db"}), rounds=1)
            measured = f"{ours.peak_mib:.0f} MiB, {ours.wall:.1f} s"
            yield Row(f"{shards // 2} GiB in {shards} shards, {job}", measured, "300 MiB", ours.peak_mib < _LIMIT_MIB)
        shutil.rmtree(source)
