"""Reading the records that modelops stores."""

import json
from functools import cache
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from modelops.base.errors import CheckError, InputError

T = TypeVar("T")


def stored_json(raw: bytes, name: str) -> Any:
    # pydantic's own parser refuses the lone surrogates that a file's name can hold.
    try:
        return json.loads(raw)
    except (ValueError, RecursionError) as error:
        raise CheckError(f"{name} is damaged: {error}.") from None


def read_record(kind: type[T], body: Any, name: str, newest: int) -> T:
    """Build the dataclass `kind` from stored JSON, whose `format` must be at most `newest`. Extra keys are ignored."""
    if not isinstance(body, dict) or not isinstance(body.get("format"), int):
        raise CheckError(f"{name} is damaged: it has no format number.")
    if body["format"] > newest:
        raise InputError(f"{name} has format {body['format']}, from a later modelops.", "upgrade modelops.")
    try:
        record: T = _adapter(kind).validate_python(body)  # type: ignore[arg-type]
    except ValidationError as error:
        fault = error.errors()[0]
        raise CheckError(f"{name} is damaged: {'.'.join(map(str, fault['loc']))}: {fault['msg'].lower()}.") from None
    return record


@cache
def _adapter(kind: type) -> TypeAdapter[Any]:
    return TypeAdapter(kind)
