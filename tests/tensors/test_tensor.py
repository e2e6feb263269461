import numpy as np
import pytest

from modelops import CheckError, Tensor

EACH_WAY = pytest.mark.parametrize("method", [Tensor.map, Tensor.map_elements])


@EACH_WAY
@pytest.mark.parametrize(
    ("dtype", "function", "shown"),
    [
        ("int64", lambda values: values / 2, "0.5"),
        ("int64", lambda values: values * np.nan, "nan"),
        ("int8", lambda values: values.astype("int64") * 200, "200"),
        ("uint8", lambda values: values.astype("int8") - 2, "-1"),
        ("bool", lambda values: values * 2, "2"),
        ("float32", lambda values: values * 1j, "1j"),
    ],
)
def test_a_value_that_the_type_cannot_hold_is_an_error(method, dtype, function, shown):
    with pytest.raises(CheckError, match=f"computed {shown} for a tensor of type {dtype}"):
        method(Tensor.from_numpy(np.array([1, 2]), dtype), function).numpy()


@EACH_WAY
def test_whole_numbers_rounded_floats_and_an_explicit_type_pass(method):
    counts = Tensor.from_numpy(np.array([2, 5]))
    assert method(counts, lambda values: values * 2.0).numpy().tolist() == [4, 10]
    assert method(counts, lambda values: values / 2, dtype="int64").numpy().tolist() == [1, 2]
    assert method(counts, lambda values: values / 2, dtype="float32").numpy().tolist() == [1, 2.5]
    assert method(Tensor.from_numpy(np.array(3.0), "bfloat16"), lambda value: value + 1e-4).numpy() == 3


@EACH_WAY
def test_a_single_number_is_checked_too(method):
    with pytest.raises(CheckError, match=r"1\.5"):
        method(Tensor.from_numpy(np.array(3)), lambda value: value / 2).numpy()
