"""The errors that users see. Each kind has its own exit code."""

from collections.abc import Iterable, Sequence
from typing import Any


class ModelopsError(Exception):
    """The base class of modelops's errors.

    Args:
        message: What failed, and why.
        hint: What the user can do about it, if anything.
    """

    exit_code = 1
    retryable = False
    """Whether running the same command again can help."""

    def __init__(self, message: str, hint: str | None = None) -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint


class InputError(ModelopsError):
    """Bad usage or bad input. Running the same thing again will not help."""

    exit_code = 2


class CheckError(ModelopsError):
    """A check failed: the data is damaged, or the result is not what was promised."""

    exit_code = 3
    checks: Sequence[Any] = ()
    """All of the job's `Check`s, passed and failed. Empty if the job stopped before any check ran."""
    run_id: str | None = None
    """The MLflow run that has the report, if there is one."""


class StoreError(ModelopsError):
    """The registry or the storage failed. Running the same thing again may help."""

    exit_code = 4
    retryable = True


class PermanentError(StoreError):
    """The registry or the storage refused the request, for example for lack of permission. Retrying will not help."""

    retryable = False


class IdleStepError(ModelopsError):
    """A step has nothing to work on. If a recipe marks the step as optional, it is skipped instead of failing."""


class NothingToDoError(CheckError, IdleStepError):
    """The checkpoint is already as the step would leave it."""


class NoMatchError(InputError, IdleStepError):
    """The checkpoint has nothing that matches the step or its parameters."""


class UnsupportedError(InputError):
    """The file may be valid, but it is of a kind that modelops does not read."""


class MissingError(InputError):
    """The storage answered, and has no such file."""


class CannotRunError(InputError):
    """This checkpoint has no network that modelops can run; the message says why."""


def listed(heading: str, problems: Iterable[str], limit: int = 20) -> str:
    """Join several problems into one message, so that all can be mended in one go."""
    found = list(problems)
    if len(found) == 1:
        return f"{heading}: {found[0]}"
    lines = [f"  - {problem}" for problem in found[:limit]]
    if len(found) > limit:
        lines.append(f"  - and {len(found) - limit} more")
    return "\n".join([f"{heading}:", *lines])
