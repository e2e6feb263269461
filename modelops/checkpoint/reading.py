"""How a reader treats the Python classes that a file names, and its report of what it kept and left out."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Any

from modelops.base.errors import InputError

NUMPY_1_CORE = "numpy.core"
"""NumPy 1's name for its core package, which NumPy 2 still accepts."""


@dataclass(frozen=True)
class ClassPolicy:
    """What happens to values of classes that modelops does not know. By default the file is refused."""

    drop_unknown: bool = False
    keep: tuple[str, ...] = ()
    """Glob patterns for the classes and functions that are carried through as inert records."""
    is_import: bool = False
    """Whether the file is being imported.

    An import stores every byte, so a Module among the checkpoint's settings gets a warning instead of an error.
    """

    def keeps(self, name: str) -> bool:
        return any(fnmatchcase(name, pattern) for pattern in self.keep)


STRICT = ClassPolicy()


@dataclass(frozen=True)
class LeftOut:
    """A value that was not read, because of its class."""

    name: str
    path: str
    """The value's path. Empty for a class that the pickle mentions without using it in any entry."""


@dataclass(frozen=True)
class Reading:
    """How a checkpoint was read from its file. None of this enters the digest."""

    kept_classes: tuple[str, ...] = ()
    """The exact names that the policy's patterns let through, sorted."""
    left_out: tuple[LeftOut, ...] = ()
    metadata: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """The metadata of a lone safetensors file, which a safetensors file that is made from it keeps."""
    numpy_core: str = NUMPY_1_CORE
    """The name that the file uses for NumPy's core package. An allow-list for `torch.load` must use the same."""
    lost_tensors: tuple[str, ...] = ()
    """The networks' attributes that hold tensors but are no parameters or buffers. The tree has no place for them."""


def class_patterns(given: str | Iterable[str]) -> tuple[str, ...]:
    """Validate the patterns of `--keep-class`, and return them without duplicates."""
    patterns = [given] if isinstance(given, str) else list(given)
    if not all(isinstance(pattern, str) and pattern.strip() for pattern in patterns):
        raise InputError("a class to keep must be named by text.", "write MODULE.CLASS, or a glob such as 'fairseq.*'.")
    return tuple(dict.fromkeys(pattern.strip() for pattern in patterns))
