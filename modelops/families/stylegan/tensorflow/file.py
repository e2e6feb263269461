"""A TensorFlow pickle as a tree: the layout `stylegan:tf`.

    G, D, Gs    each network's variables, nested by scope, so that a path is TensorFlow's full name
    networks    for each: version, name, build_func_name, static_kwargs, and the same again for its components

Imported versions are verified against this tree's digest, so it must not change.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from modelops.base.errors import InputError
from modelops.checkpoint.checkpoint import Checkpoint
from modelops.checkpoint.inert import Dropped, Object
from modelops.checkpoint.tree import leaves
from modelops.families.stylegan.plain import literal
from modelops.formats.pickles.read import Interpreter
from modelops.tensors.tensor import PLAIN, Tensor

NAMES = ("G", "D", "Gs")
HEADERS = "networks"
_MAX_SCOPES = 8
_MAX_KEY_LENGTH = 100
"""The longest key of a component. It is limited because it is repeated in the name of each of its variables."""


@dataclass(frozen=True, eq=False, repr=False)
class Network:
    header: dict[str, Any]
    variables: dict[str, Tensor | Dropped]
    """The variables by full name, including those of the components."""

    def __repr__(self) -> str:
        return "a TensorFlow network"


def read_network(reader: Interpreter, call: Object) -> Network:
    """The stand-in for `dnnlib.tflib.network.Network`."""
    reader.value(call.args)
    state = reader.value(call.state)
    header = {name: literal(state[name], set()) for name in ("version", "name", "build_func_name", "static_kwargs")}
    header["components"] = {}
    named = [(name, _as_tensor(value)) for name, value in state["variables"]]
    for key, component in state.get("components", {}).items():
        if not isinstance(component, Network) or not isinstance(key, str) or len(key) > _MAX_KEY_LENGTH:
            raise TypeError("a component is not a named network")
        header["components"][key] = component.header
        named += [(f"{key}/{name}", tensor) for name, tensor in component.variables.items()]
    if not all(isinstance(name, str) for name, _ in named) or len(dict(named)) < len(named):
        raise ValueError("each variable needs a name of its own")
    return Network(header, dict(named))


def tf_checkpoint(top: Any, file: str) -> Checkpoint:
    networks = list(top) if isinstance(top, list | tuple) else [top]
    if not all(isinstance(network, Network) for network in networks) or not networks:
        raise InputError(
            f"{file} holds TensorFlow networks, but not as the tuple (G, D, Gs).",
            "use a network-snapshot or network-final pickle, as the training script wrote it.",
        )
    # Any other count is read too, so that converting it can list that reason along with the rest.
    names = NAMES if len(networks) == 3 else [f"network{index}" for index in range(len(networks))]
    by_name = dict(zip(names, networks, strict=True))
    tree = {name: _nested(network.variables) for name, network in by_name.items()}
    return Checkpoint({**tree, HEADERS: {name: network.header for name, network in by_name.items()}})


def is_tf(checkpoint: Checkpoint) -> bool:
    headers = checkpoint.get(HEADERS)
    return (
        isinstance(headers, Mapping)
        and bool(headers)
        and all(isinstance(header, Mapping) and "build_func_name" in header for header in headers.values())
    )


def variables_of(checkpoint: Checkpoint, name: str) -> dict[str, Any]:
    """A network's variables by full name."""
    return {path: leaf for path, leaf in leaves(checkpoint.get(name, {})) if leaf != {}}


def _as_tensor(value: Any) -> Tensor | Dropped:
    if isinstance(value, np.generic):
        return Tensor.from_numpy(np.asarray(value))
    if not isinstance(value, Tensor | Dropped):
        raise TypeError("a variable is not an array of numbers")
    return replace(value, form=PLAIN) if isinstance(value, Tensor) else value


def _nested(variables: Mapping[str, Any]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for name, tensor in variables.items():
        *scopes, leaf = _parts(name, variables)
        branch = tree
        for scope in scopes:
            branch = branch.setdefault(scope, {})
        branch[leaf] = tensor
    return tree


def _parts(name: str, variables: Mapping[str, Any]) -> Iterator[str]:
    """Split a variable's name into its scopes and the rest. Splitting stops at a scope that is itself a variable."""
    parts = name.split("/", _MAX_SCOPES)
    for index, part in enumerate(parts):
        if "/".join(parts[: index + 1]) in variables:
            yield "/".join(parts[index:])
            return
        yield part
