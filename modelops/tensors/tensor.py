"""Lazy, immutable tensors that know where they came from."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from modelops.base.errors import CheckError, InputError
from modelops.tensors.data import Computed, Data
from modelops.tensors.dtypes import BY_NUMPY, Array, Chunk, DType, dtype_named
from modelops.tensors.parts import Trace
from modelops.tensors.streams import Cursor


@dataclass(frozen=True, slots=True)
class Form:
    """The Python object that a tensor was saved as, and is written back as."""

    kind: Literal["tensor", "parameter", "array", "storage"] = "tensor"
    requires_grad: bool = False
    attributes: Mapping[str, Any] | None = None


PLAIN = Form()


@dataclass(frozen=True, eq=False, slots=True)
class Tensor:
    """A lazy, immutable tensor. Its values are read only when needed, and its methods return new tensors."""

    shape: tuple[int, ...]
    data: Data = field(repr=False)
    form: Form = field(default=PLAIN, repr=False)
    origins: tuple[str, ...] = field(default=(), repr=False)
    """The paths that its values came from, the main one first. The ledger is built from these."""
    parts: tuple[Trace, ...] = field(default=(), repr=False)
    """Which rows it has of each origin. Unlike `origins`, these keep the job's source's paths between steps."""

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    @property
    def dtype(self) -> DType:
        return self.data.dtype

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.data.size

    def chunks(self) -> Iterator[Chunk]:
        """Yield the tensor's bytes in C order, a few megabytes at a time."""
        return self.data.chunks()

    def sha256(self) -> str:
        """Return the SHA-256 of the tensor's bytes in hex, reading them unless they have been read before."""
        return self.data.facts().sha256

    def numpy(self) -> Array:
        """Read the values into a new array, which the caller may change. bfloat16 is widened to float32.

        Raises:
            InputError: NumPy has no such type, as with float8.
        """
        raw = Cursor(self.chunks(), self.nbytes).take(self.nbytes)
        return self.dtype.decode(raw.data).reshape(self.shape)

    def equals(self, other: "Tensor") -> bool:
        """Whether `other` has the same type, shape and bits as this tensor."""
        if (self.dtype, self.shape) != (other.dtype, other.shape):
            return False
        return self.data is other.data or self.sha256() == other.sha256()

    def map(
        self,
        function: Callable[..., Array],
        *others: "Tensor",
        shape: Sequence[int] | None = None,
        dtype: str | DType | None = None,
    ) -> "Tensor":
        """Return a lazy tensor whose values are computed by `function` each time that it is read.

        Args:
            function: Takes this tensor's values and then those of `others`, as NumPy arrays, and returns an array.
            others: Further input tensors.
            shape: The result's shape, if it differs from this tensor's.
            dtype: The result's type, if it differs from this tensor's. Floats are rounded to the result's type.

        Raises:
            InputError: `dtype` is not a tensor type.
            CheckError: When the result is read, it has the wrong shape, or `dtype` was not given and more than rounding
                would be lost, such as a fraction in an integer tensor.
        """
        new_shape = self.shape if shape is None else tuple(shape)
        new_dtype = self.dtype if dtype is None else dtype_named(dtype)

        def make() -> Iterator[Chunk]:
            values = np.asarray(function(self.numpy(), *(other.numpy() for other in others)))
            if values.shape != new_shape:
                raise CheckError(
                    f"a step computed shape {list(values.shape)} where it declared {list(new_shape)}.",
                    "pass the result's shape to Tensor.map.",
                )
            yield _encoded(values, new_dtype, is_asked_for=dtype is not None)

        data = Computed(new_dtype, math.prod(new_shape) * new_dtype.size, self.data.position, make)
        origins = dict.fromkeys(origin for tensor in (self, *others) for origin in tensor.origins)
        return Tensor(new_shape, data, self.form, tuple(origins), self.parts if new_shape == self.shape else ())

    def map_elements(self, function: Callable[[Array], Array], dtype: str | DType | None = None) -> "Tensor":
        """Like `map`, for an element-wise function. It works in chunks, so the whole tensor is never in memory.

        Args:
            function: Takes a flat NumPy array of some of the values, and returns an array of the same length.
            dtype: The result's type, if it differs from this tensor's.

        Raises:
            InputError: `dtype` is not a tensor type.
            CheckError: When the result is read, it has the wrong length, or loses values as described for `map`.
        """
        new_dtype = self.dtype if dtype is None else dtype_named(dtype)

        def make() -> Iterator[Chunk]:
            for chunk in self.chunks():
                values = np.asarray(function(self.dtype.decode(chunk)))
                yield _encoded(values, new_dtype, is_asked_for=dtype is not None)

        return replace(self, data=Computed(new_dtype, self.numel * new_dtype.size, self.data.position, make))

    @classmethod
    def from_numpy(cls, values: Array, dtype: str | DType | None = None) -> "Tensor":
        """Make a tensor that holds a copy of an array and has no origin in any checkpoint.

        Args:
            values: The array to copy.
            dtype: The type to convert to, such as `bfloat16`. By default, the array's own.

        Raises:
            InputError: A tensor cannot hold the array's type, or the values cannot be converted to `dtype`.
        """
        values = np.asarray(values)
        known = BY_NUMPY.get(values.dtype.newbyteorder("<").str) if dtype is None else dtype_named(dtype)
        if known is None:
            raise InputError(f"a tensor cannot hold NumPy's {values.dtype}.")
        raw = bytes(known.encode(values))
        return cls(values.shape, Computed(known, len(raw), 0, lambda: (raw,)))


def _encoded(values: Array, dtype: DType, *, is_asked_for: bool) -> Chunk:
    if is_asked_for or dtype.name.startswith("complex"):
        return dtype.encode(values)
    raw = dtype.encode(values.real)
    lost = values.imag != 0 if values.dtype.kind == "c" else np.False_
    if not dtype.is_floating:
        lost = lost | (dtype.decode(raw).reshape(values.shape) != values.real)
    if lost.any():
        raise CheckError(
            f"a step computed {values[lost].flat[0]} for a tensor of type {dtype}, which cannot hold it.",
            "round the values in the step, or pass the result's dtype to Tensor.map or map_elements.",
        )
    return raw
