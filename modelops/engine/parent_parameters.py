"""Parents other than the base: the additional checkpoints that a step takes as parameters."""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeVar

from pydantic import BaseModel
from pydantic_core import core_schema

from modelops.base.errors import InputError
from modelops.checkpoint.checkpoint import Checkpoint

T = TypeVar("T")


@dataclass(frozen=True)
class Parent:
    """The type of a step's parameter that names another checkpoint. Users give a ref; the step reads `checkpoint`."""

    ref: str
    """The parent's ref. By the time a step sees it, it is pinned to one version, such as `adapter@v3`."""
    read: Callable[[], Checkpoint] | None = field(default=None, repr=False, compare=False)
    number: int = field(default=1, repr=False, compare=False)
    """The parent's position among the job's other parents, counting from 1."""

    def __str__(self) -> str:
        return self.ref

    @cached_property
    def checkpoint(self) -> Checkpoint:
        """The parent's checkpoint, with its sidecars and lazy tensors, which the ledger traces into the result.

        Raises:
            InputError: The parent has not been opened, because the step was not run by `transform` or `check_step`.
        """
        if self.read is None:
            raise InputError(f"{self.ref} has not been opened.", "run the step with `transform` or `check_step`.")
        prefix = origin_prefix(self.number)
        checkpoint = replace(self.read().without_unknown(), findings=())
        return checkpoint.map_tensors(lambda path, tensor: replace(tensor, origins=(prefix + path,)))

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> core_schema.CoreSchema:
        return core_schema.no_info_plain_validator_function(
            _as_parent,
            json_schema_input_schema=core_schema.str_schema(),
            serialization=core_schema.to_string_ser_schema(),
        )


def _as_parent(value: object) -> Parent:
    if isinstance(value, Parent):
        return value
    if not (isinstance(value, str | os.PathLike) and str(value).strip()):
        raise ValueError("it must name a checkpoint, such as model@v3 or a path")
    return Parent(as_text(value))


def as_text(ref: str | os.PathLike[str]) -> str:
    """Return a ref as text. A path object is made absolute, so that an @ in its name is not read as a version."""
    return ref if isinstance(ref, str) else os.path.abspath(ref)


def origin_prefix(number: int) -> str:
    """Return the prefix that marks an origin as a path in parent `number`.

    No path in the base can start with it, since `%` is escaped in paths.
    """
    return f"%@{number}/"


def is_foreign(origin: str) -> bool:
    return origin.startswith("%@")


def parents_in(value: Any) -> Iterator[Parent]:
    """Yield every `Parent` in a step's parameters, however deeply it is nested."""
    found: list[Parent] = []

    def note(parent: Parent) -> Parent:
        found.append(parent)
        return parent

    with_parents(value, note)
    return iter(found)


def with_parents(value: T, replacement: Callable[[Parent], Parent]) -> T:
    """A step's parameters with each parent replaced."""
    result: Any = value
    if isinstance(value, Parent):
        result = replacement(value)
    elif isinstance(value, BaseModel):
        result = value.model_copy(update={name: with_parents(item, replacement) for name, item in value})
    elif isinstance(value, Mapping) and any(any(parents_in(item)) for item in value.values()):
        result = {key: with_parents(item, replacement) for key, item in value.items()}
    elif isinstance(value, list | tuple | set | frozenset) and any(any(parents_in(item)) for item in value):
        items = sorted(value, key=str) if isinstance(value, set | frozenset) else value
        result = type(value)(with_parents(item, replacement) for item in items)
    return result  # type: ignore[no-any-return]
