"""Making, editing and converting StyleGAN pickles in tests."""

import pickle
import sys
from functools import cache
from types import ModuleType
from unittest import mock

import torch

from examples import make_stylegan
from tests.support.cases import case
from tests.support.command_line import ok

TINY = {"resolution": 8, "fmap_base": 16, "fmap_max": 4, "latent": 6}
_PERSISTENCE = "torch_utils.persistence"
_modules = {}


def tiny(**changes):
    return make_stylegan.networks(**TINY | changes)


@cache
def named_class(module, name):
    """An empty class that `save` can pickle as `module.name`."""
    kind = type(name, (dict,) if name == "EasyDict" else (), {"__module__": module})
    for package in (module.partition(".")[0], module):
        _modules.setdefault(package, ModuleType(package))
    setattr(_modules[module], name, kind)
    return kind


class Persistent:
    """A module in its persistent form. `meta` has its class name, source and state."""

    def __init__(self, meta):
        self.meta = meta

    def __reduce__(self):
        return named_class(_PERSISTENCE, "_reconstruct_persistent_obj"), (self.meta,)

    def state(self, path=""):
        first, _, rest = path.partition(".")
        return self.meta["state"]["_modules"][first].state(rest) if path else self.meta["state"]


class Call:
    def __init__(self, function, *args):
        self.reduced = function, args

    def __reduce__(self):
        return self.reduced


class _Unpickler(pickle.Unpickler):
    def find_class(self, module, name):
        if name == "Network":
            return make_stylegan.Network
        if module == _PERSISTENCE:
            return Persistent
        if module.startswith(("dnnlib", "training")):
            return named_class(module, name)
        return super().find_class(module.replace("numpy.core", "numpy._core"), name)


def load(name):
    """A case's input, as objects that can be edited and saved again."""
    with open(case("stylegan", name) / "input.pkl", "rb") as file:
        return _Unpickler(file).load()


def save(top, path="input.pkl", protocol=4):
    named_class(_PERSISTENCE, "_reconstruct_persistent_obj")
    with mock.patch.dict(sys.modules, _modules):
        return make_stylegan.save(top, path, protocol)


def convert(source, *flags, output="converted.pt"):
    """The command's reply and the file that it wrote."""
    samples = () if "--samples" in flags else ("--samples", 0)
    reply = ok("transform", "--model", source, "--output", output, "--overwrite", *samples, *flags)
    return reply, torch.load(output, weights_only=True)


def outcomes(reply):
    return {check["name"]: check["outcome"] for check in reply["checks"]}


def flattened(arguments):
    """Init kwargs by dotted name, without the nesting that only stylegan2-ada-pytorch has."""
    flat = {}
    for name, value in arguments.items():
        if isinstance(value, dict):
            prefix = "" if name == "synthesis_kwargs" else f"{name}."
            flat |= {prefix + key: item for key, item in value.items()}
        else:
            flat[name] = value
    return flat
