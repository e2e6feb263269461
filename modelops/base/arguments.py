"""Checking the types of the arguments that callers give to the public functions."""

import collections.abc
import inspect
import numbers
import os
import typing
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import wraps
from types import NoneType, UnionType
from typing import Any, ParamSpec, TypeVar, get_args, get_origin

from modelops.base.errors import InputError

P = ParamSpec("P")
R = TypeVar("R")

_WORDS: dict[Any, str] = {
    str: "text",
    int: "a whole number",
    float: "a number",
    bool: "True or False",
    NoneType: "None",
    os.PathLike: "a path",
    Mapping: "a dict",
    collections.abc.Callable: "a function",
}


def checked_arguments(function: Callable[P, R]) -> Callable[P, R]:
    """Make `function` raise `InputError` for an argument that its type annotation does not allow.

    The check is lenient: a path is accepted as text, 1 as True, and any iterable as a list.
    """
    signature = inspect.signature(function)

    @wraps(function)
    def checked(*args: P.args, **kwargs: P.kwargs) -> R:
        hints = typing.get_type_hints(function)
        bound = signature.bind(*args, **kwargs)
        for name, value in bound.arguments.items():
            options = _options(hints[name])
            if isinstance(value, os.PathLike) and str in options and os.PathLike not in map(_kind, options):
                bound.arguments[name] = os.fspath(value)
            elif not _allows(hints[name], value):
                raise InputError(f"{function.__name__}(): `{name}` must be {_words(hints[name])}, not {value!r:.80}.")
        return function(*bound.args, **bound.kwargs)

    return checked


def _options(hint: Any) -> tuple[Any, ...]:
    return get_args(hint) if get_origin(hint) in (typing.Union, UnionType) else (hint,)


def _kind(hint: Any) -> Any:
    return get_origin(hint) or hint


def _allows(hint: Any, value: Any) -> bool:
    return any(_is_one(option, value) for option in _options(hint))


def _is_one(hint: Any, value: Any) -> bool:
    kind = _kind(hint)
    if kind is Any:
        return True
    if kind is typing.Literal:
        return isinstance(value, str)  # the function's own message lists the choices
    if kind is bool:
        return not isinstance(value, str | bytes)  # "false" would count as true
    if kind in (int, float):
        return isinstance(value, numbers.Real)
    if kind is Mapping:
        return isinstance(value, Mapping) and all(_allows(get_args(hint)[0], key) for key in value)
    if kind is not str and issubclass(kind, Iterable):
        items = [value] if isinstance(value, str | os.PathLike) else value
        is_several = isinstance(items, Iterable) and not isinstance(items, bytes)
        return is_several and (not isinstance(items, Collection) or all(_allows(get_args(hint)[0], x) for x in items))
    return isinstance(value, kind)


def _words(hint: Any) -> str:
    def word(option: Any) -> str:
        kind = str if _kind(option) is typing.Literal else _kind(option)
        return _WORDS.get(kind) or ("a list of those" if issubclass(kind, Iterable) else f"a {kind.__name__}")

    options = _options(hint)
    inner = _options(get_args(options[0])[0]) if word(options[0]) == "a list of those" else ()
    return " or ".join(dict.fromkeys(map(word, (*inner, *options))))
