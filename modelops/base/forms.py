"""Pydantic models for what people write: all problems are reported at once, each with its line if it is in a file."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any, Self, TypeAlias, TypeVar

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    GetPydanticSchema,
    PrivateAttr,
    StrictBool,
    StrictInt,
    ValidationError,
    ValidationInfo,
    model_validator,
)
from pydantic_core import ErrorDetails, PydanticCustomError, core_schema

from modelops.base.errors import InputError, listed
from modelops.base.yaml_text import YamlMap, located, parsed

T = TypeVar("T")

_FAULTS = {
    "missing": "there is no `{}`, which is required.",
    "empty": "`{}` is empty. Give it a value, or leave it out.",
    "string_type": "`{}` must be text. Put it in quotes.",
    "bool_type": "`{}` must be true or false.",
    "int_type": "`{}` must be a whole number.",
    "model_type": "each item of `{}` must be a mapping.",
}


class _Problems(ValueError):
    """Carries our errors through pydantic, which collects only ValueErrors."""

    def __init__(self, *errors: InputError) -> None:
        self.errors = errors


class Form(BaseModel):
    """A mapping whose keys may be written in any case, and with dashes for underscores."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    _written: YamlMap = PrivateAttr(default_factory=YamlMap)
    _problems: list[InputError] = PrivateAttr(default_factory=list)

    @classmethod
    def read(cls, values: dict[str, Any], heading: str, context: object = None) -> Self:
        """Validate `values`, or raise one `InputError` that lists every problem under `heading`."""
        try:
            return cls.model_validate(values, context=context)
        except ValidationError as error:
            raise_all(heading, _explained(error.errors(), YamlMap()))
            raise

    def check(self) -> None:
        """Look for faults that involve several keys, within `about`. It is called once every key is valid."""

    @contextmanager
    def about(self, *keys: str) -> Iterator[None]:
        """Note an error as a problem on the line of the first of `keys` that was written, and carry on."""
        with noting(self._problems, self._written.where(next(filter(self._written.__contains__, keys), None))):
            yield

    def complain(self, key: str, message: str, hint: str | None = None) -> None:
        self._problems.append(self._written.locate(InputError(message, hint), key))

    @model_validator(mode="wrap")
    @classmethod
    def _with_lines(cls, values: Any, validate: Callable[[Any], Self]) -> Self:
        if not isinstance(values, dict):
            return validate(values)
        problems: list[InputError] = []
        keys = [field.alias or name for name, field in cls.model_fields.items()]
        written = (values if isinstance(values, YamlMap) else YamlMap(values)).with_known_keys(keys, problems)
        try:
            form = validate(written)
        except ValidationError as error:
            # A key that is misspelt is missing too, but that is one mistake.
            details = [each for each in error.errors() if not (problems and each["type"] == "missing")]
            raise _Problems(*problems, *_explained(details, written)) from None
        form._written = written
        if not problems:  # a misspelt key would cause more errors about the same mistake
            with form.about():
                form.check()
        if problems := problems or form._problems:
            raise _Problems(*problems)
        return form


@contextmanager
def noting(problems: list[InputError], where: str = "") -> Iterator[None]:
    """Add an error in the block to `problems`, with `where` it was written, and carry on."""
    try:
        yield
    except InputError as error:
        problems.append(located(where, error))


def raise_all(heading: str, problems: Iterable[InputError]) -> None:
    """Raise the only problem as it is, or several as one list under `heading`."""
    lines = {f"{error.message} {_sentence(error.hint or '')}".strip(): error for error in problems}
    if len(lines) > 1:
        raise InputError(listed(heading, lines)) from None
    for error in lines.values():
        raise error from None


def _sentence(text: str) -> str:
    return text[:1].upper() + text[1:]


def _explained(details: list[ErrorDetails], written: YamlMap) -> list[InputError]:
    return [written.locate(problem, *detail["loc"][:2]) for detail in details for problem in _problems(detail)]


def _problems(detail: ErrorDetails) -> Iterable[InputError]:
    if isinstance(cause := detail.get("ctx", {}).get("error"), _Problems):
        return cause.errors
    key, fault = detail["loc"][0], _FAULTS.get(detail["type"])
    return [InputError(fault.format(key) if fault else f"`{key}`: {detail['msg'].lower()}.")]


def read_by(function: Callable[[Any, ValidationInfo], Any], given: Any = Any) -> GetPydanticSchema:
    """Annotate a field that is written as a `given`, and that `function` converts or refuses with an `InputError`."""

    def read(value: Any, info: ValidationInfo) -> Any:
        try:
            return function(value, info)
        except InputError as error:
            raise _Problems(error) from None
        except ValidationError as error:
            raise _Problems(*_explained(error.errors(), YamlMap())) from None

    return GetPydanticSchema(
        lambda _, handler: core_schema.with_info_after_validator_function(read, handler.generate_schema(given))
    )


def checked_by(check: Callable[[str], object]) -> GetPydanticSchema:
    """Annotate a field of text that `check` may refuse."""

    def read(text: str, _: ValidationInfo) -> str:
        check(text)
        return text

    return read_by(read, Text)


def several(value: Any) -> list[Any]:
    """A list, for a value that may also be one item or nothing."""
    if isinstance(value, Iterable) and not isinstance(value, str | bytes | dict):
        return list(value)
    return [] if value is None else [value]


def _filled(value: Any) -> Any:
    if value is None or value == "":
        raise PydanticCustomError("empty", "it is empty")
    return value


Text: TypeAlias = Annotated[str | None, BeforeValidator(_filled)]
"""The text that was typed, even if it looks like a number. It is None only if its key is left out."""
Flag: TypeAlias = Annotated[StrictBool, BeforeValidator(parsed)]
Count: TypeAlias = Annotated[StrictInt | None, BeforeValidator(_filled), BeforeValidator(parsed)]
Several: TypeAlias = Annotated[tuple[T, ...], BeforeValidator(several)]
