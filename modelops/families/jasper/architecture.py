"""The shape of a v2 network: reading it from weights, and the tensors that it must have."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from modelops.base.errors import CheckError
from modelops.tensors.tensor import Tensor

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Block:
    filters: int
    kernel: int
    repeat: int = 1
    residual: bool = False
    dense: bool = False
    stride: int = 1
    dilation: int = 1


@dataclass(frozen=True)
class Architecture:
    inputs: int
    blocks: Sequence[Block]
    classes: int

    def skip_inputs(self) -> list[list[int]]:
        """For each block, the channels that each of its skip branches takes."""
        panes, result = [self.inputs], []
        for block in self.blocks:
            # A plain residual block takes the oldest of the carried outputs, even straight after a dense block.
            result.append(list(panes) if block.dense else panes[:1] if block.residual else [])
            panes = [*panes, block.filters] if block.dense else [block.filters]
        return result

    def shapes(self) -> dict[str, Shape]:
        """Every key of the state dict, with its shape."""
        shapes: dict[str, Shape] = {}
        channels = self.inputs
        for index, (block, skips) in enumerate(zip(self.blocks, self.skip_inputs(), strict=True)):
            layer = f"encoder.layers.{index}"
            for repeat in range(block.repeat):
                shapes[f"{layer}.conv.{4 * repeat}.weight"] = (block.filters, channels, block.kernel)
                shapes.update(_batch_norm(f"{layer}.conv.{4 * repeat + 1}", block.filters))
                channels = block.filters
            for branch, width in enumerate(skips):
                shapes[f"{layer}.res.{branch}.0.weight"] = (block.filters, width, 1)
                shapes.update(_batch_norm(f"{layer}.res.{branch}.1", block.filters))
        return shapes | {
            "decoder.layers.0.weight": (self.classes, channels, 1),
            "decoder.layers.0.bias": (self.classes,),
        }

    def faults(self) -> list[str]:
        """List the problems that would keep v2 from building or running this network."""
        problems = []
        for index, block in enumerate(self.blocks):
            if block.stride > 1 and block.dilation > 1:
                problems.append(f"block {index} has both a stride and a dilation")
            if block.residual and (block.stride > 1 or block.kernel % 2 == 0):
                problems.append(f"block {index} is residual, so it needs stride 1 and an odd kernel")
        dense = [index for index, block in enumerate(self.blocks) if block.dense]
        if dense and dense[-1] - dense[0] >= len(dense):
            problems.append("the dense blocks are not consecutive")
        return problems

    def mismatches(self, state: Mapping[str, Any]) -> list[str]:
        expected, problems = self.shapes(), []
        for key, shape in expected.items():
            if not isinstance(tensor := state.get(key), Tensor):
                problems.append(f"{key} is missing")
            elif tensor.shape != shape:
                problems.append(f"{key} has shape {list(tensor.shape)}, not {list(shape)}")
            elif 0 in shape:
                problems.append(f"{key} is empty")
            elif shape and not tensor.dtype.is_floating:
                problems.append(f"{key} is {tensor.dtype}, not floating")
        return problems + [f"{key} is unexpected" for key in state if key not in expected]


def read_architecture(state: Mapping[str, Any]) -> Architecture:
    """The network that v2 weights imply. Strides and dilations leave no trace in them, and are given as 1."""
    convolutions: dict[tuple[int, str], dict[int, Shape]] = {}
    for key, tensor in state.items():
        found = re.fullmatch(r"encoder\.layers\.([0-9]{1,4})\.(?:conv\.([0-9]{1,4})|res\.([0-9]{1,4})\.0)\.weight", key)
        if found and isinstance(tensor, Tensor) and len(tensor.shape) == 3:
            kind, number = ("conv", found[2]) if found[2] else ("res", found[3])
            convolutions.setdefault((int(found[1]), kind), {})[int(number)] = tensor.shape
    decoder = state.get("decoder.layers.0.weight")
    if not isinstance(decoder, Tensor) or not decoder.shape:
        raise CheckError("decoder.layers.0.weight is missing")

    count = 1 + max((index for index, _ in convolutions), default=0)
    blocks = []
    for index in range(count):
        main, skips, next_skips = (
            convolutions.get(key, {}) for key in ((index, "conv"), (index, "res"), (index + 1, "res"))
        )
        if 0 not in main:
            raise CheckError(f"encoder.layers.{index}.conv.0.weight is missing")
        filters, _, kernel = main[0]
        block = Block(filters, kernel, repeat=max(main) // 4 + 1, residual=bool(skips))
        # A block with one branch is dense only if the next block reaches back past it.
        reaches_back = len(next_skips) > 1 or (0 in next_skips and next_skips[0][1] != filters)
        blocks.append(replace(block, dense=len(skips) > 1 or (bool(skips) and reaches_back)))
    return Architecture(convolutions[0, "conv"][0][1], blocks, decoder.shape[0])


def _batch_norm(name: str, filters: int) -> Iterator[tuple[str, Shape]]:
    for field in ("weight", "bias", "running_mean", "running_var"):
        yield f"{name}.{field}", (filters,)
    yield f"{name}.num_batches_tracked", ()
