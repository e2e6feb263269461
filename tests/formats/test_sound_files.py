"""A sound file is read as its own library reads it, or refused as unsupported. It is never called damaged."""

import io
import json
import pickle
import struct
import zipfile
from collections import OrderedDict
from pathlib import Path, PurePosixPath

import numpy as np
import pytest
import safetensors.torch
import torch

from modelops.base.errors import UnsupportedError
from tests.formats.test_round_trip import DTYPES, digest
from tests.support.checkpoints import assert_same, load, read, rewritten, saved
from tests.support.command_line import fails, ok

WEIGHTS = {"fc.weight": torch.ones(2, 2), "fc.bias": torch.ones(2)}
HALF = ("--apply", "cast", "--dtype", "float16")


class Reduced:
    """Pickles as the given call."""

    def __init__(self, *parts):
        self.parts = parts

    def __reduce__(self):
        return self.parts


def safetensors_file(code, shape, content):
    header = json.dumps({"a": {"dtype": code, "shape": shape, "data_offsets": [0, len(content)]}}).encode()
    return struct.pack("<Q", len(header)) + header + content


def test_every_type_that_safetensors_takes_from_torch_passes_between_the_two():
    tensors = {
        str(dtype): (torch.arange(6 * dtype.itemsize, dtype=torch.uint8) % 2).view(dtype).view(2, 3)
        for dtype in DTYPES
        if dtype in safetensors.torch._SIZE
    }
    assert {"torch.float4_e2m1fn_x2", "torch.float8_e4m3fnuz"} <= tensors.keys()
    safetensors.torch.save_file(tensors, "theirs.safetensors")
    assert digest(Path("theirs.safetensors").read_bytes()) == digest(saved(tensors))
    torch.save(tensors, "in.pt")
    ok("transform", "--model", "in.pt", "--output", "ours.safetensors")
    found = safetensors.torch.load_file("ours.safetensors")
    assert_same({name: found[name] for name in tensors}, tensors)


@pytest.mark.parametrize("code", ["F6_E2M3", "F6_E3M2"])
def test_six_bit_floats_stay_in_safetensors_because_torch_has_none(code):
    Path("in.safetensors").write_bytes(raw := safetensors_file(code, [2, 4], bytes(range(6))))
    ok("transform", "--model", "in.safetensors", "--output", "out.safetensors")
    assert safetensors.deserialize(Path("out.safetensors").read_bytes()) == safetensors.deserialize(raw)
    assert "torch does not" in fails(2, "pull", "in.safetensors", "--as", "torch", "--output", "out")


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fnuz, torch.float8_e5m2fnuz], ids=str)
def test_nan_of_the_fnuz_types_is_counted_as_torch_counts_it(dtype):
    every = torch.arange(256).to(torch.uint8).view(dtype)
    assert read(saved(every)).tree.data.facts().non_finite == (~every.float().isfinite()).sum() == 1


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64], ids=str)
@pytest.mark.parametrize("through_numpy", [False, True])
def test_tensor_saved_from_xla_is_read_as_the_tensor_that_it_was(dtype, through_numpy):
    tensor = (torch.arange(6).reshape(2, 3) * 1.25).to(dtype).t()
    if through_numpy:
        maker = torch._utils._rebuild_device_tensor_from_numpy
        values = (tensor.float() if dtype == torch.bfloat16 else tensor).numpy()
    else:
        maker, values = torch._utils._rebuild_device_tensor_from_cpu_tensor, tensor
    raw = saved({"w": Reduced(maker, (values, dtype, "xla:0", False))})
    assert_same(load(rewritten(raw)), torch.load(io.BytesIO(raw), map_location="cpu", weights_only=False))


def test_python_2_values_are_read_as_python_3_reads_them():
    tree = {"raw": Reduced(bytearray, ("\xe9\xff", "latin-1")), "listed": Reduced(bytes, ([1, 200],))}
    assert read(saved(tree)).tree == load(saved(tree), weights_only=False)
    text = b"(dp0\nS'a\\n\\'b'\np1\n(lp2\nI01\naI-7\naL5L\naF0.5\nag1\nas."
    assert read(text).tree == pickle.loads(text)


def test_what_is_more_than_bare_values_comes_back_whole():
    sparse = torch.eye(2).to_sparse()
    sparse.note = "kept"
    tree = {"sparse": sparse, "tagged": np.ones(2, np.dtype("f4", metadata={"unit": "m"}))}
    found = load(rewritten(saved(tree)), weights_only=False)
    assert (found["sparse"].note, found["sparse"].to_dense().tolist()) == ("kept", [[1, 0], [0, 1]])
    assert found["tagged"].dtype.metadata == {"unit": "m"}


def changed_call(value, protocol, change):
    maker, args, *rest = value.__reduce_ex__(protocol)
    return saved({"x": Reduced(maker, change(args), *rest)}, protocol=protocol)


def compressed_with_bzip2():
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_BZIP2) as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({}))
    return buffer.getvalue()


CUBE = np.zeros((2, 2, 2), "f4").transpose(1, 0, 2)
WITH_AN_ARGUMENT_MORE = {
    "tensor": (torch.ones(2), 2),
    "new type": (torch.ones(2, dtype=torch.uint16), 2),
    "parameter": (torch.nn.Parameter(torch.ones(2)), 2),
    "array": (CUBE, 2),
    "buffer": (CUBE, 5),
    "scalar": (np.float32(1), 2),
    "dtype": (np.dtype("f4"), 2),
    "set": ({1}, 2),
    "bytearray": (bytearray(b"a"), 3),
    "dict": (OrderedDict(), 2),
}
UNSUPPORTED = {
    "an order of axes": lambda: changed_call(CUBE, 5, lambda args: (*args[:3], "C", args[4])),
    "a repeated axis": lambda: changed_call(CUBE, 5, lambda args: (*args[:4], (0, 0, 1))),
    "hooks": lambda: changed_call(torch.ones(2), 2, lambda args: (*args[:5], OrderedDict(a="hook"))),
    "a tensor's state": lambda: saved(Reduced(*torch.ones(2).__reduce_ex__(2), (torch.zeros(1).untyped_storage(),))),
    "protocol 0": lambda: saved(WEIGHTS, protocol=0),
    "protocol 0, legacy": lambda: saved(WEIGHTS, legacy=True, protocol=0),
    "out-of-band buffers": lambda: pickle.dumps({"x": CUBE}, 5, buffer_callback=lambda buffer: None),
    "a long integer": lambda: saved({"x": 1 << 9000}),
    "many dimensions": lambda: saved(torch.ones((1,) * 33)),
    "bzip2": compressed_with_bzip2,
    "half a byte": lambda: safetensors_file("F4", [2, 3], bytes(3)),
    "a later type": lambda: safetensors_file("F3", [8], bytes(3)),
    "a later storage": lambda: saved(WEIGHTS, legacy=True).replace(b"FloatStorage", b"FloopStorage"),
}


@pytest.mark.parametrize("kind", WITH_AN_ARGUMENT_MORE)
def test_argument_that_the_real_function_does_not_take_is_refused(kind):
    value, protocol = WITH_AN_ARGUMENT_MORE[kind]
    assert list(read(saved({"x": value}, protocol=protocol)).tree) == ["x"]
    with pytest.raises(UnsupportedError, match=r"'x'.*not known to take these"):
        read(changed_call(value, protocol, lambda args: (*args, 1, 1, 1)))


@pytest.mark.parametrize("kind", UNSUPPORTED)
def test_what_is_not_read_is_named_as_unsupported(kind):
    with pytest.raises(UnsupportedError) as refusal:
        read(UNSUPPORTED[kind](), drop_unknown=True)
    assert "damaged" not in refusal.value.message


def test_tensor_that_is_an_attribute_of_a_weight_is_named_and_can_be_left_out():
    weight = torch.nn.Parameter(torch.ones(2))
    weight.main_grad, weight.group = torch.zeros(2), "decay"
    torch.save({"w": weight}, "in.pt")
    said = fails(2, "transform", "--model", "in.pt", "--output", "out.pt", *HALF)
    assert "'w/main_grad'" in said and "--drop-unknown" in said and "--keep-class" not in said
    ledger = ok("transform", "--model", "in.pt", "--output", "out.pt", *HALF, "--drop-unknown")["ledger"]
    assert [(row["action"], row["path"]) for row in ledger] == [("changed", "w"), ("dropped", "w/main_grad")]
    assert vars(torch.load("out.pt")["w"]) == {"group": "decay"}


def test_tensors_under_keys_that_read_alike_are_not_mixed_up():
    torch.save({"state_dict": WEIGHTS, "by": {PurePosixPath(n): torch.tensor(int(n)) for n in "12"}}, "in.pt")
    assert "cannot tell apart" in fails(2, "transform", "--model", "in.pt", "--output", "out.pt", *HALF)


@pytest.mark.parametrize("core", ["numpy.core", "numpy._core"])
def test_result_opens_with_the_allow_list_that_opened_its_source(core):
    tree = {"state_dict": WEIGHTS, "best": np.float64(0.5), "mean": np.arange(3.0)}
    raw = saved(tree, legacy=True)
    Path("in.pt").write_bytes(raw.replace(b"numpy._core", core.encode()))
    assert digest(Path("in.pt").read_bytes()) == digest(raw)
    ok("transform", "--model", "in.pt", "--output", "out.pt", *HALF)
    ok("pull", "in.pt", "--as", "torch", "--output", "pulled")
    functions = [
        (getattr(np._core.multiarray, name), f"{core}.multiarray.{name}") for name in ("scalar", "_reconstruct")
    ]
    with torch.serialization.safe_globals([*functions, np.ndarray, np.dtype, np.dtypes.Float64DType]):
        for path in ("in.pt", "out.pt", "pulled/in.pt"):
            found = torch.load(path, weights_only=True)
            assert (found["best"], found["mean"].tolist()) == (0.5, [0, 1, 2])
