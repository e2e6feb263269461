"""Element types, and their conversion to and from NumPy."""

from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from modelops.base.errors import InputError

Array: TypeAlias = npt.NDArray[Any]
Chunk: TypeAlias = bytes | memoryview


@dataclass(frozen=True)
class DType:
    name: str
    """The type's name in torch, such as `float32`."""
    size: int
    numpy: str | None = None
    storage: str | None = None
    """torch's typed storage class. Newer types have none and are saved untyped."""
    safetensors: str | None = None
    exponent: int = 0
    """A mask of the bits that are all set in an infinity or a NaN, and in no other value."""
    packed_bits: int = 0
    """The width in bits of a float that is narrower than a byte. The last axis then counts bytes, as in torch."""
    is_in_torch: bool = True

    def __str__(self) -> str:
        return self.name

    @property
    def is_floating(self) -> bool:
        """Whether each element is one floating-point number."""
        return "float" in self.name and not self.packed_bits

    def decode(self, raw: Chunk) -> Array:
        """The values in `raw`. NumPy has no bfloat16, so that is widened to float32, exactly."""
        if self.name == "bfloat16":
            bits = np.frombuffer(raw, "<u2").astype("<u4")
            bits <<= 16
            return bits.view("<f4")
        return np.frombuffer(raw, self._numpy_code())

    def encode(self, values: Array) -> Chunk:
        """The C-order bytes of `values` in this type, rounded as torch rounds."""
        with np.errstate(over="ignore", invalid="ignore"):
            if self.name == "bfloat16":
                converted = _to_bfloat16(values)
            else:
                converted = np.ascontiguousarray(values, self._numpy_code())
        return converted.reshape(-1).view("u1").data

    def count_non_finite(self, raw: Chunk) -> int:
        if self.name.endswith("fnuz"):  # these have one NaN, in the place of negative zero
            return int(np.count_nonzero(np.frombuffer(raw, "u1") == 0x80))
        if not self.exponent or not len(raw):
            return 0
        width = self.size // 2 if self.name.startswith("complex") else self.size
        bits, sign = np.frombuffer(raw, f"<u{width}"), 1 << (8 * width - 1)
        # The largest positive and negative values settle most chunks, and finding them allocates nothing.
        if int(bits.view(f"<i{width}").max()) < self.exponent and int(bits.max()) < sign | self.exponent:
            return 0
        return int(np.count_nonzero(bits & self.exponent == self.exponent))

    def _numpy_code(self) -> str:
        if self.numpy is None:
            raise InputError(f"{self.name} tensors can be moved and renamed, but not computed on.")
        return self.numpy


def _to_bfloat16(values: Array) -> Array:
    wide = np.ascontiguousarray(values, "<f4")
    bits = wide.view("<u4")
    # Round to nearest, with ties to even. Working in place is several times faster than one expression.
    rounded = bits >> 16
    rounded &= 1
    rounded += 0x7FFF
    rounded += bits
    rounded >>= 16
    narrow: Array = rounded.astype("<u2")
    if (is_nan := np.isnan(wide)).any():
        narrow[is_nan] = 0x7FC0
    return narrow


DTYPES = {
    dtype.name: dtype
    for dtype in (
        DType("float64", 8, "<f8", "DoubleStorage", "F64", 0x7FF << 52),
        DType("float32", 4, "<f4", "FloatStorage", "F32", 0xFF << 23),
        DType("float16", 2, "<f2", "HalfStorage", "F16", 0x7C00),
        DType("bfloat16", 2, None, "BFloat16Storage", "BF16", 0x7F80),
        DType("float8_e4m3fn", 1, None, None, "F8_E4M3", 0x7F),
        DType("float8_e5m2", 1, None, None, "F8_E5M2", 0x7C),
        DType("float8_e8m0fnu", 1, None, None, "F8_E8M0", 0xFF),
        DType("float8_e4m3fnuz", 1, None, None, "F8_E4M3FNUZ"),
        DType("float8_e5m2fnuz", 1, None, None, "F8_E5M2FNUZ"),
        DType("float6_e2m3fn", 1, None, None, "F6_E2M3", packed_bits=6, is_in_torch=False),
        DType("float6_e3m2fn", 1, None, None, "F6_E3M2", packed_bits=6, is_in_torch=False),
        DType("float4_e2m1fn_x2", 1, None, None, "F4", packed_bits=4),
        DType("complex128", 16, "<c16", "ComplexDoubleStorage", None, 0x7FF << 52),
        DType("complex64", 8, "<c8", "ComplexFloatStorage", "C64", 0xFF << 23),
        DType("complex32", 4, None, None, None, 0x7C00),
        DType("int64", 8, "<i8", "LongStorage", "I64"),
        DType("int32", 4, "<i4", "IntStorage", "I32"),
        DType("int16", 2, "<i2", "ShortStorage", "I16"),
        DType("int8", 1, "|i1", "CharStorage", "I8"),
        DType("uint64", 8, "<u8", None, "U64"),
        DType("uint32", 4, "<u4", None, "U32"),
        DType("uint16", 2, "<u2", None, "U16"),
        DType("uint8", 1, "|u1", "ByteStorage", "U8"),
        DType("bool", 1, "|b1", "BoolStorage", "BOOL"),
        DType("qint32", 4, None, "QInt32Storage"),
        DType("qint8", 1, None, "QInt8Storage"),
        DType("quint8", 1, None, "QUInt8Storage"),
        DType("quint4x2", 1, None, "QUInt4x2Storage"),
        DType("quint2x4", 1, None, "QUInt2x4Storage"),
        DType("bits16", 2),
        *(DType(name, 1) for name in ("bits8", "bits4x2", "bits2x4", "bits1x8")),
        *(DType(f"{kind}{bits}", 1) for kind in ("int", "uint") for bits in range(1, 8)),
    )
}
FLOATS = ("float64", "float32", "float16", "bfloat16")
"""The real floating-point types that steps can compute with and convert between."""
BY_NUMPY = {dtype.numpy: dtype for dtype in DTYPES.values() if dtype.numpy}


def dtype_named(name: str | DType) -> DType:
    if isinstance(name, DType):
        return name
    if name not in DTYPES:
        raise InputError(f"'{name}' is not a tensor type.", f"the types are {', '.join(DTYPES)}.")
    return DTYPES[name]
