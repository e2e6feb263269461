"""Stand-ins for NumPy's dtypes, scalars and arrays. An array of a type that torch has too is read as a tensor."""

import re
from typing import Any

import numpy as np

from modelops.checkpoint.inert import Dropped, Global, Object
from modelops.checkpoint.reading import NUMPY_1_CORE
from modelops.formats.pickles.parse import Mentions
from modelops.formats.pickles.read import Interpreter, StandIn
from modelops.formats.pickles.signatures import arguments, sequence
from modelops.tensors.dtypes import BY_NUMPY, DType
from modelops.tensors.strides import dense_strides
from modelops.tensors.tensor import Form, Tensor

_CORES = (NUMPY_1_CORE, "numpy._core")
_DTYPE = Global("numpy", "dtype")
_NDARRAY = Global("numpy", "ndarray")
_NUMBERS = re.compile(r"[biufc][0-9]{1,2}")
_WITHOUT_OBJECTS = re.compile(r"[biufc][0-9]{1,2}|[SUV][0-9]{1,9}|[Mm]8")
_ARRAY = Form("array")


def numpy_core(mentions: Mentions) -> str:
    """The name under which this file knows NumPy's core package."""
    packages = (named.module.rpartition(".")[0] for named in mentions.globals)
    return next((package for package in packages if package in _CORES), NUMPY_1_CORE)


def _is_carried(reader: Interpreter, node: Any) -> bool:
    """Whether values of this dtype can be read: it holds no Python objects, or the user chose to keep such dtypes."""
    if isinstance(node, Object) and node.maker != _DTYPE:
        return not isinstance(reader.value(node), Dropped)
    if not isinstance(node, Object):
        raise TypeError("a NumPy dtype was expected")
    return _is_plain(reader, node) or reader.unknowns.keep(str(_DTYPE))


def _is_plain(reader: Interpreter, call: Object) -> bool:
    code, _, _ = arguments(call, 1, 2, state=True)
    if not _WITHOUT_OBJECTS.fullmatch(code):
        return False
    subarray, _, fields = sequence(call.state)[2:5]
    if subarray is None and fields is None:
        return True
    parts = [reader.value(subarray)] if subarray else reader.value(fields).values()
    return not any(isinstance(part[0], Dropped) for part in parts)


def _number_type(reader: Interpreter, call: Object) -> np.dtype[Any] | None:
    """Return the dtype that `call` builds, or None unless it is a plain number type with no fields or metadata."""
    if call.maker != _DTYPE or not _NUMBERS.fullmatch(code := call.args[0]):
        return None
    _, order, subarray, names, fields, _, _, _, *metadata = call.state
    if order not in ("<", ">", "|", "="):
        raise ValueError(f"a NumPy dtype has the byte order {order!r}")
    if subarray or names or fields or any(metadata):
        return None
    return np.dtype(f"{order}{code}")


def _tensor_type(reader: Interpreter, call: Object) -> DType | None:
    dtype = _number_type(reader, call)
    return None if dtype is None else BY_NUMPY.get(dtype.str)


def _dtype(reader: Interpreter, call: Object) -> Any:
    return reader.inert(call) if _is_carried(reader, call) else reader.unknown("numpy.dtype of objects")


def _scalar(reader: Interpreter, call: Object) -> Any:
    raw_dtype, content = arguments(call, 2)
    if not _is_carried(reader, raw_dtype):
        return reader.unknown("numpy scalar of objects")
    if (dtype := _number_type(reader, raw_dtype)) is None:
        return reader.inert(call)
    (value,) = np.frombuffer(reader.block(content).content(), dtype)
    return value


def _reconstructed(reader: Interpreter, call: Object) -> Any:
    """Read an array pickled with protocol 4 or lower. The real shape and dtype are in its state, not its arguments."""
    kind, _, _ = arguments(call, 3, state=True)
    version, shape, raw_dtype, fortran, content = sequence(call.state)
    if version != 1 or fortran not in (False, True):
        raise ValueError("an array's state has an unknown form")
    if not _is_carried(reader, raw_dtype):
        return reader.unknown("numpy.ndarray of objects")
    is_subclass = kind != _NDARRAY and not isinstance(reader.value(kind, "__class__"), Dropped)
    if is_subclass or (dtype := _tensor_type(reader, raw_dtype)) is None:
        return reader.inert(call, (kind if is_subclass else _NDARRAY, *reader.value(call.args[1:])))
    return _fortran_array(reader, content, dtype, shape) if fortran else _array(reader, content, dtype, shape)


def _from_buffer(reader: Interpreter, call: Object) -> Any:
    """Read an array pickled with protocol 5. With the order `K`, `shape` is the buffer's, and `axes` permutes it."""
    content, raw_dtype, shape, order, axes = arguments(call, 4, 1)
    if not _is_carried(reader, raw_dtype):
        return reader.unknown("numpy.ndarray of objects")
    if (dtype := _tensor_type(reader, raw_dtype)) is None:
        return reader.inert(call)
    if axes is None and order in ("C", "F"):
        return (_array if order == "C" else _fortran_array)(reader, content, dtype, shape)
    if order != "K" or sorted(sequence(axes)) != list(range(len(shape))):
        raise ValueError("an array has an unknown order of axes")
    return _array(reader, content, dtype, shape, axes)


def _fortran_array(reader: Interpreter, content: Any, dtype: DType, shape: Any) -> Tensor:
    return _array(reader, content, dtype, shape[::-1], range(len(shape))[::-1])


def _array(reader: Interpreter, content: Any, dtype: DType, shape: Any, axes: Any = None) -> Tensor:
    """The C-order array of `shape` in `content`, transposed to `axes`."""
    block = reader.block(content)
    stored = reader.views.tensor(block, dtype, shape, form=_ARRAY)
    if stored.nbytes != block.size:
        raise ValueError("an array's shape and size disagree")
    if axes is None:
        return stored
    lengths, strides = ([counts[axis] for axis in axes] for counts in (stored.shape, dense_strides(stored.shape)))
    return reader.views.tensor(block, dtype, lengths, strides, form=_ARRAY)


def _bare_array(reader: Interpreter, call: Object) -> Any:
    # A direct call of numpy.ndarray could interpret any bytes as any dtype, so it is treated as unknown.
    return reader.kept_or_unknown(call)


NUMPY_STAND_INS: dict[str, StandIn] = {
    str(_DTYPE): _dtype,
    str(_NDARRAY): _bare_array,
    **{f"{core}.multiarray.scalar": _scalar for core in _CORES},
    **{f"{core}.multiarray._reconstruct": _reconstructed for core in _CORES},
    **{f"{core}.numeric._frombuffer": _from_buffer for core in _CORES},
}
