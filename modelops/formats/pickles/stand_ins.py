"""The exact list of globals that an ordinary checkpoint may name, and what each is read as."""

import re
from collections import OrderedDict
from dataclasses import replace
from typing import Any

import numpy as np

from modelops.core.dtypes import BY_NUMPY, DTYPES
from modelops.core.inert import Dropped, Global, Object
from modelops.core.tensor import PLAIN, Form, Tensor
from modelops.core.tree import holds_tensor
from modelops.formats.blocks import dense_strides
from modelops.formats.pickles.modules import is_module_state, module_record
from modelops.formats.pickles.read import Interpreter, StandIn, Vocabulary


def _names(module: str, names: str) -> frozenset[str]:
    return frozenset(f"{module}.{name}" for name in names.split())


# What `torch.load(weights_only=True)` accepts too.
WEIGHTS_ONLY = (
    _names("torch", " ".join(DTYPES))
    | _names("torch", "Size device Tensor per_tensor_affine per_channel_affine per_channel_affine_float_qparams")
    | _names("torch", "per_tensor_symmetric per_channel_symmetric")
    | _names("torch._utils", "_rebuild_sparse_tensor _rebuild_qtensor _rebuild_meta_tensor_no_storage")
    | _names("torch._utils", "_rebuild_nested_tensor")
    | _names("torch.serialization", "_get_layout")
    | _names("torch.nn.parameter", "Parameter")
    | _names("collections", "Counter OrderedDict")
    | _names("builtins", "set")
)

_PATHS = "Path PosixPath WindowsPath PurePath PurePosixPath PureWindowsPath"
_INERT = (
    WEIGHTS_ONLY
    | _names("builtins", "dict list tuple int float bool str bytes long unicode slice range xrange")
    | _names("argparse", "Namespace")
    | _names("types", "SimpleNamespace")
    | _names("collections", "defaultdict deque")
    | _names("datetime", "date time datetime timedelta timezone")
    | _names("pathlib", _PATHS)
    | _names("pathlib._local", _PATHS)
    | _names("typing", "Any")
    | _names("torch.torch_version", "TorchVersion")
    | _names("torch.nn.functional", "relu silu")
    | _names("torch._C._nn", "gelu")
    | _names("numpy", "ndarray")
    | _names("easydict", "EasyDict")
    | _names("pytorch_lightning.utilities.parsing", "AttributeDict")
    | _names("lightning.pytorch.utilities.parsing", "AttributeDict")
    | _names("lightning.fabric.utilities.data", "AttributeDict")
    | _names("lightning_fabric.utilities.data", "AttributeDict")
    | _names("omegaconf.dictconfig", "DictConfig")
    | _names("omegaconf.listconfig", "ListConfig")
    | _names("omegaconf.base", "Metadata ContainerMetadata")
    | _names("omegaconf.nodes", "AnyNode StringNode IntegerNode FloatNode BooleanNode BytesNode PathNode")
)


def _tensor(reader: Interpreter, call: Object) -> Any:
    storage, rest = reader.storage(call.args[0]), call.args[4:]
    dtype = storage.dtype
    if call.maker.name == "_rebuild_tensor_v3":
        dtype, rest = DTYPES[rest[2].name], (*rest[:2], *rest[3:])
    if len(rest) > 2 and rest[2]:
        # A conjugated or negated view: its bytes are not its values, so it is passed on whole.
        return reader.inert(call)
    form = Form(requires_grad=True) if rest and rest[0] is True else PLAIN
    offset, shape, strides = call.args[1:4]
    if isinstance(shape, Object):  # torch.Size
        shape = shape.args[0]
    return reader.views.tensor(storage.block, dtype, shape, strides or (), offset, form)


def _attributes(reader: Interpreter, state: Any) -> dict[str, Any] | None:
    attributes = reader.value(state)
    if not isinstance(attributes, dict) or holds_tensor(attributes):
        raise TypeError("a tensor has attributes that modelops cannot keep")
    return {name: value for name, value in attributes.items() if not isinstance(value, Dropped)} or None


def _parameter(reader: Interpreter, call: Object) -> Any:
    tensor = reader.value(call.args[0])
    if not isinstance(tensor, Tensor):
        return tensor if isinstance(tensor, Dropped) else reader.inert(call)
    attributes = _attributes(reader, call.args[3]) if len(call.args) > 3 else None
    return replace(tensor, form=Form("parameter", call.args[1] is True, attributes))


def _tensor_with_attributes(reader: Interpreter, call: Object) -> Any:
    maker, kind, args, state = call.args
    if str(kind) != "torch.Tensor":
        return reader.unknown(str(kind))
    tensor = reader.value(Object(maker, args))
    return replace(tensor, form=replace(tensor.form, attributes=_attributes(reader, state)))


def _ordered_dict(reader: Interpreter, call: Object) -> OrderedDict[Any, Any]:
    given = [part for pair in (call.args[0] if call.args else ()) for part in pair]
    result = OrderedDict(reader.mapping([*given, *call.pairs.values()]))
    for name, value in (reader.value(call.state) or {}).items():
        if not isinstance(name, str) or hasattr(OrderedDict, name) or holds_tensor(value):
            raise ValueError(f"a dict has the attribute {name!r}")
        vars(result)[name] = value
    return result


def _set(reader: Interpreter, call: Object) -> Any:
    members = [reader.key(item) for item in (call.args[0] if call.args else ())]
    return frozenset(members) if call.maker.name == "frozenset" else set(members)


def _encoded(reader: Interpreter, call: Object) -> bytes:
    text, encoding = reader.value(call.args)
    if encoding not in ("latin1", "latin-1"):
        raise ValueError("bytes have an unexpected encoding")
    return bytes(text.encode("latin-1"))


def _bytes(reader: Interpreter, call: Object) -> bytes | bytearray:
    content = reader.block(call.args[0]).content() if call.args else b""
    return bytearray(content) if call.maker.name == "bytearray" else content


def _complex(reader: Interpreter, call: Object) -> complex:
    real, imaginary = call.args
    return complex(float(real), float(imaginary))


def _numpy_dtype(node: Any) -> np.dtype[Any] | None:
    """The dtype, if it is one of plain numbers, text or times. Others can hold objects."""
    if not (isinstance(node, Object) and str(node.maker) == "numpy.dtype"):
        raise TypeError("a NumPy dtype was expected")
    code, order = node.args[0], node.state[1]
    if not re.fullmatch(r"[biufc][0-9]{1,2}|[SU][0-9]{1,6}|[Mm]8", code) or order not in ("<", ">", "|", "="):
        return None
    return np.dtype(f"{order}{code}")


def _dtype(reader: Interpreter, call: Object) -> Any:
    return reader.unknown("numpy.dtype of objects") if _numpy_dtype(call) is None else reader.inert(call)


def _scalar(reader: Interpreter, call: Object) -> Any:
    dtype = _numpy_dtype(call.args[0])
    if dtype is None:
        return reader.unknown("numpy scalar of objects")
    if dtype.kind not in "biufc":
        return reader.inert(call)
    (value,) = np.frombuffer(reader.block(call.args[1]).content(), dtype)
    return value


def _array(reader: Interpreter, call: Object) -> Any:
    if call.maker.name == "_frombuffer":
        content, raw_dtype, shape, order = call.args[:4]
        fortran = order == "F"
    else:
        _, shape, raw_dtype, fortran, content = call.state
    dtype = _numpy_dtype(raw_dtype)
    if dtype is None:
        return reader.unknown("numpy.ndarray of objects")
    if dtype.str not in BY_NUMPY:
        return reader.inert(call)
    block = reader.block(content)
    tensor = reader.views.tensor(block, BY_NUMPY[dtype.str], shape, form=Form("array"))
    if tensor.nbytes != block.size:
        raise ValueError("an array's shape and size disagree")
    if fortran:
        return reader.views.tensor(block, tensor.dtype, shape, dense_strides(shape[::-1])[::-1], form=tensor.form)
    return tensor


def _bare_array(reader: Interpreter, call: Object) -> Any:
    # Called directly, numpy.ndarray would lay any dtype over any bytes.
    return reader.unknown(str(call.maker))


def _old_style_object(reader: Interpreter, call: Object) -> Any:
    maker = call.args[0]
    if not isinstance(maker, Global):
        raise TypeError("a class was expected")
    return reader.value(Object(maker, (), call.state, call.items, call.pairs, via_new=True))


_STAND_INS: dict[str, StandIn] = {
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _tensor,
    "torch._utils._rebuild_parameter": _parameter,
    "torch._utils._rebuild_parameter_with_state": _parameter,
    "torch._tensor._rebuild_from_type_v2": _tensor_with_attributes,
    "collections.OrderedDict": _ordered_dict,
    "builtins.set": _set,
    "builtins.frozenset": _set,
    "builtins.bytes": _bytes,
    "builtins.bytearray": _bytes,
    "builtins.complex": _complex,
    "_codecs.encode": _encoded,
    "copyreg._reconstructor": _old_style_object,
    "numpy.dtype": _dtype,
    "numpy.ndarray": _bare_array,
    **{f"numpy.{core}.multiarray.scalar": _scalar for core in ("core", "_core")},
    **{f"numpy.{core}.multiarray._reconstruct": _array for core in ("core", "_core")},
    **{f"numpy.{core}.numeric._frombuffer": _array for core in ("core", "_core")},
}

_STORAGES = " ".join(filter(None, [*(dtype.storage for dtype in DTYPES.values()), "UntypedStorage"]))
_PLAIN = (
    frozenset().union(*(_names(module, _STORAGES) for module in ("torch", "torch.cuda", "torch.storage")))
    | {name for name in _STAND_INS if name.startswith(("torch._utils.", "builtins.")) or name.endswith("_frombuffer")}
    | {
        "builtins.object",
        "collections.OrderedDict",
        "_codecs.encode",
        "numpy.core.multiarray._reconstruct",
        "numpy._core.multiarray._reconstruct",
    }
)


def _module(call: Object) -> StandIn | None:
    """Only a class can be made through `__new__`. Anything else with a Module's state may be any function's result."""
    return module_record if call.via_new and is_module_state(call.state) else None


ORDINARY = Vocabulary(_STAND_INS, _INERT, _module, _PLAIN)
