"""Steps: named, pure functions from one checkpoint to another."""

import glob
import inspect
import re
import typing
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from pydantic import BaseModel, ConfigDict

from modelops.base.step_errors import running
from modelops.checkpoint.checkpoint import Checkpoint


class Params(BaseModel):
    """A step's parameters. Each field becomes a flag, a `--set` key and a recipe key."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True, defer_build=True)


@dataclass(frozen=True)
class Effects:
    """What a step may do, as glob patterns over paths. The runner stops a step that does anything else.

    `state_dict/*` is everything in that entry, `*` is every tensor and value, and `sidecar:*.json`
    names sidecars. Renames and drops match the old path, additions the new one, and changes either.
    """

    renames: tuple[str, ...] = ()
    changes: tuple[str, ...] = ()
    drops: tuple[str, ...] = ()
    adds: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for name, patterns in vars(self).items():
            object.__setattr__(self, name, (patterns,) if isinstance(patterns, str) else tuple(patterns))

    def allows(self, action: str, path: str) -> bool:
        """Whether `action` (`renamed`, `changed`, `dropped` or `added`) is declared for `path`."""
        patterns = {"renamed": self.renames, "changed": self.changes, "dropped": self.drops, "added": self.adds}
        is_sidecar = path.startswith("sidecar:")
        return any(
            pattern.startswith("sidecar:") == is_sidecar and (path == pattern or fnmatchcase(path, pattern))
            for pattern in patterns[action]
        )


def sidecar_patterns(paths: Iterable[str]) -> tuple[str, ...]:
    """The patterns for `Effects` that match exactly these sidecars or carried files."""
    return tuple(f"sidecar:{glob.escape(path)}" for path in paths)


@dataclass(frozen=True)
class Step:
    """A registered transform. Make one with the `step` decorator."""

    name: str
    revision: int
    function: Callable[..., Checkpoint]
    params: type[Params]
    effects: Effects | Callable[[Checkpoint, Any], Effects]
    accepts: tuple[str, ...] = ("*",)
    to: str | None = None
    reverse: Callable[[Any], Params] | None = None
    """Gives the parameters with which the step undoes what it does with these, for `--reverse`."""
    settle: Callable[[Checkpoint, Any], Params] | None = None
    """Fills in parameters by asking a library about the step's input. They are recorded, so a replay need not ask."""

    @property
    def summary(self) -> str:
        """The first paragraph of `description`, on one line."""
        return self.description.partition("\n\n")[0].replace("\n", " ")

    @property
    def description(self) -> str:
        """The docstring of the step's function, which `modelops steps` shows."""
        return inspect.getdoc(self.function) or ""

    def works_on(self, layout: str) -> bool:
        """Whether the step accepts checkpoints of the layout named `layout`."""
        return any(fnmatchcase(layout, pattern) for pattern in self.accepts)

    def effects_on(self, checkpoint: Checkpoint, params: Params) -> Effects:
        """Return what the step declares that it may do to `checkpoint` when it is run with `params`."""
        return self.effects if isinstance(self.effects, Effects) else self.effects(checkpoint, params)

    def settled(self, checkpoint: Checkpoint, params: Params) -> Params:
        """Return `params`, with what a library says about `checkpoint` filled in."""
        with running(self.name):
            return params if self.settle is None else self.settle(checkpoint, params)

    def __call__(self, checkpoint: Checkpoint, params: Params | None = None) -> Checkpoint:
        if self.params is Params:
            return self.function(checkpoint)
        return self.function(checkpoint, self.params() if params is None else params)


def step(
    name: str,
    *,
    revision: int,
    effects: Effects | Callable[[Checkpoint, Any], Effects],
    accepts: str | tuple[str, ...] = "*",
    to: str | None = None,
    settle: Callable[[Checkpoint, Any], Params] | None = None,
) -> Callable[[Callable[..., Checkpoint]], Step]:
    """Return a decorator that makes a `Step` of `function(checkpoint)` or `function(checkpoint, params: SomeParams)`.

    Args:
        name: Lower-case words joined by dashes.
        revision: Increase it whenever the same input would give another output, so that old results are not reused.
        effects: What the step may do, or a function of the checkpoint and the parameters that says so.
        accepts: The layouts that it works on, as glob patterns.
        to: The layout that it converts to. Such a step is chosen by `--to`, and any other by `--apply`.
        settle: For a model with a config.json, a function that fills in parameters by asking a library.

    Raises:
        ValueError: `name` is not lower-case words joined by dashes.
        TypeError: The decorated function has neither of the two signatures.
    """
    if not re.fullmatch(r"[a-z0-9]+(-[a-z0-9]+)*", name):
        raise ValueError(f"a step's name is lower-case words joined by dashes, not {name!r}")

    def decorate(function: Callable[..., Checkpoint]) -> Step:
        layouts = (accepts,) if isinstance(accepts, str) else accepts
        return Step(name, revision, function, _params_of(function), effects, layouts, to, settle=settle)

    return decorate


def _params_of(function: Callable[..., Checkpoint]) -> type[Params]:
    arguments = list(inspect.signature(function).parameters)
    if len(arguments) == 1:
        return Params
    params = typing.get_type_hints(function).get(arguments[1]) if len(arguments) == 2 else None
    if not (isinstance(params, type) and issubclass(params, Params) and params is not Params):
        raise TypeError(f"{function.__name__} must take a checkpoint and, optionally, a subclass of Params")
    return params
