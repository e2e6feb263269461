"""Making, damaging and comparing checkpoint files."""

import io
import struct
import zipfile
from pathlib import Path

import numpy as np
import torch

from modelops.checkpoint.reading import ClassPolicy, class_patterns
from modelops.formats.detection import read_file
from modelops.formats.torch.write import write_torch
from modelops.jobs.plugins.installed import catalogue
from modelops.tensors.streams import MemorySource


def saved(tree, legacy=False, protocol=2):
    buffer = io.BytesIO()
    torch.save(tree, buffer, pickle_protocol=protocol, _use_new_zipfile_serialization=not legacy)
    return buffer.getvalue()


def read(raw, drop_unknown=False, keep=()):
    return read_file(MemorySource("test.pt", raw), (), ClassPolicy(drop_unknown, class_patterns(keep)))[0]


def index(file, drop_unknown):
    """As a job reads a file: with every installed reader, and with the layout detected."""
    checkpoint, found = read_file(file, catalogue().readers.values(), ClassPolicy(drop_unknown))
    return catalogue().classify(checkpoint), found


def rewritten(raw, keep=()):
    """The bytes after a trip through our reader and writer."""
    buffer, checkpoint = io.BytesIO(), read(raw, keep=keep)
    write_torch(checkpoint.tree, buffer, numpy_core=checkpoint.reading.numpy_core)
    return buffer.getvalue()


def load(raw, weights_only=True):
    return torch.load(io.BytesIO(raw), weights_only=weights_only)


def flip_bit(path, entry="data/0"):
    """Damage the data of one entry of a zip file, in place."""
    raw = bytearray(Path(path).read_bytes())
    with zipfile.ZipFile(path) as archive:
        (info,) = (info for info in archive.infolist() if info.filename.endswith(f"/{entry}"))
    name_length, extra_length = struct.unpack_from("<HH", raw, info.header_offset + 26)
    raw[info.header_offset + 30 + name_length + extra_length + info.file_size // 2] ^= 1
    Path(path).write_bytes(raw)


def stored_file(registry, number, path="data/jasper.pt"):
    """A version's file within a local store."""
    return (
        Path(registry.client.get_model_version_download_uri(registry.name, str(number)).removeprefix("file://")) / path
    )


def assert_same(found, expected, path="the top"):
    """Equal in type, order and every bit."""
    assert type(found) is type(expected), path
    if isinstance(expected, torch.Tensor):
        assert (found.dtype, found.shape, found.requires_grad) == (
            expected.dtype,
            expected.shape,
            expected.requires_grad,
        ), path
        assert _bits(found) == _bits(expected), path
    elif isinstance(expected, np.ndarray | np.generic):
        assert (found.dtype, found.shape, found.tobytes()) == (expected.dtype, expected.shape, expected.tobytes()), path
    elif isinstance(expected, dict):
        assert list(found) == list(expected), path
        assert getattr(found, "_metadata", None) == getattr(expected, "_metadata", None), path
        for key in expected:
            assert_same(found[key], expected[key], f"{path}/{key}")
    elif isinstance(expected, list | tuple):
        for index, pair in enumerate(zip(found, expected, strict=True)):
            assert_same(*pair, f"{path}/{index}")
    else:
        assert found == expected or repr(found) == repr(expected), path


def _bits(tensor):
    """Through integers of the same width, since torch cannot copy some of its types."""
    tensor = tensor.detach()
    if tensor.dtype != torch.complex128:
        tensor = tensor.view({1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[tensor.dtype.itemsize])
    return tensor.numpy().tobytes()
