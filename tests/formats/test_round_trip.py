"""Whatever `torch.save` writes comes back equal through our reader and writer."""

import argparse
import io
import pathlib
import zipfile
from collections import Counter, OrderedDict

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from omegaconf import OmegaConf

from modelops.core.ledger import Contents
from modelops.core.manifest import Manifest
from modelops.formats.torch_write import write_torch
from tests.support.checkpoints import assert_same, load, read, rewritten, saved

DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.complex64, torch.int64, torch.int32]
DTYPES += [torch.int16, torch.int8, torch.uint8, torch.bool]


@st.composite
def tensors(draw):
    shape = draw(st.lists(st.integers(0, 4), max_size=4))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 99)))
    tensor = (torch.randn(shape, generator=generator) * 9).to(draw(st.sampled_from(DTYPES)))
    view = draw(st.sampled_from(["plain", "transposed", "sliced", "expanded", "parameter"]))
    if view == "parameter":
        return torch.nn.Parameter(tensor, requires_grad=tensor.is_floating_point() and draw(st.booleans()))
    if view == "expanded":
        return tensor.expand(2, *shape)
    if not shape or view == "plain":
        return tensor
    return tensor.transpose(0, -1) if view == "transposed" else tensor[..., 1::2]


KEYS = st.text(max_size=6) | st.integers() | st.tuples(st.integers(), st.text(max_size=2))
VALUES = (
    st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary(min_size=1) | st.sets(st.integers())
)
TREES = st.recursive(
    tensors() | VALUES,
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


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(TREES, st.booleans())
def test_any_tree_comes_back_equal_and_keeps_its_digest(tree, legacy):
    raw = saved(tree, legacy)
    assert_same(load(rewritten(raw)), load(raw))
    assert digest(rewritten(raw)) == digest(raw)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2, torch.uint16, torch.uint32, torch.uint64])
def test_types_without_a_storage_class_come_back(dtype):
    tree = {"x": torch.arange(6).reshape(2, 3).to(dtype)}
    assert_same(load(rewritten(saved(tree))), tree)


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
