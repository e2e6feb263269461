"""Which TensorFlow variable each PyTorch tensor comes from, and how it is rearranged."""

import re
from collections.abc import Mapping
from dataclasses import replace
from enum import Enum, auto
from typing import Any

import numpy as np

from modelops.base.text import some
from modelops.families.stylegan.settings import AnySettings, GeneratorSettings
from modelops.families.stylegan.shapes import FILTER, Shape, filter_for, misfits, shapes
from modelops.families.stylegan.tensorflow.options import Dialect
from modelops.tensors.dtypes import Array
from modelops.tensors.tensor import Tensor

# A grown network uses neither its level of detail nor the image layers of the sizes that it grew through.
LODS = ("lod", "synthesis/lod")
_OUTGROWN = re.compile(r"(synthesis/ToRGB|FromRGB)_lod[1-9]\d*/\w+")

_G_LAYERS = {"conv0": "Conv0_up", "conv1": "Conv1", "torgb": "ToRGB", "skip": "Skip"}
_D_LAYERS = {
    "fromrgb": "FromRGB",
    "conv0": "Conv0",
    "conv1": "Conv1_down",
    "skip": "Skip",
    "conv": "Conv",
    "fc": "Dense0",
}


class Move(Enum):
    COPY = auto()
    PLUS_ONE = auto()
    """TensorFlow adds 1 to a style at each use; PyTorch keeps it in the bias."""
    SQUEEZE = auto()
    """Drops the leading axes of length 1."""
    TRANSPOSE = auto()
    """[in, out] to [out, in], and [height, width, in, out] to [out, in, height, width]."""
    TRANSPOSE_AND_FLIP = auto()
    """Also reverses both kernel axes, which the two frameworks' upsampling layers read in opposite directions."""


def variable_problems(variables: Mapping[str, Any], settings: AnySettings, dialect: Dialect) -> list[str]:
    """List how the variables differ from those of a fully grown network with these settings."""
    wanted = {}
    for key, shape in shapes(settings).items():
        if not key.endswith(FILTER):
            name, move = _source(key, settings, dialect)
            wanted[name] = _source_shape(shape, move)
    used = {name: tensor for name, tensor in variables.items() if not is_left_behind(name, dialect)}
    problems = misfits(used, wanted)
    return [f"its variables do not fit its options: {some(problems, 3)}"] if problems else []


def growth_problems(variables: Mapping[str, Any], dialect: Dialect) -> list[str]:
    if not dialect.is_progressive:
        return []
    lods = [lod for name in LODS if isinstance(lod := variables.get(name), Tensor) and lod.numel == 1]
    if not lods:
        return ["it is progressive, but has no lod to say whether it finished growing"]
    levels = [level for lod in lods if (level := lod.numpy().item()) != 0]
    return [f"it was saved mid-growth (lod is {level:g}, not 0)" for level in levels[:1]]


def is_left_behind(name: str, dialect: Dialect) -> bool:
    return name in LODS or (dialect.is_progressive and _OUTGROWN.fullmatch(name) is not None)


def state_dict(variables: Mapping[str, Tensor], settings: AnySettings, dialect: Dialect) -> dict[str, Tensor]:
    state = {}
    for key, shape in shapes(settings).items():
        if key.endswith(FILTER):
            state[key] = Tensor.from_numpy(filter_for(key, settings))
        else:
            name, move = _source(key, settings, dialect)
            state[key] = _moved(variables[name], move, shape)
    return state


def _source(key: str, settings: AnySettings, dialect: Dialect) -> tuple[str, Move]:
    move = Move.TRANSPOSE if key.endswith("weight") else Move.COPY
    if isinstance(settings, GeneratorSettings):
        return _generator_source(key, move, dialect)
    block, layer, leaf = key.split(".")
    if block == "mapping":
        scope = "LabelEmbed" if layer == "embed" else f"Mapping{layer.removeprefix('fc')}"
    elif layer == "out":
        scope = "Output"
    elif layer == "fromrgb" and dialect.is_progressive:
        scope = "FromRGB_lod0"
    else:
        scope = f"{block[1:]}x{block[1:]}/{_D_LAYERS[layer]}"
    return f"{scope}/{leaf}", move


def _generator_source(key: str, move: Move, dialect: Dialect) -> tuple[str, Move]:
    match key.split("."):
        case ["mapping", "w_avg"]:
            return "dlatent_avg", move
        case ["mapping", "label_matrix"]:
            return "mapping/LabelConcat/weight", Move.TRANSPOSE
        case ["mapping", "embed", leaf]:
            return f"mapping/LabelEmbed/{leaf}", move
        case ["mapping", layer, leaf]:
            return f"mapping/Dense{layer.removeprefix('fc')}/{leaf}", move
        case ["synthesis", "b4", "const"]:
            return "synthesis/4x4/Const/const", Move.SQUEEZE
    _, block, layer, leaf = key.split(".", 3)
    size = int(block[1:])
    if leaf == "noise_const":
        return f"synthesis/noise{styled_layer_number(size, layer)}", Move.SQUEEZE
    if layer == "torgb" and dialect.is_progressive:
        scope = "ToRGB_lod0"
    else:
        scope = "4x4/Conv" if (size, layer) == (4, "conv1") else f"{size}x{size}/{_G_LAYERS[layer]}"
    if leaf == "affine.bias":
        move = Move.PLUS_ONE
    elif leaf == "weight" and layer in ("conv0", "skip"):
        move = Move.TRANSPOSE_AND_FLIP
    return f"synthesis/{scope}/{leaf.replace('affine.', 'mod_')}", move


def styled_layer_number(size: int, layer: str) -> int:
    """Return the index of a styled layer in the generator. `conv1` of the first block is 0."""
    return 2 * (size.bit_length() - 1) - (5 if layer == "conv0" else 4)


def _source_shape(shape: Shape, move: Move) -> Shape:
    if move is Move.SQUEEZE:
        return (1,) * (4 - len(shape)) + shape
    return shape if move in (Move.COPY, Move.PLUS_ONE) else (*shape[2:], shape[1], shape[0])


def _moved(tensor: Tensor, move: Move, shape: Shape) -> Tensor:
    if move in (Move.COPY, Move.SQUEEZE):
        return replace(tensor, shape=shape)
    if move is Move.PLUS_ONE:
        return tensor.map_elements(lambda values: values + 1)
    return tensor.map(lambda values: _transposed(values, move is Move.TRANSPOSE_AND_FLIP), shape=shape)


def _transposed(values: Array, flip: bool) -> Array:
    view = np.moveaxis(values[::-1, ::-1] if flip else values, (-1, -2), (0, 1))
    result = np.empty(view.shape, view.dtype)
    # A few inputs at a time stay in the processor's cache, which halves the time that NumPy takes.
    inputs = 8 if values.ndim == 4 else 64
    for start in range(0, view.shape[1], inputs):
        result[:, start : start + inputs] = view[:, start : start + inputs]
    return result
