"""`--as stylegan2-ada-pytorch` and `--as stylegan3`: a pickle that builds its networks from the reader's checkout.

It names NVIDIA's classes and holds none of their code. The opcodes are written here because `pickle` could name only
what can be imported, and would want every tensor in memory.
"""

import pickle
import pickletools
import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from modelops.core.checkpoint import Checkpoint
from modelops.core.dtypes import Chunk
from modelops.core.errors import CannotRunError
from modelops.core.file_formats import Writer
from modelops.core.progress import track
from modelops.core.streams import Sink, ahead
from modelops.core.tensor import Tensor
from modelops.core.text import some
from modelops.families.stylegan.converted import DISCRIMINATOR, GENERATOR, Part, parts_of
from modelops.families.stylegan.export import as_float32, exportable, require_fit
from modelops.families.stylegan.plain import literal
from modelops.families.stylegan.settings import DiscriminatorSettings
from modelops.families.stylegan.shapes import shapes

_KINDS = {"G": GENERATOR, "D": DISCRIMINATOR, "G_ema": GENERATOR}
_NOT_SYNTHESIS = ("z_dim", "c_dim", "w_dim", "img_resolution", "img_channels", "mapping_kwargs")
_MODULE_SLOT = b"\xff"
"""In the unpickler's memo. Keys and shapes, which come between its two uses, take no slots."""


@dataclass(frozen=True)
class _Repository:
    name: str
    module: str
    nests_synthesis: bool

    def write(self, checkpoint: Checkpoint, sink: Sink) -> list[str]:
        checkpoint = exportable(checkpoint, self.name)
        found = parts_of(checkpoint)
        parts, warnings = _with_stand_ins(found, checkpoint.get("init_kwargs"))
        require_fit(self.name, (reason for name in _KINDS for reason in _misfits(name, parts.get(name))))
        if others := [name for name in found if name not in _KINDS]:
            warnings.append(f"Left out {some(others)}: --as {self.name} writes only G, D and G_ema.")
        size = sum(4 * tensor.numel for name in _KINDS for tensor in parts[name].state.values())
        with track("Writing", size) as advance:
            for chunk in ahead(self._program(parts, literal(checkpoint.get("training_set_kwargs"), set()))):
                sink.write(chunk)
                advance(len(chunk))
        return warnings

    def _program(self, parts: Mapping[str, Part], training_set_kwargs: Any) -> Iterator[Chunk]:
        yield pickle.PROTO + b"\x03" + pickle.EMPTY_DICT + pickle.MARK
        for name in _KINDS:
            yield _value(name)
            yield from self._module(parts[name])
        yield _value("augment_pipe") + _value(None) + _value("training_set_kwargs") + _value(training_set_kwargs)
        yield pickle.SETITEMS + pickle.STOP

    def _module(self, part: Part) -> Iterator[Chunk]:
        """Leaves `Class(**arguments).eval().requires_grad_(False)` on the stack, with its tensors loaded."""
        kind = _name(self.module, "Generator" if part.kind == GENERATOR else "Discriminator")
        # Only a partial can be given keyword arguments in protocol 3, and only through its state.
        state = _tuple(kind, _value(()), _value(self._arguments(part)), _value(None))
        module = _call(_call(_name("functools", "partial"), kind) + state + pickle.BUILD)
        for method in (("eval",), ("requires_grad_", False)):
            module = _call(_call(_name("operator", "methodcaller"), *map(_value, method)), module)
        yield module + pickle.BINPUT + _MODULE_SLOT
        if not part.state:
            return
        yield _name("operator", "methodcaller") + _value("load_state_dict") + pickle.EMPTY_DICT
        for key, tensor in part.state.items():
            yield _value(key)
            yield from _tensor(as_float32(tensor))
            yield pickle.SETITEM
        yield _call(pickle.TUPLE2 + pickle.REDUCE, pickle.BINGET + _MODULE_SLOT) + pickle.POP

    def _arguments(self, part: Part) -> dict[str, Any]:
        """Every option, since the two repositories have different defaults."""
        arguments = part.parsed().model_dump(exclude={"epilogue_kwargs": {"clamp_fromrgb"}})
        if part.kind != GENERATOR or not self.nests_synthesis:
            return arguments
        arguments.pop("fused_modconv_default", None)
        outer = {name: arguments.pop(name) for name in _NOT_SYNTHESIS}
        return {**outer, "synthesis_kwargs": arguments}


def _writer(name: str, module: str, *, nests_synthesis: bool) -> Writer:
    return Writer(name, ".pkl", _Repository(name, module, nests_synthesis).write)


ADA_PYTORCH = _writer("stylegan2-ada-pytorch", "training.networks", nests_synthesis=True)
STYLEGAN3 = _writer("stylegan3", "training.networks_stylegan2", nests_synthesis=False)


def _with_stand_ins(found: Mapping[str, Part], init_kwargs: Mapping[str, Any]) -> tuple[dict[str, Part], list[str]]:
    """NVIDIA's loader insists on all three networks, of which `strip-training-state` leaves one."""
    parts, warnings = dict(found), []
    for name, twin in (("G", "G_ema"), ("G_ema", "G")):
        if name not in found and twin in found:
            parts[name] = replace(found[twin], name=name)
            warnings.append(f"There is no {name}, so the file has a copy of {twin} in its place.")
    if "D" not in found and isinstance(init_kwargs.get("D"), Mapping):
        parts["D"] = Part("D", DISCRIMINATOR, init_kwargs["D"], {})
        warnings.append("D's weights were removed, so the file has an untrained D. Do not resume training from it.")
    return parts, warnings


def _misfits(name: str, part: Part | None) -> Iterator[str]:
    if part is None:
        yield f"it has no {name}, and the loader needs G, D and G_ema"
        return
    if part.kind != _KINDS[name]:
        yield f"{name} ({part.kind}) is not a {_KINDS[name]}"
        return
    try:
        settings = part.settings() if part.state else part.parsed()
    except CannotRunError as error:
        yield error.message
        return
    if settings.sg2_labels:
        yield "it takes labels as the original StyleGAN2 did, which NVIDIA's PyTorch networks cannot express"
    if too_large := [key for key, shape in shapes(settings).items() if np.prod(shape, dtype=float) >= 1 << 30]:
        yield f"{name}'s {too_large[0]} is over the 4 GiB that pickle protocol 3 can hold"
    if not isinstance(settings, DiscriminatorSettings):
        return
    if wider := settings.epilogue_kwargs.fc_features:
        yield f"D's dense layer has {wider} outputs, and NVIDIA's PyTorch one would have {settings.width(4)}"
    if settings.img_resolution == 4 and settings.architecture != "skip":
        yield "D has only a 4x4 block, which NVIDIA's PyTorch one would give no image"
    if settings.epilogue_kwargs.clamp_fromrgb and _can_reach(settings.conv_clamp, part.state):
        yield f"D clamps its 4x4 FromRGB layer at {settings.conv_clamp}, and NVIDIA's PyTorch one would not"


def _can_reach(clamp: float | None, state: Mapping[str, Tensor]) -> bool:
    """Whether an image in -1 to 1 might drive `b4.fromrgb` to the clamp. If none can, leaving it out is exact."""
    if clamp is None or "b4.fromrgb.weight" not in state:
        return False
    weight, bias = (np.abs(state[f"b4.fromrgb.{leaf}"].numpy().astype(float)) for leaf in ("weight", "bias"))
    largest = (weight.sum(axis=(1, 2, 3)) / np.sqrt(weight.shape[1]) + bias).max()
    return not 2 * (largest + 1) < clamp  # no activation gives more than this


def _tensor(tensor: Tensor) -> Iterator[Chunk]:
    """`torch.tensor(numpy.ndarray(shape, "<f4", bytes))`, which old and new releases of both understand."""
    yield _name("torch", "tensor") + _name("numpy", "ndarray") + _value(tensor.shape) + _value("<f4")
    yield pickle.BINBYTES + struct.pack("<I", tensor.nbytes)
    yield from tensor.chunks()
    yield pickle.TUPLE3 + pickle.REDUCE + pickle.TUPLE1 + pickle.REDUCE


def _value(value: Any) -> bytes:
    """The opcodes that push a value of built-in types."""
    return pickletools.optimize(pickle.dumps(value, protocol=3))[2:-1]


def _name(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _tuple(*items: bytes) -> bytes:
    return pickle.MARK + b"".join(items) + pickle.TUPLE


def _call(function: bytes, *arguments: bytes) -> bytes:
    return function + _tuple(*arguments) + pickle.REDUCE
