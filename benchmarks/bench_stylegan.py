"""Converting a 1024-pixel config-f pickle, file to file, against merely unpickling it and saving it with torch."""

import sys

from benchmarks.harness import MODELOPS, Contender, interleave, ratio_row
from examples import make_stylegan

_UNPICKLE_AND_SAVE = """
import pickle, sys, torch

class Network:
    pass

class Unpickler(pickle.Unpickler):
    def find_class(self, module, name):
        return Network if name == "Network" else super().find_class(module, name)

def tensors(network):
    own = {name: torch.as_tensor(value) for name, value in network.variables}
    return own | {key: tensors(component) for key, component in network.components.items()}

with open(sys.argv[1], "rb") as file:
    torch.save([tensors(network) for network in Unpickler(file).load()], sys.argv[2])
"""


def run(folder):
    source = make_stylegan.save(make_stylegan.networks(**make_stylegan.CONFIG_F), folder / "config-f.pkl")
    output = folder / "config-f.pt"

    def clear():
        output.unlink(missing_ok=True)

    ours, theirs = interleave(
        Contender([*MODELOPS, "transform", "--model", source, "--samples", 0, "--output", output], before=clear),
        Contender([sys.executable, "-c", _UNPICKLE_AND_SAVE, source, output], before=clear),
    )
    job = f"StyleGAN2 config F ({source.stat().st_size / 1e6:.0f} MB) to PyTorch, against unpickling and torch.save"
    yield ratio_row(job, ours, theirs, 1, memory_mib=600)
