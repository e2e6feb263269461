"""Pickled `torch.nn.Module`s, read as inert records. Their classes are never imported or written back."""

from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from modelops.core.inert import Dropped, Object
from modelops.core.tensor import PLAIN, Tensor
from modelops.core.tree import replace_values
from modelops.formats.pickles.parse import Pairs
from modelops.formats.pickles.read import Interpreter, is_stored_as_code


@dataclass(frozen=True, eq=False)
class Module:
    class_name: str
    attributes: Mapping[str, Any]
    """Its `__dict__`. Each entry of `_modules` is a `Module` or None."""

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
            elif isinstance(child, Dropped):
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
    return read_module(reader, str(call.maker), call.state)


def with_modules_as_weights(tree: Any) -> tuple[Any, list[str]]:
    """The tree with each module's state dict in its place, and the names of their classes."""
    classes = []

    def flatten(value: Any) -> Any:
        if isinstance(value, Module):
            classes.append("a class stored as code" if is_stored_as_code(value.class_name) else value.class_name)
            return value.state_dict()
        return value

    return replace_values(tree, flatten), classes
