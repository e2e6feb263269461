import hashlib
import itertools
import json
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch

from modelops.registry.client.store import Store
from modelops.storage.s3.client import s3_client
from tests.support.command_line import ok

_MAKE_A_VERSION = ("transform", "import", "copy")


@dataclass
class Jobs:
    """Makes jobs that differ from each other, and says whether the store is as one finished job should leave it."""

    kind: str
    registry: object
    bucket: str | None
    scratch: Path
    _numbers: itertools.count = field(default_factory=itertools.count)
    _done: int = 0
    _started: int = 0

    def new(self):
        number, self._started = next(self._numbers), time.time_ns() // 1_000_000
        self.name, parent = f"{self.registry.name}-{number}", f"{self.registry.name}@v1"
        features = [
            "--conf",
            "features/conf/ctc_config.yaml",
            "--root",
            "features",
            "--batchsize",
            4,
            "--remainder",
            "drop",
            "--pad-frames",
            400 + number,
        ]
        return {
            "transform": ["transform", "--model", parent, "--name", self.name, "--alias", "candidate"],
            "import": ["import", "jasper.pt", "--name", self.name, "--with", "jasper.toml", "--alias", "candidate"],
            "copy": ["copy", "version", "--to-uri", self.registry.uri, "--name", self.name, "--alias", "candidate"],
            "poses": ["export", "poses", "poses/outputs.pt", "--pck-threshold", 0.1 + number / 1000, "--model", parent],
            "features": ["export", "features", *features, "--model", parent],
        }[self.kind]

    def assert_whole_or_absent(self):
        if self.kind in _MAKE_A_VERSION:
            for number in self.registry.versions(self.name):
                assert ok("verify", f"{self.name}@v{number}")["ok"]

    def _assert_export_whole(self, run_id):
        files = json.loads(self.registry.artifact(run_id, "manifest.json"))["files"]
        assert files and files == {
            path: hashlib.sha256(self.registry.artifact(run_id, path)).hexdigest() for path in files
        }

    def _made_since(self, start):
        """The finished runs, and the number of logged models. No run may be left running."""
        client, experiments = self.registry.client, [Store.at(self.registry.uri).experiment_id]
        runs = client.search_runs(experiments, f"attributes.start_time >= {start}")
        assert [run.info.run_name for run in runs if run.info.status == "RUNNING"] == []
        models = client.search_logged_models(experiments, f"creation_timestamp >= {start}", max_results=999)
        return [run.info.run_id for run in runs if run.info.status == "FINISHED"], len(models)

    def assert_none_was_undone(self):
        """The first run and the first logged model are the parent's."""
        finished, models = self._made_since(0)
        assert (len(finished), models) == (1 + self._done, 1 + self._done * (self.kind in _MAKE_A_VERSION))

    def assert_done_once(self, result):
        self._done += 1
        registry = self.registry
        assert self._made_since(self._started) == ([result["run_id"]], self.kind in _MAKE_A_VERSION)
        if self.kind in _MAKE_A_VERSION:
            assert registry.versions(self.name) == [result["version"]]
            assert int(registry.client.get_model_version_by_alias(self.name, "candidate").version) == result["version"]
            assert (
                registry.client.get_registered_model(self.name).tags["modelops.moves.candidate"]
                == f"none to v{result['version']}"
            )
            self.assert_whole_or_absent()
        else:
            self._assert_export_whole(result["run_id"])
        assert not [path for folder in (self.scratch, Path()) for path in folder.glob(".modelops-tmp-*")]
        if self.bucket:
            assert not s3_client().list_multipart_uploads(Bucket=self.bucket).get("Uploads")


@pytest.fixture
def make_jobs(request, jasper_v1, tmp_path_factory, monkeypatch):
    def make(kind, backend):
        registry = request.getfixturevalue(backend)
        scratch = tmp_path_factory.mktemp("scratch")
        monkeypatch.setenv("TMPDIR", str(scratch))
        monkeypatch.setattr(tempfile, "tempdir", str(scratch))
        if backend == "s3_store":
            # Large enough for a multipart upload.
            torch.save({**torch.load(jasper_v1), "padding": torch.zeros(4_500_000)}, jasper_v1)
        if kind == "poses":
            from examples import make_poses

            make_poses.write(Path("poses"))
        if kind == "features":
            from examples import make_features

            make_features.write(Path("features"))
        ok("import", jasper_v1, "--name", registry.name, "--with", "jasper.toml")
        if kind == "copy":
            ok("copy", f"{registry.name}@v1", "--output", "version")
        bucket = request.getfixturevalue("bucket") if backend == "s3_store" else None
        return Jobs(kind, registry, bucket, scratch)

    return make
