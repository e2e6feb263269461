"""Small networks with the constructors of EG3D's and StyleGAN3's classes, and the snapshots that they would save."""

import pickle

import torch
from torch import nn
from torch.nn import functional

from modelops.families.stylegan.network.discriminator import Discriminator
from modelops.families.stylegan.network.generator import Generator
from tests.families.stylegan.pickles import Persistent, named_class

SIZES = {"c_dim": 2, "img_resolution": 8, "img_channels": 3}


class TriPlaneGenerator(nn.Module):
    """Its images depend on both of the attributes that training sets."""

    def __init__(self, z_dim, c_dim, img_resolution, img_channels, rendering_kwargs, **synthesis_kwargs):
        super().__init__()
        self.c_dim, self.img_resolution, self.img_channels = c_dim, img_resolution, img_channels
        self.neural_rendering_resolution, self.rendering_kwargs = 64, rendering_kwargs
        self.decoder = nn.Linear(z_dim, img_channels)

    def forward(self, z):
        depths = torch.linspace(0, self.rendering_kwargs["ray_end"], self.neural_rendering_resolution)
        return self.decoder(z)[:, :, None] * depths


class DualDiscriminator(nn.Module):
    def __init__(self, c_dim, img_resolution, img_channels, channel_max=512, **others):
        super().__init__()
        self.c_dim, self.img_resolution_log2 = c_dim, img_resolution.bit_length() - 1
        self.out = nn.Linear(2 * img_channels, channel_max)


class AliasFree(nn.Module):
    """Has the child `synthesis.input`, by which a StyleGAN3 generator is known."""

    def __init__(self, z_dim, c_dim, img_resolution, img_channels, output_scale=0.25):
        super().__init__()
        self.c_dim, self.img_resolution, self.img_channels, self.num_ws = c_dim, img_resolution, img_channels, 7
        self.synthesis = nn.ModuleDict({"input": nn.Linear(z_dim, img_channels)})
        self.synthesis.output_scale = output_scale

    def forward(self, z):
        return self.synthesis["input"](z) * self.synthesis.output_scale


class Encoder(nn.Module):
    def __init__(self, inputs, outputs=2, slope=0.1, num_fp16_res=0, conv_clamp=None):
        super().__init__()
        self.inputs, self.slope, self.conv_clamp, self.offset = inputs, slope, conv_clamp, 0.0
        self.body = nn.Sequential(nn.Linear(inputs, outputs), nn.BatchNorm1d(outputs))

    def forward(self, x):
        return functional.leaky_relu(self.body(x), self.slope) + self.offset


CLASSES = {
    "training.triplane.TriPlaneGenerator": TriPlaneGenerator,
    "training.dual_discriminator.DualDiscriminator": DualDiscriminator,
    "training.networks_stylegan3.Generator": AliasFree,
    "training.networks_stylegan2.Generator": Generator,
    "training.networks_stylegan2.Discriminator": Discriminator,
}


def built(kind, *args, **kwargs):
    """A network that records its arguments, as NVIDIA's persistent classes do."""
    network = kind(*args, **kwargs).eval()
    network._init_args, network._init_kwargs = args, kwargs
    return network


def persistent(network, class_name=None):
    meta = {"type": "class", "version": 6, "module_src": "", "state": dict(vars(network))}
    return Persistent(meta | {"class_name": class_name or type(network).__name__})


def as_plain_class(network, class_name=None):
    """As a class that is not persistent would be pickled: by name, and without its arguments."""
    instance = named_class("training.own", class_name or type(network).__name__)()
    vars(instance).update({name: value for name, value in vars(network).items() if not name.startswith("_init")})
    return instance


def trained_eg3d():
    """A generator with what the training loop adds to it after construction."""
    generator = built(TriPlaneGenerator, z_dim=4, rendering_kwargs={"ray_end": 1.0}, **SIZES)
    generator.neural_rendering_resolution, generator.rendering_kwargs = 128, {"ray_end": 3.3}
    generator.register_buffer("dataset_label_std", torch.tensor([0.5, 2.0]))
    return generator


def loaded(path, classes=CLASSES):
    """An exported file, as a checkout with these classes would load it."""

    class Checkout(pickle.Unpickler):
        def find_class(self, module, name):
            if not module.startswith("training"):
                return super().find_class(module, name)
            return lambda *args, **kwargs: built(classes[f"{module}.{name}"], *args, **kwargs)

    with open(path, "rb") as file:
        return Checkout(file).load()
