"""Naming the step whose code fails, even when that happens later, while its lazy tensors are computed."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from modelops.base.errors import ModelopsError

running_step: ContextVar[str | None] = ContextVar("running_step", default=None)


@contextmanager
def running(step: str) -> Iterator[None]:
    token = running_step.set(step)
    try:
        with blaming(step):
            yield
    finally:
        running_step.reset(token)


@contextmanager
def blaming(step: str | None) -> Iterator[None]:
    try:
        yield
    except (Exception, SystemExit) as error:
        if step is None or isinstance(error, ModelopsError):
            raise
        raise ModelopsError(
            f"the step {step} failed: {type(error).__name__}: {str(error).rstrip('.')}.",
            "this is a bug in that step; --debug shows where.",
        ) from error
