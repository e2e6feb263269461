"""Damaged input ends in one of our errors: never another exception, a hang or a large allocation."""

import argparse
import io
import pickle
import struct
import subprocess
import sys
import zipfile
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from modelops.base.errors import CheckError, InputError
from modelops.engine.ledger import Contents
from modelops.records.manifest import Manifest
from tests.support.cases import DATA
from tests.support.checkpoints import read, saved
from tests.support.fuzzing import exercise

WEIGHT = torch.arange(12.0).reshape(3, 4)
TREE = {
    "state_dict": torch.nn.BatchNorm1d(2).state_dict(),
    "views": [WEIGHT, WEIGHT.t(), torch.nn.Parameter(WEIGHT[1])],
    "args": argparse.Namespace(rate=0.1, names={"a"}),
    "numpy": (np.float32(1), np.arange(3)),
    "module": torch.nn.Linear(1, 1),
}
SAMPLES = {
    "zip": saved(TREE),
    "legacy": saved(TREE, legacy=True),
    "pickle": pickle.dumps(TREE, 4),
    "safetensors": safetensors.torch.save({"a": WEIGHT, "b": torch.ones(2, dtype=torch.int8)}),
}
EDITS = st.lists(st.tuples(st.floats(0, 1), st.integers(0, 4), st.binary(max_size=4)), min_size=1, max_size=3)


def edited(raw, edits):
    for share, length, replacement in edits:
        start = int(share * len(raw))
        raw = raw[:start] + replacement + raw[start + length :]
    return raw


def zipped(structure, compression=zipfile.ZIP_STORED, **storages):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", compression) as archive:
        archive.writestr("archive/data.pkl", structure)
        for key, content in storages.items():
            archive.writestr(f"archive/data/{key}", content)
    return buffer.getvalue()


@pytest.mark.parametrize("container", SAMPLES)
@settings(derandomize=True, database=None, deadline=None, max_examples=250)
@given(edits=EDITS)
def test_edited_file_is_read_or_refused(container, edits):
    assert exercise(edited(SAMPLES[container], edits)) in ("read", "refused")


@pytest.mark.parametrize("container", ["zip", "legacy", "safetensors"])
def test_every_truncation_is_refused(container):
    raw = SAMPLES[container]
    assert exercise(raw) == "read"
    assert {exercise(raw[:length]) for length in range(0, len(raw), 7)} == {"refused"}


@pytest.mark.parametrize("path", sorted((DATA / "fuzz").iterdir()), ids=lambda path: path.name)
def test_what_the_fuzzer_found_is_refused(path):
    assert exercise(path.read_bytes()) == "refused"


def test_no_flipped_bit_of_a_zip_file_changes_what_is_read_unnoticed():
    raw = saved({"w": WEIGHT, "epoch": 3})
    expected, noticed = Manifest.of(Contents.of(read(raw))).digest, 0
    for position in range(len(raw)):
        damaged = raw[:position] + bytes([raw[position] ^ 1 << position % 8]) + raw[position + 1 :]
        try:
            assert Manifest.of(Contents.of(read(damaged))).digest == expected, position
        except (InputError, CheckError):
            noticed += 1
    assert noticed > WEIGHT.nbytes


def tensor_of(shape, strides, count=1):
    storage = b"(X\x07\0\0\0storagectorch\nFloatStorage\nX\x01\0\0\0aX\x03\0\0\0cpu" + _value(count) + b"tQ"
    arguments = storage + b"K\0" + _value(shape) + _value(strides) + b"\x89" + _value(OrderedDict())
    return b"\x80\x02ctorch._utils\n_rebuild_tensor_v2\n(" + arguments + b"tR."


def _value(value):
    return pickle.dumps(value, 2)[2:-1]


def doubled(levels):
    value = ["x"]
    for _ in range(levels):
        value = [value, value]
    return pickle.dumps({"a": value}, 2)


HOSTILE = {
    "deep nesting": lambda: b"\x80\x02" + b"]" * 100_000 + b"a" * 99_999 + b".",
    "deep tuples": lambda: b"\x80\x02N" + b"\x85" * 1_000_000 + b".",
    "shared values": lambda: doubled(60),
    "shared values as a key": lambda: b"\x80\x02}N" + b"2\x86" * 60 + b"Ns.",
    "a list within itself": lambda: b"\x80\x02]q\0h\0a.",
    "a long string": lambda: b"\x80\x04\x8d" + struct.pack("<Q", 1 << 40) + b"x.",
    "a far memo": lambda: b"\x80\x02Nr\xff\xff\xff\x7fj\xfe\xff\xff\x7f.",
    "a large bytearray": lambda: b"\x80\x02c__builtin__\nbytearray\n" + _value((1 << 40,)) + b"R.",
    "zero strides": lambda: zipped(tensor_of((1 << 20, 1 << 20), (0, 0)), a=bytes(4)),
    "many dimensions": lambda: zipped(tensor_of((1,) * 1000, (0,) * 1000), a=bytes(4)),
    "a storage that is not there": lambda: zipped(tensor_of((1 << 40,), (1,), 1 << 40), a=bytes(4)),
    "a zip bomb": lambda: _claiming_2_gib(zipped(b"\x80\x02N.", zipfile.ZIP_DEFLATED)),
    "a safetensors header": lambda: struct.pack("<Q", 99_999_999) + b"{}",
    "nested JSON": lambda: struct.pack("<Q", 200_005) + b'{"a":' + b"[" * 200_000,
}


def _claiming_2_gib(raw):
    directory = raw.index(b"PK\x01\x02")
    return raw[: directory + 24] + struct.pack("<I", 1 << 31) + raw[directory + 28 :]


CAPPED = """
import pathlib, resource, sys
from tests.support.fuzzing import exercise
exercise(b"")
used = int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (512 << 20),) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
for path in sys.argv[1:]:
    print(pathlib.Path(path).name, exercise(pathlib.Path(path).read_bytes()), flush=True)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the cap on memory needs Linux")
def test_each_limit_holds_under_a_cap_on_memory_and_time(tmp_path, pytestconfig):
    assert exercise(zipped(tensor_of((9, 9), (0, 0)), a=bytes(4))) == "read"
    for name, make in HOSTILE.items():
        Path(name).write_bytes(make())
    command = [sys.executable, "-c", CAPPED, *(tmp_path / name for name in HOSTILE)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=pytestconfig.rootpath)
    assert done.stdout.splitlines() == [f"{name} refused" for name in HOSTILE], done.stderr
