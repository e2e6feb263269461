"""A pickle that builds its networks from the classes in the reader's checkout.

It names those classes and holds none of their code. The opcodes are written here because `pickle` could name only
what can be imported, and would want every tensor in memory.
"""

import pickle
import pickletools
import struct
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from modelops.base.text import some
from modelops.checkpoint.inert import Global
from modelops.families.stylegan.converted import Part
from modelops.families.stylegan.extracted import LATE_BUFFERS
from modelops.families.stylegan.plain import literal
from modelops.tensors.dtypes import Chunk
from modelops.tensors.tensor import Tensor

MAX_TENSOR_BYTES = (1 << 32) - 1
"""The longest byte string in pickle protocol 3."""
_MODULE_SLOT = b"\xff"
"""The slot of the unpickler's memo that holds the current module. Keys and shapes use no slots, so it is safe."""


def program(modules: Mapping[str, Iterable[Chunk]], values: Mapping[str, Any]) -> Iterator[Chunk]:
    """The pickle of a dict with the `modules`, each as `module_opcodes` gives it, and then the plain `values`."""
    yield pickle.PROTO + b"\x03" + pickle.EMPTY_DICT + pickle.MARK
    for name, opcodes in modules.items():
        yield _value(name)
        yield from opcodes
    for name, value in values.items():
        yield _value(name) + _value(literal(value, set()))
    yield pickle.SETITEMS + pickle.STOP


def module_opcodes(part: Part, network_class: Global, arguments: Mapping[str, Any]) -> Iterator[Chunk]:
    """Yield the opcodes that build a network with its attributes and tensors, in eval mode and without gradients."""
    kind = _name(network_class.module, network_class.name)
    positional, keywords, attributes = literal((part.init_args, dict(arguments), dict(part.attributes)), set())
    # Only a partial can be given keyword arguments in protocol 3, and only through its state.
    state = _tuple(kind, _value(positional), _value(keywords), _value(None))
    module = _call(_call(_name("functools", "partial"), kind) + state + pickle.BUILD)
    for method in (("eval",), ("requires_grad_", False)):
        module = _call(_call(_name("operator", "methodcaller"), *map(_value, method)), module)
    if attributes:
        module += _value(attributes) + pickle.BUILD  # Module.__setstate__ adds them to its __dict__
    yield module + pickle.BINPUT + _MODULE_SLOT
    for key in LATE_BUFFERS:
        if key in part.state:
            yield from _method_call("register_buffer", [_value(key)], _tensor(part.state[key]))
    if part.state:
        yield from _method_call("load_state_dict", _state_dict(part.state))


def unwritable(part: Part) -> Iterator[str]:
    """Yield the reasons why the pickle could not hold `part` as it is."""
    for key, tensor in part.state.items():
        if not isinstance(tensor, Tensor) or _widened(tensor).dtype.numpy is None:
            yield f"{part.name}'s {key} is not a tensor of a type that NumPy has"
        elif _widened(tensor).nbytes > MAX_TENSOR_BYTES:
            yield f"{part.name}'s {key} is over the 4 GiB that pickle protocol 3 can hold"
    described: set[str] = set()
    literal((part.init_args, dict(part.init_kwargs), dict(part.attributes)), described)
    if described:
        yield f"{part.name}'s settings have values that are not plain: {some(sorted(described))}"


def written_size(part: Part) -> int:
    """Return how many bytes the part's tensors take in the pickle."""
    return sum(_widened(tensor).nbytes for tensor in part.state.values())


def _widened(tensor: Tensor) -> Tensor:
    """Widen a half-precision tensor to float32, the type in which NVIDIA's networks keep their weights."""
    is_half = tensor.dtype.name in ("float16", "bfloat16")
    return tensor.map_elements(lambda values: values, "float32") if is_half else tensor


def _method_call(method: str, *arguments: Iterable[Chunk]) -> Iterator[Chunk]:
    """Calls a method of the module in the memo, and discards the result."""
    yield _name("operator", "methodcaller") + pickle.MARK + _value(method)
    for argument in arguments:
        yield from argument
    yield _call(pickle.TUPLE + pickle.REDUCE, pickle.BINGET + _MODULE_SLOT) + pickle.POP


def _state_dict(state: Mapping[str, Tensor]) -> Iterator[Chunk]:
    yield pickle.EMPTY_DICT
    for key, tensor in state.items():
        yield _value(key)
        yield from _tensor(tensor)
        yield pickle.SETITEM


def _tensor(tensor: Tensor) -> Iterator[Chunk]:
    """Yield the opcodes for `torch.tensor(numpy.ndarray(shape, dtype, bytes))`, which old and new releases accept."""
    tensor = _widened(tensor)
    yield _name("torch", "tensor") + _name("numpy", "ndarray") + _value(tensor.shape) + _value(tensor.dtype.numpy)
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
