"""Building a network from the caller's own class, with the stored arguments, attributes and weights."""

import copy
import inspect
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch

from modelops.base.errors import CannotRunError, InputError, listed
from modelops.base.text import short_text, some
from modelops.checkpoint.tree import map_tensors
from modelops.families.stylegan.converted import Part
from modelops.families.stylegan.extracted import LATE_BUFFERS, has_recorded_arguments, lost_attributes
from modelops.families.stylegan.plain import plain
from modelops.tensors.tensor import Tensor

_ABSENT = object()
_CALLER = 5
"""The stack level, seen from `build_as`, of the code that called `modelops.load_network`."""


def build_as(part: Part, network_class: Callable[..., Any]) -> torch.nn.Module:
    """`network_class` built as `part` was, with exactly its tensors, in eval mode and without gradients."""
    misfit = f"{getattr(network_class, '__name__', 'network_class')} does not fit {part.name} ({part.kind})"
    arguments, attributes = _arguments_and_attributes(part, network_class)
    try:
        network = network_class(*_for_torch(part.init_args), **_for_torch(arguments))
    except Exception as error:
        given = [*map(short_text, part.init_args), *(f"{key}={short_text(item)}" for key, item in arguments.items())]
        raise CannotRunError(
            f"{misfit}: building it with ({', '.join(given)}) raised {type(error).__name__}: {error}"
        ) from error
    if not isinstance(network, torch.nn.Module):
        raise InputError(f"network_class must give a torch.nn.Module, and it gave {type(network).__name__}.")

    state = _for_torch(part.state)
    for key in LATE_BUFFERS:
        if key in state and not hasattr(network, key):
            network.register_buffer(key, state[key].clone())
    if problems := [*_set_attributes(network, _for_torch(attributes)), *_load(network, state)]:
        raise CannotRunError(listed(misfit, problems))
    for text in lost_attributes(part):
        warnings.warn(text, stacklevel=_CALLER)
    network.eval()
    network.requires_grad_(False)
    return network


def _arguments_and_attributes(
    part: Part, network_class: Callable[..., Any]
) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
    """Return the constructor's arguments, and the attributes to set afterwards.

    If the pickled class recorded no arguments, the constructor gets the stored attributes that match its parameters.
    """
    if has_recorded_arguments(part):
        return part.init_kwargs, part.attributes
    parameters = inspect.signature(network_class).parameters.values()
    named = {item.name: item for item in parameters if item.kind not in (item.VAR_POSITIONAL, item.VAR_KEYWORD)}
    takes_anything = bool(parameters) and not named
    arguments = {name: value for name, value in part.init_kwargs.items() if takes_anything or name in named}
    if guessed := [name for name, item in named.items() if name not in arguments and item.default is not item.empty]:
        warnings.warn(
            f"{part.name} recorded no constructor arguments, so these take their defaults: {some(guessed, 20)}.",
            stacklevel=_CALLER + 1,
        )
    return arguments, part.attributes or part.init_kwargs


def _for_torch(tree: Any) -> Any:
    """Return a deep copy of `tree` with torch tensors instead of lazy ones, which the caller's code may change."""
    if isinstance(tree, Mapping):
        return {key: _for_torch(value) for key, value in tree.items()}
    if isinstance(tree, Tensor):
        return torch.from_numpy(tree.numpy())
    return copy.deepcopy(map_tensors(tree, lambda _, tensor: _for_torch(tensor)))


def _set_attributes(network: torch.nn.Module, attributes: Mapping[str, Any]) -> list[str]:
    """Set each attribute that differs from its stored value. Returns a problem for each that cannot be set."""
    problems = []
    for name, value in attributes.items():
        current = getattr(network, name, _ABSENT)
        if callable(current) or isinstance(current, torch.Tensor):
            problems.append(
                f"the attribute {name} is {short_text(value)}, but the class has a {type(current).__name__}"
            )
        elif current is _ABSENT or not _is_stored_as(current, value):
            # A class may read its dict through a subclass of its own, such as NVIDIA's EasyDict.
            if isinstance(current, dict) and isinstance(value, dict):
                value = _refilled(current, value)
            try:
                setattr(network, name, value)
            except (AttributeError, TypeError) as error:
                problems.append(f"the attribute {name} cannot be set to {short_text(value)}: {error}")
    return problems


def _is_stored_as(current: Any, stored: Any) -> bool:
    described: set[str] = set()
    return bool(plain(current, described) == stored) and not described


def _refilled(current: dict[Any, Any], entries: Mapping[Any, Any]) -> dict[Any, Any]:
    refilled = copy.copy(current)  # it may be a default argument, which every instance shares
    refilled.clear()
    refilled.update(entries)
    return refilled


def _load(network: torch.nn.Module, state: Mapping[str, Any]) -> list[str]:
    """Load strictly, and return what went wrong."""
    try:
        network.load_state_dict(state, strict=True)
    except RuntimeError as error:
        return [" ".join(str(error).split())]
    # torch is silent when it gives tied tensors two values in turn, or rounds fractions to integers.
    held = network.state_dict()
    return [
        f"{key} does not keep its stored values: the class ties it to another tensor, or holds it as another type"
        for key, value in state.items()
        if isinstance(value, torch.Tensor) and not _holds(held[key], value)
    ]


def _holds(held: torch.Tensor, stored: torch.Tensor) -> bool:
    if held.is_meta:
        return False
    held = held.cpu()
    if held.is_floating_point() and stored.is_floating_point():  # the class chooses its precision
        return torch.allclose(held, stored.to(held.dtype), rtol=0, atol=0, equal_nan=True)
    return torch.equal(held.to(stored.dtype), stored)
