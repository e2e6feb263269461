"""Stand-ins for the functions by which torch rebuilds tensors and parameters."""

from dataclasses import replace
from typing import Any

from modelops.checkpoint.inert import Dropped, Global, Object
from modelops.checkpoint.tree import holds_tensor
from modelops.formats.pickles.read import Interpreter, StandIn
from modelops.formats.pickles.signatures import arguments
from modelops.tensors.dtypes import DTYPES, DType
from modelops.tensors.tensor import PLAIN, Form, Tensor

_ORDERED_DICT = Global("collections", "OrderedDict")


def _tensor(reader: Interpreter, call: Object) -> Any:
    raw_dtype, requires_grad, hooks, metadata = None, False, None, None
    if call.maker.name == "_rebuild_tensor":
        raw_storage, offset, shape, strides = arguments(call, 4)
    elif call.maker.name == "_rebuild_tensor_v2":
        raw_storage, offset, shape, strides, requires_grad, hooks, metadata = arguments(call, 6, 1)
    else:
        raw_storage, offset, shape, strides, requires_grad, hooks, raw_dtype, metadata = arguments(call, 7, 1)
    storage = reader.storage(raw_storage)
    dtype = _dtype(raw_dtype) if call.maker.name == "_rebuild_tensor_v3" else storage.dtype
    if metadata:
        # A conjugated or negated view: its bytes are not its values, so it is passed on whole.
        return reader.inert(call)
    _require_no_hooks(reader, hooks)
    if isinstance(shape, Object) and str(shape.maker) == "torch.Size":
        (shape,) = shape.args
    return reader.views.tensor(storage.block, dtype, shape, strides or (), offset, _plain_form(requires_grad))


def _device_tensor(reader: Interpreter, call: Object) -> Any:
    """Read a tensor from a device without storages, such as XLA. torch saves those as a copy on the CPU."""
    raw_values, raw_dtype, device, requires_grad = arguments(call, 4)
    values, dtype = reader.value(raw_values), _dtype(raw_dtype)
    if isinstance(values, Dropped):
        return values
    if not isinstance(values, Tensor) or not isinstance(device, str):
        raise TypeError(f"{call.maker} is given something other than plain values and a device")
    if (values.dtype.name, dtype.name) == ("float32", "bfloat16"):  # widened, since NumPy has no bfloat16
        values = values.map_elements(lambda block: block, dtype)
    if values.dtype != dtype:
        raise ValueError(f"{values.dtype} values are to become a {dtype} tensor")
    return replace(values, form=_plain_form(requires_grad))


def _parameter(reader: Interpreter, call: Object) -> Any:
    count = 4 if call.maker.name == "_rebuild_parameter_with_state" else 3
    raw_tensor, requires_grad, hooks, *state = arguments(call, count)
    tensor = reader.value(raw_tensor)
    if not isinstance(tensor, Tensor):
        return tensor if isinstance(tensor, Dropped) else reader.inert(call)
    _require_no_hooks(reader, hooks)
    attributes = _tensor_attributes(reader, *state) if state else None
    return replace(tensor, form=Form("parameter", _plain_form(requires_grad).requires_grad, attributes))


def _tensor_of_type(reader: Interpreter, call: Object) -> Any:
    """Read a tensor that has attributes, or is an instance of a subclass."""
    maker, raw_kind, args, state = arguments(call, 4)
    if not (isinstance(maker, Global) and isinstance(raw_kind, Global) and type(args) is tuple):
        raise TypeError(f"{call.maker} is not given a function, a class and arguments")
    if isinstance(kind := reader.value(raw_kind), Dropped):
        return kind
    if not str(maker).startswith("torch._utils._rebuild"):
        raise ValueError(f"{maker} is not known to rebuild a tensor")
    if isinstance(tensor := reader.value(Object(maker, args)), Dropped):
        return tensor
    if isinstance(tensor, Tensor) and str(kind) == "torch.Tensor":
        return replace(tensor, form=replace(tensor.form, attributes=_tensor_attributes(reader, state)))
    return reader.inert(call, (maker, kind, reader.value(args), reader.value(state)))


def attributes_of(reader: Interpreter, state: Any) -> dict[str, Any]:
    """Read the attributes of a tensor or a dict.

    Attributes have no paths, so a tensor among them could not be checked and is treated as unknown.
    """
    attributes = {} if state is None else reader.value(state)
    if not isinstance(attributes, dict) or not all(isinstance(name, str) for name in attributes):
        raise TypeError("its attributes are not a dict of names")
    return {
        name: reader.unknown("a tensor as an attribute", name) if holds_tensor(value) else value
        for name, value in attributes.items()
    }


def _tensor_attributes(reader: Interpreter, state: Any) -> dict[str, Any] | None:
    attributes = attributes_of(reader, state)
    return {name: value for name, value in attributes.items() if not isinstance(value, Dropped)} or None


def _dtype(node: Any) -> DType:
    if not (isinstance(node, Global) and node.module == "torch" and node.name in DTYPES):
        raise ValueError(f"{node} is not a known tensor type")
    return DTYPES[node.name]


def _plain_form(requires_grad: Any) -> Form:
    if requires_grad not in (False, True):
        raise TypeError("requires_grad is neither true nor false")
    return Form(requires_grad=True) if requires_grad else PLAIN


def _require_no_hooks(reader: Interpreter, node: Any) -> None:
    if node is None or (isinstance(node, Object) and node.maker == _ORDERED_DICT and not (node.args or node.pairs)):
        return
    hooks = reader.value(node, "_backward_hooks")
    if not isinstance(hooks, dict) or not all(isinstance(hook, Dropped) for hook in hooks.values()):
        raise ValueError("a tensor has backward hooks")


TORCH_STAND_INS: dict[str, StandIn] = {
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _tensor,
    "torch._utils._rebuild_xla_tensor": _device_tensor,
    "torch._utils._rebuild_device_tensor_from_numpy": _device_tensor,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": _device_tensor,
    "torch._utils._rebuild_parameter": _parameter,
    "torch._utils._rebuild_parameter_with_state": _parameter,
    "torch._tensor._rebuild_from_type_v2": _tensor_of_type,
}
