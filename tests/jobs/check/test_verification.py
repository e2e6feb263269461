"""The proof covers every stored byte, and a failing storage is never taken for damage."""

import compileall
import errno
import json
import os
import shutil
import zipfile

import pytest
import torch

from modelops.records.file_table import StoredFile
from modelops.storage.s3.client import s3_client
from modelops.storage.s3.location import S3Location
from modelops.tensors.streams import MemorySource
from tests.support.checkpoints import stored_file
from tests.support.command_line import cli, fails, ok

TO_V2 = ("transform", "--model", "jasper@v1", "--to", "v2")


@pytest.fixture
def converted(store_after, jasper_files):
    """jasper@v2 has bundled code and a given sidecar. Gives the store and that version's folder."""
    store = store_after(
        ("import", jasper_files / "jasper.pt", "--name", "jasper"), (*TO_V2, "--with", jasper_files / "jasper.toml")
    )
    return store, stored_file(store, 2, "")


def problems(*arguments):
    ran = cli("verify", *arguments, "--json")
    assert (ran.code, ran.json["ok"]) == (3, False), ran.stderr
    return " ".join(ran.json["problems"])


def files_in(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def test_the_table_lists_every_file_but_the_manifest_whose_hash_is_a_tag(converted):
    store, folder = converted
    raw = (folder / "manifest.json").read_bytes()
    table = json.loads(raw)["files"]
    assert sorted([*table, "manifest.json"]) == files_in(folder)
    assert {"MLmodel", "lineage.json", "given/jasper.toml", "conda.yaml"} < table.keys()
    assert {path: entry["size"] for path, entry in table.items()} == {
        path: (folder / path).stat().st_size for path in table
    }
    assert store.client.get_model_version("jasper", "2").tags["modelops.manifest"] == StoredFile.of(raw).sha256


def test_every_file_is_named_when_it_is_changed_or_missing(converted):
    _, folder = converted
    for name in files_in(folder):
        good = (path := folder / name).read_bytes()
        path.write_bytes(good[:-1] + bytes([good[-1] ^ 1]))
        assert name in problems("jasper@v2"), name
        path.unlink()
        assert f"{name} is missing" in problems("jasper@v2"), name
        path.write_bytes(good)
    assert ok("verify", "jasper@v2")["ok"]


def test_all_faults_are_named_at_once_extra_files_among_them(converted):
    _, folder = converted
    shutil.rmtree(folder / "code")
    (folder / "data/notes.txt").write_text("added later")
    (folder / "requirements.txt").write_text("evil")
    found = problems("jasper@v2", "--replay")
    assert all(text in found for text in ("model.py is missing", "data/notes.txt is extra", "requirements.txt has 4"))


def test_each_byte_of_a_written_checkpoint_is_in_a_tensors_hash_or_in_the_tables(store):
    torch.save({"a": torch.arange(3.0), "b": torch.arange(2), "epoch": 1}, "in.pt")
    ok("transform", "--model", "in.pt", "--apply", "cast", "--dtype", "float16", "--name", "jasper")
    manifest = json.loads(stored_file(store, 1, "manifest.json").read_bytes())
    entry, raw = StoredFile(**manifest["files"]["data/in.pt"]), stored_file(store, 1, "data/in.pt").read_bytes()
    spans = {StoredFile.of(raw[start : start + size]).sha256 for start, size in entry.tensor_spans}
    assert spans == {tensor["sha256"] for tensor in manifest["tensors"].values()}
    unnoticed = [
        at for at in range(len(raw)) if entry.matches(MemorySource("", raw[:at] + bytes([raw[at] ^ 1]) + raw[at + 1 :]))
    ]
    assert unnoticed == [at for start, size in entry.tensor_spans for at in range(start, start + size)]


def test_a_pickle_edited_without_changing_any_value_fails_verify_and_pull(converted):
    _, folder = converted
    with (
        zipfile.ZipFile(shutil.copy(folder / "data/jasper.pt", "good.pt")) as old,
        zipfile.ZipFile(folder / "data/jasper.pt", "w") as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b"\x80\x02", b"\x80\x02N0", name.endswith("data.pkl")))
    assert "data/jasper.pt" in problems("jasper@v2")
    assert "data/jasper.pt differs" in fails(3, "pull", "jasper@v2", "--output", "out")


def test_what_loading_leaves_in_a_local_store_is_not_damage(converted):
    _, folder = converted
    compileall.compile_dir(folder / "code", quiet=1)
    assert list(folder.glob("code/*/__pycache__/*.pyc"))
    assert ok("verify", "jasper@v2")["ok"]


def test_a_copied_version_is_held_to_the_same_table(converted):
    store, folder = converted
    store.client.copy_model_version("models:/jasper/2", "copy")
    assert ok("verify", "copy@v1")["ok"]
    (folder / "MLmodel").unlink()
    assert "MLmodel is missing" in problems("copy@v1")


@pytest.mark.parametrize("failing", ["pread", "scandir"])
def test_a_failing_disk_is_not_damage(converted, jasper_files, monkeypatch, failing):
    store, folder = converted
    real = getattr(os, failing)

    def fail_in_the_result(target, *rest):
        if str(folder) in os.path.realpath(f"/proc/self/fd/{target}" if isinstance(target, int) else target):
            raise OSError(errno.EIO, "Input/output error")
        return real(target, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(os, failing, fail_in_the_result)
        assert "input/output error" in fails(4, "verify", "jasper@v2")
        assert "input/output error" in fails(4, *TO_V2, "--with", jasper_files / "jasper.toml", "--alias", "live")
    assert store.versions() == [1, 2] and "modelops.damaged" not in store.client.get_model_version("jasper", "2").tags


def test_a_folder_that_may_not_be_listed_is_not_taken_for_empty(converted, monkeypatch):
    real = os.scandir

    def forbid_data(path):
        if str(path).endswith("/data"):
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return real(path)

    monkeypatch.setattr(os, "scandir", forbid_data)
    assert ok("verify", "jasper@v2")["ok"]


def test_a_storage_that_is_not_mounted_is_not_damage(converted, jasper_files):
    store, folder = converted
    folder.parents[2].rename("elsewhere")
    assert "out of reach" in fails(4, "import", jasper_files / "jasper.pt", "--name", "jasper")
    assert "modelops.damaged" not in store.client.get_model_version("jasper", "1").tags


def test_an_endpoint_without_the_bucket_is_not_damage(s3_store, bucket, jasper_v1):
    ok("import", jasper_v1, "--name", "jasper")
    S3Location(f"s3://{bucket}").remove()
    s3_client().delete_bucket(Bucket=bucket)
    assert "does not exist" in fails(2, "import", jasper_v1, "--name", "jasper")
    assert "modelops.damaged" not in s3_store.client.get_model_version("jasper", "1").tags
