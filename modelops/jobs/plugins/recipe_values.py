"""Reading a recipe's values by the types of the step's parameters, since `on` or `1.10` may be text or may not."""

import datetime
from collections.abc import Iterable, Mapping
from dataclasses import is_dataclass
from enum import Enum
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints, is_typeddict

from pydantic import BaseModel, RootModel

from modelops.base.errors import InputError
from modelops.base.forms import noting, raise_all
from modelops.base.yaml_text import Bare, YamlMap, parsed, plain


def value_for(hint: Any, value: Any) -> Any:
    """Return a YAML value as a parameter of the type `hint` means it, as ordinary Python values."""
    return _read(_options([hint]), value)


def _read(options: list[Any], value: Any) -> Any:
    if Any in options or object in options:
        return plain(parsed(value))
    # Such a type reads its own values, and keeps their line for its messages.
    if isinstance(value, YamlMap) and (own := [each for each in _items(options, 0) if hasattr(each, "from_yaml")]):
        return own[0].from_yaml(value)
    if isinstance(value, YamlMap):
        keys = _options(_arguments(option)[0] for option in options if _is_a(option, Mapping))
        return {_scalar(keys, key): _entry(options, value, key) for key in value}
    if isinstance(value, list):
        return _list(options, value)
    return _scalar([*options, *_items(options, 0)], value)


def _list(options: list[Any], values: list[Any]) -> list[Any]:
    items, problems = [], list[InputError]()
    for index, item in enumerate(values):
        with noting(problems):
            items.append(_read(_items(options, index), item))
    raise_all("these items are not valid", problems)
    return items


def _entry(options: list[Any], mapping: YamlMap, key: Any) -> Any:
    inner = _options(hint for option in options for hint in _hints_at(option, key)) or _items(options, 0)
    if key in mapping.null_words and str in inner and NoneType not in inner:
        raise InputError(
            f"{mapping.where(key)}: YAML reads the value of '{key}' as nothing, but text is expected.",
            'put it in quotes, or write "" for no text.',
        )
    return _read(inner, mapping[key])


def _scalar(options: list[Any], value: Any) -> Any:
    if not isinstance(value, Bare):
        return value
    meant, text = value.parsed, str(value)
    if isinstance(meant, bool | datetime.date):
        is_meant = type(meant) in options
    elif str(meant) == text:
        is_meant = True  # it gives the same text back, and a step may need to know that `[12]` was not quoted
    elif str in options:
        is_meant = isinstance(meant, float) and float in options
    else:
        is_meant = int in options or float in options
    return meant if is_meant or Any in options else text


def _options(hints: Iterable[Any]) -> list[Any]:
    """The types that `hints` allow, with unions, annotations and choices taken apart."""
    found = []
    for hint in hints:
        origin, arguments = get_origin(hint), get_args(hint)
        if origin in (Union, UnionType, Annotated):
            found += _options(arguments[:1] if origin is Annotated else arguments)
        elif origin is Literal:
            found += map(type, arguments)
        elif _is_a(hint, Enum):
            found += [type(member.value) for member in hint]
        elif _is_a(hint, RootModel):
            found += _options([hint.model_fields["root"].annotation])
        else:
            found.append(hint)
    return found


def _items(options: list[Any], index: int) -> list[Any]:
    """The types of a list's item. An option that is no list stands for itself, as its validator may take a list."""
    hints = []
    for option in options:
        if _is_a(option, Iterable) and not _is_a(option, str | bytes | Mapping | BaseModel):
            arguments = [argument for argument in _arguments(option) if argument is not ...]
            hints.append(arguments[min(index, len(arguments) - 1)])
        elif option is not NoneType:
            hints.append(option)
    return _options(hints)


def _hints_at(option: Any, key: Any) -> list[Any]:
    if _is_a(option, BaseModel):
        return [field.annotation for name, field in option.model_fields.items() if key in (name, field.alias)]
    if is_dataclass(option) or is_typeddict(option):
        return [get_type_hints(option).get(key, Any)]
    return [_arguments(option)[-1]] if _is_a(option, Mapping) else []


def _arguments(hint: Any) -> tuple[Any, ...]:
    return get_args(hint) or (Any,)


def _is_a(hint: Any, kind: Any) -> bool:
    return isinstance(origin := get_origin(hint) or hint, type) and issubclass(origin, kind)
