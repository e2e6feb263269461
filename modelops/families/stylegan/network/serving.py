"""Loading a network, and turning seeds or latents into pictures as MLflow's `predict`."""

import zipfile
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt
import torch
from torch import Tensor, nn

from .generator import Generator

Network = TypeVar("Network", bound=nn.Module)


def build(kind: type[Network], init_kwargs: Mapping[str, Any], state: Mapping[str, Tensor]) -> Network:
    """The network with exactly these tensors, in float32 and ready for inference."""
    with torch.device("meta"):
        network = kind(**init_kwargs)
    network.load_state_dict({key: tensor.float() for key, tensor in state.items()}, strict=True, assign=True)
    return network.eval().requires_grad_(False)


def latents(seeds: Sequence[int], z_dim: int) -> Tensor:
    """The latents that NVIDIA's scripts draw for these seeds."""
    return torch.from_numpy(np.array([np.random.RandomState(seed).randn(z_dim) for seed in seeds], np.float32))


def pixels(images: Tensor) -> npt.NDArray[np.uint8]:
    """Convert NCHW images in the range -1 to 1 to NHWC bytes."""
    return (127.5 * images + 128).clamp(0, 255).to(torch.uint8).permute(0, 2, 3, 1).cpu().numpy()


class Painter:
    """The pyfunc model, which renders one image for each row of a table.

    A row has `seed` or `z` and, for a network with labels, `label` or `c`.
    """

    def __init__(self, generator: Generator) -> None:
        self.generator = generator

    def get_raw_model(self) -> Generator:
        return self.generator

    def predict(self, table: Any, params: Mapping[str, Any] | None = None) -> npt.NDArray[np.uint8]:
        if not len(table.columns):
            raise ValueError("the input needs a column named 'seed' or 'z'")
        options = dict(params or {})
        if options.get("truncation_cutoff", -1) < 0:  # a signature has no way to say None
            options["truncation_cutoff"] = None
        inputs = [(self._latent(row), self._label(row)) for row in map(_given, table.to_dict("records"))]
        generator, device = self.generator, next(self.generator.parameters()).device
        size = generator.img_resolution
        images = np.empty((len(inputs), size, size, generator.img_channels), np.uint8)
        with torch.inference_mode():
            for index, (z, c) in enumerate(inputs):  # one at a time, so that memory does not grow with the request
                images[index] = pixels(generator(z.to(device), c.to(device), **options))[0]
        return images

    def _latent(self, row: Mapping[str, Any]) -> Tensor:
        if ("seed" in row) == ("z" in row):
            raise ValueError("each row needs either a 'seed' or a latent 'z'")
        if "z" in row:
            return _vector(row, "z", self.generator.z_dim)
        return latents([_index(row, "seed", 1 << 32)], self.generator.z_dim)

    def _label(self, row: Mapping[str, Any]) -> Tensor:
        classes = self.generator.c_dim
        if not classes:
            return torch.zeros(1, 0)
        if ("label" in row) == ("c" in row):
            raise ValueError(f"each row needs either a 'label' from 0 to {classes - 1} or a vector 'c'")
        if "c" in row:
            return _vector(row, "c", classes)
        return nn.functional.one_hot(torch.tensor([_index(row, "label", classes)]), classes).float()


def load(checkpoint_path: str, settings: Mapping[str, Any]) -> Painter:
    # Mapping the file leaves the other networks in it unread.
    checkpoint = torch.load(checkpoint_path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(checkpoint_path))
    state = {key: tensor.clone() for key, tensor in checkpoint[settings["part"]].items()}
    return Painter(build(Generator, settings["init_kwargs"], state).to("cuda" if torch.cuda.is_available() else "cpu"))


def _given(row: Mapping[str, Any]) -> dict[str, Any]:
    """Return a row without its empty cells, which pandas gives as None or NaN."""
    return {
        name: cell for name, cell in row.items() if not (cell is None or (isinstance(cell, float) and np.isnan(cell)))
    }


def _index(row: Mapping[str, Any], name: str, count: int) -> int:
    if not 0 <= row[name] < count or row[name] % 1:
        raise ValueError(f"'{name}' is a whole number from 0 to {count - 1}, not {row[name]}")
    return int(row[name])


def _vector(row: Mapping[str, Any], name: str, length: int) -> Tensor:
    values = np.array(row[name], np.float32)
    if values.shape != (length,) or not np.isfinite(values).all():
        raise ValueError(f"each '{name}' is a list of {length} finite numbers")
    return torch.from_numpy(values)[None]
