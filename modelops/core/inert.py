"""Stand-ins for the Python objects in a pickle. They describe a call and never make it."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, slots=True)
class Global:
    """A class or function, by name only."""

    module: str
    name: str

    def __str__(self) -> str:
        return f"{self.module}.{self.name}"


@dataclass(eq=False, slots=True, repr=False)
class Object:
    """What unpickling would build: `maker(*args)`, then given `items`, `pairs` and `state`.

    Only a reader fills one in, which it must do in place because objects can refer to each other.
    """

    maker: Global
    args: tuple[Any, ...] = ()
    state: Any = None
    items: list[Any] = field(default_factory=list)
    pairs: dict[Any, Any] = field(default_factory=dict)
    via_new: bool = False
    """Made by `maker.__new__` rather than by calling `maker`."""

    def __repr__(self) -> str:
        return f"<{self.maker}>"

    def parts(self) -> dict[str, Any]:
        return {"args": self.args, "items": self.items, "pairs": self.pairs, "state": self.state}


@dataclass(frozen=True)
class Dropped:
    """Where `--drop-unknown` left a value out. It stays until the runner removes it, so that the ledger lists it."""

    name: str
