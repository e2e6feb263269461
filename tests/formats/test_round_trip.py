"""Whatever `torch.save` writes comes back equal through our reader and writer."""

import argparse
import io
import itertools
import math
import pathlib
import pickle
import re
import zipfile
from collections import Counter, OrderedDict

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from modelops.engine.ledger import Contents
from modelops.formats.torch.write import write_torch
from modelops.records.manifest import Manifest
from tests.support.checkpoints import assert_same, load, read, rewritten, saved

TORCH_DTYPES = sorted({value for value in vars(torch).values() if isinstance(value, torch.dtype)}, key=str)
# torch cannot save its sub-byte integers, and quantized tensors have a test of their own.
DTYPES = [dtype for dtype in TORCH_DTYPES if not re.fullmatch(r"torch\.(u?int[1-7]|qu?int.*)", str(dtype))]
# torch.load cannot open a legacy file, or a plain pickle, with any other type.
OLD_DTYPES = [dtype for dtype in DTYPES if dtype not in torch.storage._new_dtypes()]
NUMPY_DTYPES = [*"?bBhHiIqQefdFD", ">f4", ">i2", "U2", "S3", "V2", "M8[s]", "m8[ms]", "i2,f4", "(2,)i1,u1"]


def random_bytes(draw, count, is_bool):
    generator = np.random.default_rng(draw(st.integers(0, 99)))
    return generator.integers(0, 2 if is_bool else 256, count, "u1")


@st.composite
def tensors(draw, dtypes):
    shape, dtype = draw(st.lists(st.integers(0, 4), max_size=4)), draw(st.sampled_from(dtypes))
    raw = random_bytes(draw, (math.prod(shape) + 1) * dtype.itemsize, dtype == torch.bool)
    tensor = torch.tensor(raw).view(dtype)[1:].view(shape)
    view = draw(st.sampled_from(["plain", "permuted", "sliced", "expanded", "parameter"]))
    if view == "parameter":
        return torch.nn.Parameter(tensor, requires_grad=tensor.is_floating_point() and draw(st.booleans()))
    if view == "expanded":
        return tensor.expand(2, *shape)
    if not shape or view == "plain":
        return tensor
    return tensor.permute(draw(st.permutations(range(len(shape))))) if view == "permuted" else tensor[..., 1::2]


@st.composite
def arrays(draw):
    shape, dtype = draw(st.lists(st.integers(0, 3), max_size=4)), np.dtype(draw(st.sampled_from(NUMPY_DTYPES)))
    raw = random_bytes(draw, math.prod(shape) * dtype.itemsize, dtype.kind in "bU")
    if dtype.kind == "U":
        raw = (raw[::4] + 65).astype("<u4")
    array = np.frombuffer(bytearray(raw.tobytes()), dtype).reshape(shape)
    array.flags.writeable = draw(st.booleans())
    if not shape:
        return array[()] if draw(st.booleans()) else array
    array = array.transpose(draw(st.permutations(range(len(shape)))))
    return array[::-2] if draw(st.integers(0, 3)) == 0 else array


KEYS = st.text(max_size=6) | st.integers() | st.tuples(st.integers(), st.text(max_size=2))
VALUES = (
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary(min_size=1) | st.sets(st.integers())
)


def trees(dtypes):
    return st.recursive(
        tensors(dtypes) | arrays() | VALUES,
        lambda inner: (
            st.lists(inner, max_size=4)
            | st.lists(inner, max_size=4).map(tuple)
            | st.dictionaries(KEYS, inner, max_size=4)
            | st.dictionaries(KEYS, inner, max_size=4).map(OrderedDict)
        ),
        max_leaves=12,
    )


def digest(raw):
    return Manifest.of(Contents.of(read(raw))).digest


@pytest.mark.parametrize(
    ("container", "protocol"),
    [*itertools.product(["zip", "legacy"], range(1, 6)), *itertools.product(["pickle"], range(6))],
)
@settings(derandomize=True, database=None, deadline=None, max_examples=25)
@given(data=st.data())
def test_any_tree_comes_back_equal_and_keeps_its_digest(container, protocol, data):
    tree = {"top": data.draw(trees(DTYPES if container == "zip" else OLD_DTYPES))}
    raw = pickle.dumps(tree, protocol) if container == "pickle" else saved(tree, container == "legacy", protocol)
    expected = pickle.loads(raw) if container == "pickle" else load(raw, weights_only=False)
    assert_same(load(rewritten(raw), weights_only=False), expected)
    assert digest(rewritten(raw)) == digest(raw)


@pytest.mark.parametrize("protocol", range(1, 6))
def test_arrays_of_every_type_come_back_in_every_memory_order(protocol):
    tree = {
        (code, axes): np.arange(24).astype(code).reshape(2, 3, 4).transpose(axes)
        for code in NUMPY_DTYPES[:-1]
        for axes in itertools.permutations(range(3))
    }
    raw = saved(tree, protocol=protocol)
    assert_same(load(rewritten(raw), weights_only=False), load(raw, weights_only=False))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_type_that_torch_saves_comes_back_under_weights_only(dtype):
    values = (torch.arange(6 * dtype.itemsize, dtype=torch.uint8) % 2).view(dtype).view(2, 3)
    tree = {"x": values, "transposed": values.t(), "type": dtype}
    assert_same(load(rewritten(saved(tree))), tree)


def test_every_type_can_be_named_as_a_value():
    assert load(rewritten(saved({"types": TORCH_DTYPES}))) == {"types": TORCH_DTYPES}


@pytest.mark.parametrize("dtype", [torch.quint4x2, torch.quint2x4, torch.qint8, torch.qint32], ids=str)
def test_quantized_types_come_back(dtype):
    tensor = torch.quantize_per_tensor(torch.tensor([0.0, 1, 2, 3, 1]), 1.0, 0, dtype)
    found = load(rewritten(saved({"q": tensor})))["q"]
    assert found.dtype == dtype and torch.equal(found.int_repr(), tensor.int_repr())


@pytest.mark.parametrize("legacy", [False, True])
def test_tied_tensors_stay_tied_and_other_views_are_compact(legacy):
    weight = torch.arange(1000.0).reshape(10, 100)
    found = load(rewritten(saved({"a": weight, "b": weight.detach(), "row": weight[3, :5]}, legacy)))
    assert found["a"].data_ptr() == found["b"].data_ptr()
    assert found["row"].tolist() == [300, 301, 302, 303, 304]
    assert found["row"].untyped_storage().nbytes() == 20


def test_state_dict_keeps_its_metadata_and_opens_with_mmap(tmp_path):
    state = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3)).state_dict()
    (tmp_path / "out.pt").write_bytes(rewritten(saved(state)))
    found = torch.load(tmp_path / "out.pt", weights_only=True, mmap=True)
    assert_same(found, state)
    assert all(tensor.data_ptr() % 64 == 0 for tensor in found.values())


def test_sparse_and_quantized_tensors_come_back():
    sparse = torch.eye(3).to_sparse()
    quantized = torch.quantize_per_tensor(torch.arange(4.0), 0.5, 1, torch.quint8)
    found = load(rewritten(saved({"sparse": sparse, "quantized": quantized, "counts": Counter("aab")})))
    assert torch.equal(found["sparse"].to_dense(), torch.eye(3))
    assert torch.equal(found["quantized"].dequantize(), torch.arange(4.0))
    assert found["counts"] == Counter("aab")


def test_ordinary_python_values_come_back_with_a_warning_that_names_them():
    tree = {
        "args": argparse.Namespace(rate=0.1, where=pathlib.PurePosixPath("/data")),
        "best": np.float64(0.25),
        "mean": np.arange(6, dtype="f4").reshape(2, 3),
        "config": OmegaConf.create({"model": {"depth": 3, "widths": [1, 2]}}),
    }
    buffer = io.BytesIO()
    _, (warning,) = write_torch(read(saved(tree)).tree, buffer)
    assert "argparse.Namespace at 'args'" in warning
    assert_same(load(buffer.getvalue(), weights_only=False), tree)


def test_digest_survives_a_change_of_container_and_output_is_the_same_bytes():
    tree = {"a": torch.arange(6.0), "b": torch.ones(2, dtype=torch.bfloat16)}
    containers = [saved(tree), saved(tree, legacy=True), safetensors.torch.save(tree), _deflated(saved(tree))]
    assert len(set(map(digest, containers))) == 1
    assert rewritten(containers[0]) == rewritten(containers[3])


@pytest.mark.parametrize(
    "other",
    [
        {"a": torch.tensor([0.0, -0.0]), "n": 1},
        {"a": torch.zeros(1, 2), "n": 1},
        {"a": torch.zeros(2, dtype=torch.int32), "n": 1},
        {"b": torch.zeros(2), "n": 1},
        {"a": torch.zeros(2), "n": 1.0},
        {"a": torch.zeros(2), "n": True},
        {"a": torch.zeros(2), "n": "1"},
    ],
)
def test_digest_tells_apart_bits_shapes_types_names_and_values(other):
    assert digest(saved(other)) != digest(saved({"a": torch.zeros(2), "n": 1}))


def _deflated(raw):
    buffer = io.BytesIO()
    with zipfile.ZipFile(io.BytesIO(raw)) as source, zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as target:
        for name in source.namelist():
            target.writestr(name, source.read(name))
    return buffer.getvalue()
