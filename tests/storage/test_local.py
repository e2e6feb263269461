"""Local files, of which a model may have more than a process can hold open."""

import errno
import itertools
import os
import resource
import time
from contextlib import closing
from pathlib import Path

import pytest

from modelops.base.errors import StoreError
from modelops.base.limits import MIB
from modelops.storage import local
from modelops.storage.files import Files
from modelops.storage.local import LocalFile, LocalLocation

COUNT = 400


@pytest.fixture
def shards():
    """400 files, all opened with room for 256, macOS's default, beside what earlier tests left open."""
    Path("model").mkdir()
    for number in range(COUNT):
        Path(f"model/{number}").write_text(f"{number:03}")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256 + len(os.listdir("/dev/fd")), limits[1]))
    try:
        with closing(Files(LocalLocation(Path("model")))) as files:
            yield [files.open(str(number)) for number in range(COUNT)]
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_more_files_than_may_be_open_are_read_even_from_another_folder(shards, monkeypatch):
    monkeypatch.chdir("model")
    assert [int(file.read(0, 3)) for file in shards] == list(range(COUNT))


@pytest.mark.parametrize("number", [0, COUNT - 1])
def test_file_that_is_rewritten_in_mid_read_is_noticed(shards, number):
    Path(f"model/{number}").write_text("longer")
    with pytest.raises(StoreError, match="changed while it was being read"):
        shards[number].read(0, 3)


def test_file_that_is_deleted_or_replaced_by_one_of_the_same_size_and_date_is_noticed(shards):
    last = Path(f"model/{COUNT - 1}")
    Path("other").write_text("new")
    os.utime("other", ns=(0, last.stat().st_mtime_ns))
    for change in (lambda: os.replace("other", last), last.unlink):
        change()
        with pytest.raises(StoreError, match="changed while it was being read"):
            shards[-1].read(0, 3)


def test_temporary_copy_outlives_its_path_however_many_files_are_open(shards):
    Path("copy").write_text("abc")
    with closing(LocalFile(Path("copy"))) as file:
        Path("copy").unlink()
        assert file.read(0, 3) == b"abc"


@pytest.fixture
def stretch(monkeypatch):
    monkeypatch.setattr(local, "_STRETCH_BYTES", MIB)
    return os.urandom(MIB)


def test_a_large_file_is_synced_as_it_grows_and_again_once_it_is_whole(stretch, monkeypatch):
    sizes, fsync = [], os.fsync
    monkeypatch.setattr(os, "fsync", lambda file: (sizes.append(os.fstat(file).st_size), fsync(file)))
    with LocalLocation(Path("large")).create() as sink:
        for chunk in (stretch, stretch, stretch, b"end"):
            sink.write(chunk)
        assert len(sizes) >= 2
    assert 3 * MIB + 3 in sizes and Path("large").read_bytes() == 3 * stretch + b"end"


@pytest.mark.parametrize("failing", range(4))
def test_a_sync_that_fails_once_fails_the_write_and_leaves_no_file(stretch, monkeypatch, failing):
    numbers = itertools.count()

    def fsync(file):
        if next(numbers) == failing:
            raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(os, "fsync", fsync)
    with pytest.raises(StoreError, match="cannot write large"), LocalLocation(Path("large")).create() as sink:
        for _ in range(3):
            sink.write(stretch)
    assert not Path("large").exists()


def test_an_interrupted_write_closes_its_file_only_after_the_sync_under_way(stretch, monkeypatch):
    sizes = []
    monkeypatch.setattr(os, "fsync", lambda file: (time.sleep(0.1), sizes.append(os.fstat(file).st_size)))
    with pytest.raises(KeyboardInterrupt), LocalLocation(Path("large")).create() as sink:
        sink.write(stretch)
        raise KeyboardInterrupt
    assert sizes == [MIB]
