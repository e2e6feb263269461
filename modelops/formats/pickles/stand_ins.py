"""The exact list of globals that an ordinary checkpoint may name, and what each is read as."""

from collections import OrderedDict
from dataclasses import replace
from types import NoneType
from typing import Any

from modelops.checkpoint.inert import Global, Kept, Object
from modelops.formats.pickles.modules import is_module_state, module_record
from modelops.formats.pickles.numpy_values import NUMPY_STAND_INS
from modelops.formats.pickles.parse import Pairs
from modelops.formats.pickles.read import Interpreter, StandIn, Vocabulary
from modelops.formats.pickles.signatures import arguments, sequence
from modelops.formats.pickles.torch_values import TORCH_STAND_INS, attributes_of
from modelops.tensors.dtypes import DTYPES


def _names(module: str, names: str) -> frozenset[str]:
    return frozenset(f"{module}.{name}" for name in names.split())


# The globals that `torch.load(weights_only=True)` also accepts.
WEIGHTS_ONLY = (
    _names("torch", " ".join(name for name, dtype in DTYPES.items() if dtype.is_in_torch))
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


def _ordered_dict(reader: Interpreter, call: Object) -> OrderedDict[Any, Any]:
    (pairs,) = arguments(call, 0, 1, state=True, pairs=True)
    given = [part for key, value in map(sequence, sequence(pairs) if call.args else ()) for part in (key, value)]
    result = OrderedDict(reader.mapping([*given, *call.pairs.values()]))
    for name, value in attributes_of(reader, call.state).items():
        if hasattr(OrderedDict, name):
            raise ValueError(f"a dict has the attribute {name!r}")
        vars(result)[name] = value
    return result


def _set(reader: Interpreter, call: Object) -> Any:
    (items,) = arguments(call, 0, 1)
    members = [reader.key(item) for item in (sequence(items) if call.args else ())]
    return frozenset(members) if call.maker.name == "frozenset" else set(members)


def _encoded(reader: Interpreter, call: Object) -> bytes:
    text, encoding = reader.value(arguments(call, 2))
    if encoding not in ("latin1", "latin-1"):
        raise ValueError("bytes have an unexpected encoding")
    return bytes(text.encode("latin-1"))


def _bytes(reader: Interpreter, call: Object) -> bytes | bytearray:
    given, _ = arguments(call, 0, 2)
    if len(call.args) == 2:  # as Python 2 wrote a bytearray
        content = _encoded(reader, call)
    elif type(given) is list:
        content = bytes(reader.value(given))
    else:
        content = reader.block(given).content() if call.args else b""
    return bytearray(content) if call.maker.name == "bytearray" else content


def _complex(reader: Interpreter, call: Object) -> complex:
    real, imaginary = arguments(call, 2)
    return complex(float(real), float(imaginary))


def _reconstructed(reader: Interpreter, call: Object) -> Any:
    """Read an object pickled with protocol 0 or 1.

    The arguments are its class, the built-in class that it extends, and its value as that built-in.
    """
    kind, base, content = call.args
    if not (isinstance(kind, Global) and isinstance(base, Global)) or call.kwargs or call.via_new:
        raise TypeError(f"{call.maker} is not given two classes and a value")
    known = reader.vocabulary
    modern = replace(call, maker=kind, args=(), via_new=True)
    is_known = str(kind) in known.inert or str(kind) in known.stand_ins or known.other(modern)
    if not (is_known or reader.unknowns.keep(str(kind))):
        return reader.leave_unread(call, str(kind))
    if is_known and (str(base), type(content)) in (("builtins.object", NoneType), ("builtins.dict", Pairs)):
        # The call is edited in place, because the object's own state may refer to this node.
        call.maker, call.args, call.via_new = kind, (), True
        call.pairs = dict(enumerate([*(content or ()), *call.pairs.values()]))
        return reader.call(call)
    if is_known or str(base) not in _BASES:
        raise ValueError(f"{kind} is not known to extend {base}")
    return reader.inert(call, (kind, base, reader.value(content)), Kept)


_BASES = _names("builtins", "object dict list tuple set frozenset int long float complex str unicode bytes")
_STAND_INS: dict[str, StandIn] = {
    **TORCH_STAND_INS,
    **NUMPY_STAND_INS,
    "collections.OrderedDict": _ordered_dict,
    "builtins.set": _set,
    "builtins.frozenset": _set,
    "builtins.bytes": _bytes,
    "builtins.bytearray": _bytes,
    "builtins.complex": _complex,
    "_codecs.encode": _encoded,
    "copyreg._reconstructor": _reconstructed,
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
    """Return the stand-in for a call that builds a Module, or None.

    The call must go through `__new__`, which only a class has. Any other call with a Module's state could be to an
    arbitrary function.
    """
    return module_record if call.via_new and is_module_state(call.state) else None


ORDINARY = Vocabulary(_STAND_INS, _INERT, _module, _PLAIN)
