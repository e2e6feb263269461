"""Reading one mapping of the rules file, and collecting its faults with their lines."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from modelops.base.errors import InputError
from modelops.jobs.for_hooks import (
    YamlMap,
)

EVENT_HINT = "write `event: version`, `event: {alias: champion}` or `event: {tag: reviewed}`."
_TYPE_NAMES = {str: "text", bool: "true or false", int: "a whole number", YamlMap: "a mapping"}

T = TypeVar("T")


@dataclass(frozen=True)
class Reader:
    """One mapping of the file. A faulty value is added to `problems`, and read as None."""

    values: YamlMap
    folder: Path
    problems: list[InputError]

    @classmethod
    def of(cls, values: YamlMap, known: tuple[str, ...], folder: Path, problems: list[InputError]) -> "Reader":
        for key in [key for key in values if key == "on"]:
            message = "there is no key `on`. A rule's trigger is `event`."
            problems.append(InputError(f"{values.where(key)}: {message}", EVENT_HINT))
            del values[key]
        return cls(values.with_known_keys(known, problems), folder, problems)

    def complain(self, key: str | None, message: str, hint: str | None = None) -> None:
        self.problems.append(InputError(f"{self.values.where(key)}: {message}", hint))

    @contextmanager
    def about(self, key: str | None) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            if error.message.startswith(f"{self.values.file}, line"):
                self.problems.append(error)
            else:
                self.complain(key, error.message, error.hint)

    def get(self, key: str, kind: type[T], check: Callable[[T], object] = lambda value: None) -> T | None:
        if key not in self.values:
            return None
        with self.about(key):
            value = self.values[key] if kind in (str, YamlMap) else self.values.parsed(key)
            value = str(value) if isinstance(value, str) else value
            if value in (None, ""):
                raise InputError(f"`{key}` is empty.", "give it a value, or leave it out.")
            if type(value) is not kind:
                raise InputError(f"`{key}` must be {_TYPE_NAMES[kind]}.", "put it in quotes." if kind is str else None)
            check(value)
            return value
        return None
