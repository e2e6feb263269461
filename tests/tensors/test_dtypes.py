"""NaN and infinity are counted from the bits, as torch would count them."""

import pytest
import torch

from modelops.tensors.dtypes import DTYPES


@pytest.mark.parametrize("name", [name for name, dtype in DTYPES.items() if dtype.exponent and "complex" not in name])
def test_every_sign_and_exponent_is_counted_as_torch_counts_it(name):
    dtype = DTYPES[name]
    top = min(8 * dtype.size, 12)  # the bits that hold any type's sign and exponent
    patterns = [(high << (8 * dtype.size - top)).to_bytes(dtype.size, "little") for high in range(1 << top)]
    values = torch.frombuffer(bytearray(b"".join(patterns)), dtype=getattr(torch, name))
    expected = (~values.double().isfinite()).int().tolist()
    assert [dtype.count_non_finite(bytes(dtype.size) + pattern) for pattern in patterns] == expected
    assert dtype.count_non_finite(b"".join(patterns)) == sum(expected) > 0
