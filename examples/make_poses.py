"""Write a small `outputs.pt` of synthetic generated and reference poses: `python make_poses.py FOLDER`."""

import sys
from pathlib import Path

import numpy as np
import torch


def write(folder, clips=4, frames=100, joints=12):
    """Write the pose file and return its path. The references' lengths vary by up to a third of `frames`."""
    random = np.random.default_rng(0)
    angles = np.linspace(0, 2 * np.pi, joints, endpoint=False)
    rest = 0.5 + 0.3 * np.stack([np.cos(angles), np.sin(angles)], axis=1)
    outputs, reference = [], []
    for _ in range(clips):
        length = int(random.integers(frames - frames // 3, frames + frames // 3 + 1))
        phases = random.uniform(0, 2 * np.pi, (joints, 2))
        # The generated side makes the same movement, a little slower and less steadily.
        for side, count, noise in ((reference, length, 0.0), (outputs, length + length // 10, 0.03)):
            poses = rest + 0.1 * np.sin(np.linspace(0, 20, count)[:, None, None] + phases)
            side.append(torch.tensor(poses + random.normal(0, noise, poses.shape), dtype=torch.float32))
    names = {"ids": [f"test/clip-{n:04d}" for n in range(clips)], "texts": [f"sentence {n}" for n in range(clips)]}
    path = Path(folder) / "outputs.pt"
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save({"outputs": outputs, "reference": reference, **names}, path)
    return path


if __name__ == "__main__":
    print(f"wrote {write(sys.argv[1])}")
