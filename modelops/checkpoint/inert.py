"""Stand-ins for the Python objects in a pickle. They describe a call and never make it."""

from dataclasses import dataclass, field
from reprlib import recursive_repr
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
    """Whether the object is made by `maker.__new__` rather than by calling `maker`."""
    kwargs: dict[str, Any] = field(default_factory=dict)
    """Keyword arguments, which only `__new__` can be given."""

    def __repr__(self) -> str:
        return f"<{self.maker}>"

    def parts(self) -> dict[str, Any]:
        parts = {"args": self.args, "items": self.items, "pairs": self.pairs, "state": self.state}
        # Stored digests cover only the four parts above, so `kwargs` is included only when it is used.
        return parts | {"kwargs": self.kwargs} if self.kwargs else parts


class Kept(Object):
    """An object of a class that the user named with `--keep-class`."""

    __slots__ = ()

    @recursive_repr()
    def __repr__(self) -> str:
        # The repr of a dict key becomes part of a path, so two members of one enum must not look alike.
        return f"<{' '.join([str(self.maker), *(repr(part) for part in self.parts().values() if part)])}>"


@dataclass(frozen=True)
class Dropped:
    """A placeholder for a value that `--drop-unknown` left out.

    It stays in the tree until the runner removes it, so that the ledger lists the value.
    """

    name: str
