"""Running the networks: loading them, samples, the fixed input for `--drift`, and the pyfunc bundle."""

import io
import json
import math
from collections.abc import Callable, Iterator, Mapping
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np

from modelops.base.errors import CannotRunError
from modelops.checkpoint.bundle import Bundle
from modelops.checkpoint.checkpoint import Checkpoint, Runtime
from modelops.checkpoint.findings import Check, Finding, Picture
from modelops.families.stylegan.converted import Part, main_generator, part_named, parts_of
from modelops.families.stylegan.settings import AnySettings, GeneratorSettings
from modelops.tensors.dtypes import Array
from modelops.tensors.tensor import Tensor

MAX_FEATURE_VALUES = 1 << 30
"""The most values in one layer's output for one image. Config F at 1024 pixels has 2**25."""
_PROBE_SEEDS = 2
_TILE_PIXELS = (128, 512)
_BUNDLED = ("layers.py", "generator.py", "discriminator.py", "serving.py")


def load_network(checkpoint: Checkpoint, part: str | None) -> Any:
    chosen = part_named(checkpoint, part)
    if not chosen.is_stylegan2:
        raise CannotRunError(
            f"modelops has no network for {chosen.name} ({chosen.kind}), so pass its class as network_class."
        )
    return _built(chosen)


def load_as(checkpoint: Checkpoint, part: str | None, network_class: Callable[..., Any]) -> Any:
    from modelops.families.stylegan.own_class import build_as

    return build_as(part_named(checkpoint, part), network_class)


def probe(checkpoint: Checkpoint, part: str | None) -> Array:
    """A generator's images of fixed seeds, or the discriminator's logits for fixed noise."""
    import torch

    chosen = part_named(checkpoint, part)
    settings = _within_limits(chosen.settings())
    network = _built(chosen)
    if isinstance(settings, GeneratorSettings):
        return np.concatenate([image.numpy() for image in _images(network, _PROBE_SEEDS)])
    shape = (_PROBE_SEEDS, settings.img_channels, settings.img_resolution, settings.img_resolution)
    noise = torch.from_numpy(np.random.RandomState(0).uniform(-1, 1, shape).astype(np.float32))
    return np.asarray(network(noise, _labels(range(_PROBE_SEEDS), settings.c_dim)))


def sample(checkpoint: Checkpoint, count: int) -> Iterator[Finding]:
    ours = [part for part in parts_of(checkpoint).values() if part.is_stylegan2]
    for part in ours[1:]:
        _built(part)
    main = _built(ours[0]) if ours else None
    if ours:
        yield Check("the networks load strictly", "passed", ", ".join(part.name for part in ours))
    part, settings = main_generator(checkpoint)
    _within_limits(settings)

    from modelops.families.stylegan.network.serving import pixels

    tiles, problems = [], []
    for seed, image in enumerate(_images(main, count)):
        if not image.isfinite().all():
            problems.append(f"seed {seed} gives NaN or infinity")
        tiles.append(_tile(pixels(image.nan_to_num())[0]))
    seeds = "seed 0" if count == 1 else f"seeds 0 to {count - 1}"
    yield Check.of("the network runs", problems, f"{part.name} gives finite images for {seeds}")
    labels = ", with the classes in turn" if settings.c_dim else ""
    yield Picture("samples.png", _grid(tiles), f"{part.name} on {seeds}{labels}")


def largest_activation(part: Part, seeds: int) -> float:
    """The largest magnitude that a generator's clamped layers give for that many seeds, or NaN if one gives NaN."""
    _within_limits(part.settings())

    from modelops.families.stylegan.network.generator import StyledConv, ToRgb

    generator, peaks = _built(part), []
    for layer in generator.modules():
        if isinstance(layer, StyledConv | ToRgb):
            layer.register_forward_hook(lambda layer, inputs, output: peaks.append(float(output.abs().max())))
    for _ in _images(generator, seeds):
        pass
    return float(np.max(peaks))


def bundle(checkpoint: Checkpoint) -> Bundle:
    part, settings = main_generator(checkpoint)
    folder = resources.files(__package__) / "network"
    sources = {name: (folder / name).read_bytes() for name in _BUNDLED}
    stored = {"part": part.name, "init_kwargs": settings.model_dump()}
    return Bundle(sources, "serving", stored, _signature(settings), ("torch", "numpy"))


def prepare(checkpoint: Checkpoint, manifest: Path | None, part: str | None) -> None:
    part_named(checkpoint, part)


def in_use(checkpoint: Checkpoint, part: str | None) -> tuple[Mapping[str, Tensor], object]:
    chosen = part_named(checkpoint, part)
    return chosen.state, (chosen.kind, chosen.init_args, chosen.init_kwargs, chosen.attributes)


RUNTIME = Runtime(
    load_network, probe=probe, sample=sample, bundle=bundle, prepare=prepare, in_use=in_use, load_as=load_as
)


def _built(part: Part) -> Any:
    settings = part.settings()

    import torch

    from modelops.families.stylegan.network.discriminator import Discriminator
    from modelops.families.stylegan.network.generator import Generator
    from modelops.families.stylegan.network.serving import build

    state = {key: torch.from_numpy(tensor.numpy()) for key, tensor in part.state.items()}
    return build(Generator if isinstance(settings, GeneratorSettings) else Discriminator, settings.model_dump(), state)


def _within_limits(settings: AnySettings) -> AnySettings:
    """Refuse a network whose features would not fit in memory. Even a small file can describe one."""
    largest = max(max(settings.width(size), settings.img_channels) * size * size for size in settings.sizes)
    if largest > MAX_FEATURE_VALUES:
        raise CannotRunError(f"one of its layers gives {largest:,} values, over the limit of {MAX_FEATURE_VALUES:,}.")
    return settings


def _images(generator: Any, count: int) -> Iterator[Any]:
    from modelops.families.stylegan.network.serving import latents

    for seed in range(count):
        yield generator(latents([seed], generator.z_dim), _labels(range(seed, seed + 1), generator.c_dim))


def _labels(seeds: range, classes: int) -> Any:
    import torch

    return torch.nn.functional.one_hot(torch.tensor(seeds) % classes, classes).float() if classes else None


def _tile(pixels: Array) -> Any:
    """Resize an image to suit a page. If it is neither RGB nor RGBA, only its first channel is shown."""
    from PIL import Image

    image = Image.fromarray(np.ascontiguousarray(pixels if pixels.shape[2] in (3, 4) else pixels[:, :, 0]))
    size = int(np.clip(image.width, *_TILE_PIXELS))
    return image.resize((size, size), Image.Resampling.NEAREST if size > image.width else Image.Resampling.LANCZOS)


def _grid(tiles: list[Any]) -> bytes:
    from PIL import Image

    columns, size = max(min(len(tiles), 4), math.ceil(math.sqrt(len(tiles)))), tiles[0].width
    sheet = Image.new(tiles[0].mode, (columns * size, math.ceil(len(tiles) / columns) * size))
    for index, tile in enumerate(tiles):
        sheet.paste(tile, (index % columns * size, index // columns * size))
    png = io.BytesIO()
    sheet.save(png, "PNG")
    return png.getvalue()


def _signature(settings: GeneratorSettings) -> dict[str, str]:
    # With a column of type array, MLflow would take {"seed": [1, 2]} for a single row.
    columns = {"seed": "long", "z": "any"} | ({"label": "long", "c": "any"} if settings.c_dim else {})
    shape = [-1, settings.img_resolution, settings.img_resolution, settings.img_channels]
    params = (("truncation_psi", "double", 1.0), ("truncation_cutoff", "long", -1), ("noise_mode", "string", "const"))
    parts = {
        "inputs": [{"name": name, "type": kind, "required": False} for name, kind in columns.items()],
        "outputs": [{"type": "tensor", "tensor-spec": {"dtype": "uint8", "shape": shape}}],
        "params": [{"name": name, "type": kind, "default": default, "shape": None} for name, kind, default in params],
    }
    return {name: json.dumps(specs) for name, specs in parts.items()}
