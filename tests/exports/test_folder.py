"""`--output`: the folder is whole or absent, and nothing that was there is lost."""

import errno
import hashlib
import os
import resource
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from PIL import Image

from modelops.exports.writer import FileWriter
from modelops.operations.export_features import export_features
from modelops.records.export_manifest import ExportManifest
from modelops.storage import atomic
from tests.exports.trees import edit, manifest, tree, with_flags
from tests.support.command_line import COMMAND, fails, modules_imported_by, ok

OUT = ["--output", "out"]


def hidden():
    return [name for name in os.listdir() if name.startswith(".")]


@pytest.fixture(params=["exchange", "two renames"])
def either_swap(request, monkeypatch):
    if request.param == "two renames":
        monkeypatch.setattr(atomic, "_exchange", lambda first, second: False)


@pytest.mark.slow
def test_a_folder_needs_no_heavy_library_and_no_store(export):
    assert not {"mlflow", "torch", "boto3"} & modules_imported_by(*export, *OUT)
    assert not Path("mlflow.db").exists()


def test_the_manifest_has_the_digest_of_every_other_file(export):
    result = ok(*export, *OUT)
    assert (result["status"], result["run_id"], result["warnings"]) == ("written", None, [])
    digests = {path: hashlib.sha256(content).hexdigest() for path, content in tree("out").items()}
    del digests["manifest.json"]
    assert manifest()["files"] == digests


def test_the_picture_shows_something_and_can_be_skipped(export):
    ok(*export, *OUT)
    with Image.open("out/preview.png") as picture:
        colours = picture.convert("RGB").getcolors(1 << 24)
    assert sum(count for count, (red, _, blue) in colours if abs(red - blue) > 40) > 1000
    ok(*export, *OUT, "--no-preview", "--overwrite")
    assert "preview.png" not in tree("out")


def test_a_rerun_is_reused_until_the_folder_is_changed(export):
    first = ok(*export, *OUT)
    assert ok(*export, *OUT) == first | {"status": "reused"}
    assert "--overwrite" in fails(2, *export, *OUT, "--force")
    Path("out/preview.png").write_bytes(b"")
    assert "changed since (preview.png)" in fails(2, *export, *OUT)


def test_browsing_an_export_in_finder_does_not_stop_its_reuse(poses):
    first = ok(*poses, *OUT)
    for folder in ("out", "out/generated"):
        Path(folder, ".DS_Store").write_bytes(b"Bud1")
    assert ok(*poses, *OUT) == first | {"status": "reused"}


@pytest.mark.parametrize("path", ["data/units", "data/dev/phn_text", "data/dev/fbank.ark"])
def test_a_changed_input_is_not_reused(features, path):
    ok(*features, *OUT)
    content = Path(path).read_bytes()
    Path(path).write_bytes(content[:-2] + b"A" + content[-1:])
    assert "other inputs or settings" in fails(2, *features, *OUT)


def test_overwriting_leaves_no_file_of_the_old_export(poses, either_swap):
    ok(*poses, *OUT, "--chunk-frames", 8)
    old = tree("out")
    assert "--overwrite" in fails(2, *poses, *OUT)
    assert tree("out") == old
    ok(*poses, *OUT, "--overwrite")
    assert set(tree("out/generated")) == {"chunk_0.npz", "chunk_1.npz"}
    assert hidden() == []


@pytest.mark.parametrize("name", ["notes.txt", "manifest.json", "batches/inputs_1.bin"])
def test_a_folder_that_is_not_ours_is_never_replaced(features, name):
    Path("out", name).parent.mkdir(parents=True)
    Path("out", name).write_text('{"format": 1}')
    assert "is not an export" in fails(2, *features, *OUT, "--overwrite")
    assert tree("out") == {name: b'{"format": 1}'}


def test_files_added_to_an_export_are_not_deleted_with_it(features):
    ok(*features, *OUT)
    Path("out/scores.txt").write_text("mine")
    assert "scores.txt" in fails(2, *features, *OUT, "--overwrite")


def test_an_empty_folder_and_a_link_are_filled_but_a_file_and_the_working_folder_are_not(features, monkeypatch):
    Path("empty").mkdir()
    Path("out").symlink_to("empty")
    ok(*features, *OUT)
    assert Path("out").is_symlink() and "manifest.json" in tree("empty")
    assert "is a file" in fails(2, *features, "--output", "data/units", "--overwrite")
    monkeypatch.chdir("empty")
    again = ["--conf", "../conf/ctc_config.yaml", "--root", "..", "--output", ".", "--overwrite"]
    assert "working folder" in fails(2, *with_flags(features, *again))


def test_bad_input_late_in_the_data_keeps_the_old_export(features):
    ok(*features, *OUT)
    old = tree("out")
    os.truncate("data/dev/fbank.ark", os.path.getsize("data/dev/fbank.ark") - 1)
    assert "utt0009" in fails(2, *features, *OUT, "--overwrite")
    assert tree("out") == old and hidden() == []


def test_a_new_folder_is_on_disk_before_it_appears(features, monkeypatch):
    at_sync = []
    monkeypatch.setattr(
        "modelops.storage.publish.sync_disk", lambda staged: at_sync.append((Path("out").exists(), tree(staged)))
    )
    ok(*features, *OUT)
    assert at_sync == [(False, tree("out"))]


def test_an_old_export_stays_until_the_new_one_is_on_disk(features, monkeypatch):
    ok(*features, *OUT)
    old, at_sync = tree("out"), []
    monkeypatch.setattr(
        "modelops.storage.publish.sync_disk", lambda staged: at_sync.append((tree("out"), tree(staged)))
    )
    ok(*with_flags(features, *OUT, "--overwrite", "--pad-frames", 100))
    assert at_sync == [(old, tree("out"))] and tree("out") != old


def test_a_full_disk_says_so_and_keeps_the_old_export(features, monkeypatch):
    ok(*features, *OUT)
    old, real_open = tree("out"), Path.open

    def open_until_full(path, mode="r", *args, **kwargs):
        if mode == "xb" and path.name == "inputs_2.bin":
            raise OSError(errno.ENOSPC, "No space left on device")
        return real_open(path, mode, *args, **kwargs)

    monkeypatch.setattr(Path, "open", open_until_full)
    assert "the disk is full" in fails(4, *features, *OUT, "--overwrite")
    assert tree("out") == old and hidden() == []


@pytest.mark.slow
def test_a_write_that_the_system_refuses_is_a_storage_error(features):
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (2000, 2000))

    done = subprocess.run([*COMMAND, *map(str, features), *OUT], capture_output=True, preexec_fn=limit)
    assert done.returncode == 4, done.stderr
    assert not Path("out").exists() and hidden() == []


def test_an_export_set_aside_by_a_killed_process_comes_back(features, tmp_path):
    ok(*features, *OUT)
    Path("out").rename(atomic._set_aside(tmp_path / "out"))
    Path(".modelops-tmp-killed/out").mkdir(parents=True)
    assert ok(*features, *OUT)["status"] == "reused"
    assert hidden() == []


def test_racing_exports_write_the_folder_once(features):
    with ThreadPoolExecutor(8) as pool:
        results = pool.map(lambda _: export_features("conf/ctc_config.yaml", batchsize=5, output="out"), range(8))
    assert sorted(result.status for result in results) == ["reused"] * 7 + ["written"]
    assert hidden() == []


def test_a_run_of_zeros_is_written_and_hashed_as_zeros(tmp_path):
    writer, expected = FileWriter(tmp_path), b"a" + bytes(3_000_000) + b"b" + bytes(5)
    writer.add("file", [b"a", 3_000_000, b"b", 5, 0])
    assert writer.digests() == {"file": hashlib.sha256(expected).hexdigest()}
    assert Path("file").read_bytes() == expected


def test_a_manifest_of_format_1_stays_readable():
    found = ExportManifest.from_json(Path(__file__).with_name("manifest_format_1.json").read_bytes(), "frozen")
    assert (found.kind, found.account.metrics["chunks"], len(found.files)) == ("poses", 2, 5)
    assert found.account.details["chunks"][1]["id"] == "test/clip-0001"


def test_an_export_of_a_later_format_is_left_alone(features):
    ok(*features, *OUT)
    edit("out/manifest.json", '"format": 1', '"format": 2')
    assert "later modelops" in fails(2, *features, *OUT, "--overwrite")
