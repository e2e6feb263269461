"""What a command has to say, and how it reaches the terminal as text or as JSON."""

import dataclasses
import json
import logging
import math
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TextIO

from modelops.base.text import without_credentials


@dataclass(frozen=True)
class Reply:
    """A command's output, as data and as text. Commands return one of these instead of printing."""

    data: Any
    """A dataclass or a mapping, for `--json`. Its `warnings`, if it has any, also go to stderr."""
    text: str
    exit_code: int = 0


@dataclass(frozen=True)
class Terminal:
    stdout: TextIO
    as_json: bool

    def show(self, reply: Reply) -> None:
        data = jsonable(reply.data)
        if not self.as_json:
            say(printable(reply.text), self.stdout)  # first, so that warnings come last, where they are seen
        for text in data.get("warnings", ()):
            say(f"warning: {printable(text)}", sys.stderr)
        if self.as_json:
            say(json.dumps(data, indent=2), self.stdout)

    def show_error(self, message: str, hint: str | None, *, retryable: bool) -> None:
        data = {"error": message, "hint": hint, "retryable": retryable}
        if self.as_json:
            say(json.dumps(data, indent=2), self.stdout)
        say_error(message, hint)


terminal: ContextVar[Terminal] = ContextVar("terminal")


def say(text: str, stream: TextIO) -> None:
    """Print a line. A closed pipe is ignored, so that it changes neither the work nor the exit code."""
    with suppress(BrokenPipeError):
        print(text, file=stream, flush=True)


def say_error(message: str, hint: str | None) -> None:
    say(printable(f"error: {message}" + (f"\nhint: {hint}" if hint else "")), sys.stderr)


def announce(reply: Reply) -> None:
    """Reply at once, for a command that then keeps running. Such a command returns None."""
    terminal.get().show(reply)


def jsonable(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {
            item.name: jsonable(getattr(value, item.name))
            for item in dataclasses.fields(value)
            if item.metadata.get("json", True)
        }
    if isinstance(value, Mapping):
        return {str(key): jsonable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [jsonable(item) for item in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None  # JSON has no NaN
    return value if isinstance(value, str | int | None) else str(value)


def printable(text: str) -> str:
    """Escape control characters, so that a name from a file cannot send commands to the terminal."""
    if text.replace("\n", "").isprintable():
        return text
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)


def columns(rows: Iterable[Sequence[object]], indent: str = "  ") -> list[str]:
    """Rows of cells as lines of aligned text."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [indent + "  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


def sections(*parts: tuple[str, Sequence[str]]) -> list[str]:
    """Each heading with its lines, leaving out those that have none."""
    return [line for heading, lines in parts if lines for line in ("", heading, *lines)]


class _LogFormat(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return printable(without_credentials(super().format(record)))


@contextmanager
def logging_to_stderr(name: str) -> Iterator[None]:
    logger, handler = logging.getLogger(name), logging.StreamHandler(sys.stderr)
    handler.setFormatter(_LogFormat("%(asctime)s %(levelname)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    logger.setLevel(logging.INFO)
    logger.propagate = False
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
