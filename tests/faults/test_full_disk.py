"""A disk that really fills up: a small tmpfs, which only root can mount."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from modelops.storage.s3.client import s3_client
from tests.support import servers
from tests.support.command_line import fails, ok

pytestmark = pytest.mark.slow


@pytest.fixture
def disk(tmp_path_factory):
    folder = tmp_path_factory.mktemp("disk")
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", folder], capture_output=True).returncode:
        pytest.skip("mounting a tmpfs needs root")
    yield folder
    subprocess.run(["umount", "--lazy", folder], check=True)


def fill(disk, leaving):
    with open(disk / "ballast", "wb") as ballast:
        os.posix_fallocate(ballast.fileno(), 0, shutil.disk_usage(disk).free - leaving)


def fails_until_there_is_room(jobs, disk, leaving):
    command = jobs.new()
    fill(disk, leaving)
    assert "no space left" in fails(4, *command)
    assert jobs.registry.versions(jobs.name) == []
    (disk / "ballast").unlink()
    jobs.assert_done_once(ok(*command))


def test_output_says_so_and_keeps_the_old_file(disk, jasper_v1):
    (disk / "v2.pt").write_text("the only copy")
    fill(disk, 100_000)
    for command in (
        ["transform", "--model", jasper_v1, "--output", disk / "v2.pt"],
        ["pull", jasper_v1, "--output", disk],
    ):
        assert "the disk is full" in fails(4, *command, "--overwrite")
    assert sorted(os.listdir(disk)) == ["ballast", "v2.pt"]
    assert (disk / "v2.pt").read_text() == "the only copy"


def test_store_that_could_not_be_created_is_not_left_half_made(disk, jasper_v1, monkeypatch):
    monkeypatch.chdir(disk)
    fill(disk, 100_000)
    assert "the disk is full" in fails(4, "import", jasper_v1, "--name", "jasper")
    (disk / "ballast").unlink()
    assert os.listdir(disk) == []


@pytest.mark.parametrize("kind", ["transform", "import", "poses", "features"])
def test_local_artifacts(disk, store, make_jobs, kind):
    store.client.create_experiment("modelops", (disk / "artifacts").as_uri())
    fails_until_there_is_room(make_jobs(kind, "store"), disk, leaving=8192)


@pytest.mark.full_matrix
@pytest.mark.parametrize("kind", ["transform", "import", "poses", "features"])
def test_temporary_folder_on_the_way_to_a_server(disk, make_jobs, kind, monkeypatch):
    jobs = make_jobs(kind, "server")
    jobs.scratch = disk
    monkeypatch.setattr("tempfile.tempdir", str(disk))
    fails_until_there_is_room(jobs, disk, leaving=8192)


@pytest.mark.full_matrix
def test_s3_server(disk, store, jasper_v1, monkeypatch):
    servers.program("minio")
    torch.save({**torch.load(jasper_v1), "padding": torch.zeros(5_000_000)}, jasper_v1)
    with servers.s3_server(disk) as url:
        monkeypatch.setenv("MLFLOW_S3_ENDPOINT_URL", url)
        s3_client().create_bucket(Bucket="models")
        store.client.create_experiment("modelops", "s3://models/artifacts")
        fill(disk, 10_000_000)
        assert "no space left" in fails(4, "import", jasper_v1, "--name", "jasper")
        assert not s3_client().list_multipart_uploads(Bucket="models").get("Uploads")
        Path(disk / "ballast").unlink()
    assert store.versions() == []
