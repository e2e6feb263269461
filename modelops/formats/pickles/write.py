"""Writing trees as protocol-2 pickles, using only opcodes that `torch.load(weights_only=True)` understands.

Only a kept class may need other opcodes, for a nested name or for keyword arguments. The standard pickler is not used
because it imports every global that it names, which would mean importing torch.
"""

import struct
from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from modelops.base.errors import CheckError, UnsupportedError
from modelops.checkpoint.inert import Global, Object
from modelops.checkpoint.reading import NUMPY_1_CORE
from modelops.checkpoint.tree import path_of
from modelops.formats.pickles.names import RESULT_OF, fits_protocol_2
from modelops.formats.pickles.stand_ins import WEIGHTS_ONLY
from modelops.formats.pickles.torch_values import TORCH_STAND_INS
from modelops.tensors.data import Data
from modelops.tensors.strides import dense_strides
from modelops.tensors.tensor import Tensor

_TENSOR_V2 = Global("torch._utils", "_rebuild_tensor_v2")
_TENSOR_V3 = Global("torch._utils", "_rebuild_tensor_v3")
_ORDERED_DICT = Global("collections", "OrderedDict")
_ALSO_WEIGHTS_ONLY = {*TORCH_STAND_INS, "_codecs.encode", "builtins.bytearray", "builtins.complex"}


class Pickler:
    """Pickles one tree. Each distinct tensor becomes a compact storage of its own, tagged `cpu`."""

    def __init__(self, tree: Any, numpy_core: str = NUMPY_1_CORE) -> None:
        self.storages: dict[Data, tuple[str, Tensor]] = {}
        """The key of each storage that the pickle refers to, and a tensor that holds its bytes."""
        self.not_weights_only: dict[str, str] = {}
        """The globals that `weights_only=True` refuses, each with the first path that needs it."""
        self.names: set[str] = set()
        """Every global that the pickle names."""
        self._multiarray = f"{numpy_core}.multiarray"
        self._out = bytearray(b"\x80\x02")
        self._memo: dict[object, int] = {}
        self._memoised: list[Object] = []
        self._path: list[object] = []
        self._outermost: int | None = None
        """The length of the path to the outermost `Object` being written.

        Messages cut paths there, since users have no paths for what is inside an object.
        """
        self._save(tree)
        self.content = bytes(self._out + b".")

    def _save(self, value: Any) -> None:
        out = self._out
        if isinstance(value, Tensor):
            self._tensor(value)
        elif isinstance(value, np.generic):
            self._call(Global(self._multiarray, "scalar"), _numpy_dtype(value.dtype.str), value.tobytes())
        elif isinstance(value, str):
            raw = value.encode("utf-8", "surrogatepass")
            out += b"X" + struct.pack("<I", len(raw)) + raw
        elif value is None or isinstance(value, bool):
            out += b"N" if value is None else b"\x88" if value else b"\x89"
        elif isinstance(value, int):
            out += _integer(value)
        elif isinstance(value, float):
            out += b"G" + struct.pack(">d", value)
        elif isinstance(value, tuple):
            self._marked(enumerate(value), b"t")
        elif isinstance(value, list):
            out += b"]"
            self._marked(enumerate(value), b"e")
        elif isinstance(value, OrderedDict):
            self._call(_ORDERED_DICT)
            self._pairs(value)
            self._state(vars(value) or None)
        elif isinstance(value, dict):
            out += b"}"
            self._pairs(value)
        elif isinstance(value, set | frozenset):
            self._call(Global("builtins", type(value).__name__), sorted(value, key=repr))
        elif isinstance(value, bytes):
            self._call(Global("_codecs", "encode"), value.decode("latin-1"), "latin1")
        elif isinstance(value, bytearray):
            self._call(Global("builtins", "bytearray"), bytes(value))
        elif isinstance(value, complex):
            self._call(Global("builtins", "complex"), value.real, value.imag)
        elif isinstance(value, Global):
            self._global(value)
        elif isinstance(value, Object):
            self._object(value)
        else:
            raise CheckError(f"a checkpoint cannot hold the {type(value).__name__} at '{path_of(*self._path)}'.")

    def _marked(self, items: Iterable[tuple[object, Any]], closing: bytes) -> None:
        self._out += b"("
        for key, item in items:
            self._path.append(key)
            self._save(item)
            self._path.pop()
        self._out += closing

    def _pairs(self, pairs: Mapping[Any, Any]) -> None:
        if pairs:
            self._marked(((key, part) for key, value in pairs.items() for part in (key, value)), b"u")

    def _state(self, state: Any) -> None:
        if state is not None:
            self._save(state)
            self._out += b"b"

    def _arguments(self, args: Iterable[Any]) -> None:
        self._out += b"("
        for argument in args:
            self._save(argument)
        self._out += b"t"

    def _call(self, maker: Global, *args: Any) -> None:
        self._global(maker)
        self._arguments(args)
        self._out += b"R"

    def _recall(self, key: object) -> bool:
        if (index := self._memo.get(key)) is not None:
            self._out += b"h" + bytes([index]) if index < 256 else b"j" + struct.pack("<I", index)
        return index is not None

    def _remember(self, key: object) -> None:
        self._out += b"r" + struct.pack("<I", self._memo.setdefault(key, len(self._memo)))

    def _global(self, value: Global) -> None:
        if self._recall(value):
            return
        self.names.add(name := str(value))
        is_storage = value.module.startswith("torch") and value.name.endswith("Storage")
        if not (name in WEIGHTS_ONLY or is_storage or name in _ALSO_WEIGHTS_ONLY):
            self.not_weights_only[name] = path_of(*self._path[: self._outermost])
        if fits_protocol_2(value):
            # Protocol 2 spells this module as Python 2 did; unpicklers translate it and its renamed members back.
            module = "__builtin__" if value.module == "builtins" else value.module
            self._out += f"c{module}\n{value.name}\n".encode()
        else:
            # Switch to protocol 4 for this name, since an unpickler looks it up by the last announced protocol.
            self._out += b"\x80\x04"
            self._save(value.module)
            self._save(value.name)
            self._out += b"\x93\x80\x02"
        self._remember(value)

    def _object(self, value: Object) -> None:
        if self._recall(id(value)):
            return
        enclosing = self._outermost
        self._outermost = len(self._path) if enclosing is None else enclosing
        maker, *args = value.args if value.maker.name.endswith(RESULT_OF) else (value.maker, *value.args)
        self._save(maker)
        self._arguments(args)
        if value.kwargs:
            self._save(value.kwargs)
        self._out += b"\x92" if value.kwargs else b"\x81" if value.via_new else b"R"
        self._remember(id(value))
        self._memoised.append(value)  # keeps its id from being reused
        if value.items:
            self._marked(enumerate(value.items), b"e")
        self._pairs(value.pairs)
        self._state(value.state)
        self._outermost = enclosing

    def _tensor(self, tensor: Tensor) -> None:
        form = tensor.form
        if not tensor.dtype.is_in_torch:
            raise UnsupportedError(
                f"'{path_of(*self._path)}' is {tensor.dtype}, a type that safetensors has and torch does not.",
                "write the result as a .safetensors file.",
            )
        requires_grad = form.requires_grad and tensor.dtype.name.startswith(("float", "bfloat", "complex"))
        if form.kind == "array" and tensor.dtype.numpy:
            state = (1, tensor.shape, _numpy_dtype(tensor.dtype.numpy), False, b"".join(tensor.chunks()))
            self._object(
                Object(Global(self._multiarray, "_reconstruct"), (Global("numpy", "ndarray"), (0,), b"b"), state)
            )
        elif form.kind == "storage":
            self._storage(tensor)
        elif form.kind == "parameter":
            name = "_rebuild_parameter_with_state" if form.attributes else "_rebuild_parameter"
            state_args = [dict(form.attributes)] if form.attributes else []
            plain = Tensor(tensor.shape, tensor.data)
            self._call(Global("torch._utils", name), plain, requires_grad, OrderedDict(), *state_args)
        else:
            if form.attributes:
                self._global(Global("torch._tensor", "_rebuild_from_type_v2"))
                self._out += b"("
            self._global(_TENSOR_V2 if tensor.dtype.storage else _TENSOR_V3)
            if form.attributes:
                self._global(Global("torch", "Tensor"))
            self._tensor_arguments(tensor, requires_grad)
            if form.attributes:
                self._save(dict(form.attributes))
                self._out += b"t"
            self._out += b"R"

    def _tensor_arguments(self, tensor: Tensor, requires_grad: bool) -> None:
        self._out += b"("
        self._storage(tensor)
        self._out += b"K\x00"
        for counts in (tensor.shape, dense_strides(tensor.shape)):
            self._out += b"(" + b"".join(map(_integer, counts)) + b"t"
        self._save(requires_grad)
        self._call(_ORDERED_DICT)
        if not tensor.dtype.storage:
            self._global(Global("torch", tensor.dtype.name))
        self._out += b"t"

    def _storage(self, tensor: Tensor) -> None:
        key, _ = self.storages.setdefault(tensor.data, (str(len(self.storages)), tensor))
        if tensor.dtype.storage:
            kind, count = Global("torch", tensor.dtype.storage), tensor.numel
        else:
            kind, count = Global("torch.storage", "UntypedStorage"), tensor.nbytes
        self._arguments(("storage", kind, key, "cpu", count))
        self._out += b"Q"


def _integer(value: int) -> bytes:
    if 0 <= value < 256:
        return b"K" + bytes([value])
    if -(1 << 31) <= value < 1 << 31:
        return b"J" + struct.pack("<i", value)
    raw = value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)
    return b"\x8a" + bytes([len(raw)]) + raw if len(raw) < 256 else b"\x8b" + struct.pack("<I", len(raw)) + raw


def _numpy_dtype(code: str) -> Object:
    return Object(Global("numpy", "dtype"), (code[1:], False, True), (3, code[0], None, None, None, -1, -1, 0))
