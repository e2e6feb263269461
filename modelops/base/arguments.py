"""Checking the types of the arguments that callers give to the public functions."""

import inspect
from collections.abc import Callable
from functools import cache, wraps
from typing import Any, ParamSpec, TypeVar

from pydantic import ConfigDict, ValidationError, validate_call

from modelops.base.errors import InputError

P = ParamSpec("P")
R = TypeVar("R")

_STRICT = ConfigDict(strict=True, arbitrary_types_allowed=True)
_WORDS = {"string_type": "text", "bool_type": "True or False", "callable_type": "a function"}


def checked_arguments(function: Callable[P, R]) -> Callable[P, R]:
    """Make `function` raise `InputError` for an argument that its type annotation does not allow.

    It gets the arguments as they were given: pydantic would turn one path into an iterator over its letters.
    """
    signature = inspect.signature(function)

    @cache
    def validator() -> Callable[..., Any]:
        return validate_call(config=_STRICT)(wraps(function)(lambda **arguments: None))

    @wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> R:
        arguments = signature.bind(*args, **kwargs).arguments
        try:
            validator()(**arguments)
        except ValidationError as error:
            name = str(error.errors()[0]["loc"][0])
            faults = [fault for fault in error.errors() if fault["loc"][0] == name]
            kinds = [_WORDS.get(fault["type"], fault["msg"].removeprefix("Input should be ")) for fault in faults]
            kinds += ["None"] if signature.parameters[name].default is None else []
            wanted = " or ".join(dict.fromkeys(kinds))
            raise InputError(
                f"{function.__name__}(): `{name}` must be {wanted}, not {arguments[name]!r:.80}."
            ) from None
        return function(*args, **kwargs)

    return checked
