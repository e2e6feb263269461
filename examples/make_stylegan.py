"""Write a small StyleGAN2 pickle with random weights, as TensorFlow saved them: `python make_stylegan.py FOLDER`."""

import pickle
import sys
from pathlib import Path
from types import ModuleType
from unittest import mock

import numpy as np

SMALL = {"resolution": 32, "fmap_base": 256, "fmap_max": 32, "latent": 32}
CONFIG_F = {"resolution": 1024, "fmap_base": 16384, "fmap_max": 512, "latent": 512}


class Network:
    """A stand-in that is pickled under the name of NVIDIA's class, with its attributes as its state."""

    __module__ = "dnnlib.tflib.network"

    def __init__(self, name, function, options, variables, **components):
        self.version, self.name, self.static_kwargs, self.components = 4, name, dict(options), components
        self.build_module_src, self.build_func_name, self.variables = "# no source\n", function, variables


def networks(resolution, fmap_base, fmap_max, latent, channels=3):
    """(G, D, Gs) with a skip generator and a residual discriminator."""
    rng = np.random.default_rng(0)
    sizes = [1 << power for power in range(2, resolution.bit_length())]
    common = {"num_channels": channels, "resolution": resolution, "label_size": 0}
    common |= {"fmap_base": fmap_base, "fmap_max": fmap_max}

    def width(size):
        return min(2 * fmap_base // size, fmap_max)

    def layer(scope, *shape, scale=1):
        weight, bias = rng.standard_normal(shape, "f4") * scale, rng.standard_normal(shape[-1], "f4") / 10
        return [(f"{scope}/weight", weight), (f"{scope}/bias", bias)]

    def styled(scope, kernel, inputs, outputs, scale=1):
        (_, weight), (_, bias) = layer("", latent, inputs, scale=0.5)
        noise = [(f"{scope}/noise_strength", np.float32(0.05))] if kernel == 3 else []
        own = layer(scope, kernel, kernel, inputs, outputs, scale=scale)
        return [*own, (f"{scope}/mod_weight", weight), (f"{scope}/mod_bias", bias), *noise]

    def generator(name):
        options = common | {"latent_size": latent, "dlatent_size": latent, "mapping_fmaps": latent}
        mapping = [pair for index in range(8) for pair in layer(f"Dense{index}", latent, latent, scale=100)]
        noise_sizes = enumerate(sorted(2 * sizes)[1:])
        synthesis = [(f"noise{index}", rng.standard_normal((1, 1, size, size), "f4")) for index, size in noise_sizes]
        synthesis.append(("4x4/Const/const", rng.standard_normal((1, width(4), 4, 4), "f4")))
        for size in sizes:
            if size > 4:
                synthesis += styled(f"{size}x{size}/Conv0_up", 3, width(size // 2), width(size))
            synthesis += styled(f"{size}x{size}/Conv{'1' if size > 4 else ''}", 3, width(size), width(size))
            synthesis += styled(f"{size}x{size}/ToRGB", 1, width(size), channels, scale=0.2)
        return Network(
            name,
            "G_main",
            options,
            [("lod", np.float32(0)), ("dlatent_avg", rng.standard_normal(latent, "f4") / 10)],
            synthesis=Network("G_synthesis", "G_synthesis_stylegan2", options, synthesis),
            mapping=Network("G_mapping", "G_mapping", options, mapping),
        )

    def discriminator():
        variables = layer(f"{resolution}x{resolution}/FromRGB", 1, 1, channels, width(resolution))
        for size in sizes[:0:-1]:
            variables += layer(f"{size}x{size}/Conv0", 3, 3, width(size), width(size))
            variables += layer(f"{size}x{size}/Conv1_down", 3, 3, width(size), width(size // 2))
            variables += layer(f"{size}x{size}/Skip", 1, 1, width(size), width(size // 2))[:1]
        variables += layer("4x4/Conv", 3, 3, width(4) + 1, width(4))
        variables += layer("4x4/Dense0", 16 * width(4), width(2)) + layer("Output", width(2), 1)
        return Network("D", "D_stylegan2", common, variables)

    return generator("G"), discriminator(), generator("Gs")


def save(top, path, protocol=4):
    """`pickle` checks that it can import each class, so NVIDIA's module is faked while it runs."""
    module = ModuleType(Network.__module__)
    module.Network = Network
    with mock.patch.dict(sys.modules, {"dnnlib": module, module.__name__: module}), open(path, "wb") as file:
        pickle.dump(top, file, protocol)
    return path


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    folder.mkdir(parents=True, exist_ok=True)
    save(networks(**SMALL), folder / "stylegan2.pkl")
