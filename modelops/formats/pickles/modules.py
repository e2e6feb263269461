"""Pickled `torch.nn.Module`s, read as inert records. Their classes are never imported."""

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from modelops.checkpoint.inert import Dropped, Kept, Object
from modelops.formats.pickles.names import RESULT_OF
from modelops.formats.pickles.parse import Pairs
from modelops.formats.pickles.read import Interpreter
from modelops.tensors.tensor import PLAIN, Tensor


@dataclass(frozen=True, eq=False)
class Module:
    class_name: str
    attributes: Mapping[str, Any]
    """The module's `__dict__`. Each entry of `_modules` is a `Module` or None."""
    record: Kept | None = None
    """The inert call that would rebuild the module, or None if it cannot be written back."""

    @property
    def children(self) -> dict[str, "Module"]:
        return {name: child for name, child in self.attributes["_modules"].items() if isinstance(child, Module)}

    def state_dict(self) -> OrderedDict[str, Any]:
        """What the real module's `state_dict()` gives, unless its class overrides that."""
        hidden = self.attributes.get("_non_persistent_buffers_set", ())
        own = {**self.attributes["_parameters"], **self.attributes["_buffers"]}
        state = OrderedDict(
            (name, replace(tensor, form=PLAIN) if isinstance(tensor, Tensor) else tensor)
            for name, tensor in own.items()
            if tensor is not None and name not in hidden
        )
        for prefix, child in self.attributes["_modules"].items():
            if isinstance(child, Module):
                state.update((f"{prefix}.{name}", tensor) for name, tensor in child.state_dict().items())
            elif isinstance(child, Dropped | Kept):
                state[prefix] = child
        return state


def is_module_state(raw_state: Any) -> bool:
    if not isinstance(raw_state, Pairs):
        return False
    return {"_parameters", "_buffers", "_modules"} <= {key for key in raw_state[::2] if isinstance(key, str)}


def read_module(reader: Interpreter, class_name: str, raw_state: Any) -> Module:
    attributes = reader.value(raw_state)
    if not all(isinstance(attributes[name], dict) for name in ("_parameters", "_buffers", "_modules")):
        raise TypeError(f"{class_name} does not have a Module's state")
    if not isinstance(attributes.get("_non_persistent_buffers_set", ()), set | frozenset | list | tuple):
        raise TypeError(f"{class_name} has no proper list of non-persistent buffers")
    reader.has_modules = True
    return Module(class_name, attributes)


def module_record(reader: Interpreter, call: Object) -> Module:
    module = read_module(reader, str(call.maker), call.state)
    if RESULT_OF in call.maker.name:  # its class is built by a call, as cloudpickle's are
        return module
    record = reader.inert(replace(call, state=None), kind=Kept)
    record.state = module.attributes
    return replace(module, record=record)


def contents_of(value: Any) -> Iterator[Any]:
    """Yield `value` and everything inside it, including inside Modules. A shared value is yielded once."""
    pending, visited = [value], set()
    while pending:
        if id(item := pending.pop()) in visited:
            continue
        visited.add(id(item))
        yield item
        if isinstance(item, Module):
            pending.append(item.record or item.attributes)
        elif isinstance(item, Object):
            pending += item.parts().values()
        elif isinstance(item, dict | list | tuple):
            pending += item.values() if isinstance(item, dict) else item
