"""A Jasper 10x5dr v1 checkpoint with random weights: 1.33 GB, or a multiple of that."""

import json
from collections import OrderedDict
from pathlib import Path

import torch

LISTING = Path(__file__).parents[1] / "tests" / "data" / "jasper" / "full_10x5dr_listing" / "keys.json"


def full_state_dict(seed: int = 0) -> OrderedDict:
    torch.manual_seed(seed)
    state = OrderedDict()
    for entry in json.loads(LISTING.read_text()):
        tensor = torch.empty(entry["shape"], dtype=getattr(torch, entry["dtype"]))
        state[entry["v1"]] = tensor.uniform_(0.01, 0.02) if tensor.is_floating_point() else tensor.fill_(1000)
    return state


def write_full_jasper(path: Path, times: int = 1, *, packed: bool = False) -> None:
    """With `times` above 1, further sets of weights are stored as `snapshots`; with `packed`, each as one tensor."""
    snapshots = (full_state_dict(seed) for seed in range(1, times))
    if packed:
        snapshots = (torch.cat([tensor.flatten().float() for tensor in state.values()]) for state in snapshots)
    checkpoint = {"epoch": 1, "state_dict": full_state_dict()}
    torch.save(checkpoint | {"snapshots": list(snapshots)} if times > 1 else checkpoint, path)
