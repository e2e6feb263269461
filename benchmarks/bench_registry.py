"""The main job on Jasper 10x5dr, against the usual script, on each kind of store."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from benchmarks.harness import MODELOPS, Contender, Row, interleave, ratio_row, time_process
from benchmarks.jasper_file import write_full_jasper
from benchmarks.stores import clear
from modelops.registry.client.store import Store
from modelops.storage.s3.client import s3_client
from tests.support import servers


def run(folder: Path) -> Iterator[Row]:
    write_full_jasper(checkpoint := folder / "jasper.pt")
    for name in ("local", "s3", "proxy", "scratch"):
        (folder / name).mkdir()
    local, on_s3, proxied = (Store.at(f"sqlite:///{folder}/{name}/mlflow.db") for name in ("local", "s3", "proxy"))

    yield from race("Jasper 1.33 GB, local store", local, checkpoint, 0.45, 400)
    yield _import_row(local, checkpoint)
    yield _copy_row(local, Store.at(f"sqlite:///{folder}/production/mlflow.db"))
    with servers.s3_server(folder / "s3") as endpoint:
        os.environ["MLFLOW_S3_ENDPOINT_URL"] = endpoint
        s3_client().create_bucket(Bucket="models")
        on_s3.create()
        with on_s3.client("create the experiment") as client:
            client.create_experiment("modelops", "s3://models/artifacts")
        yield from race("Jasper, S3 to S3", on_s3, checkpoint, 0.45, 600)
    proxied.create()
    with servers.mlflow_server(folder / "proxy") as url:
        yield from race("Jasper, through the artifact proxy", Store.at(url), checkpoint, 1, 600, streams=False)


def _import_row(store: Store, checkpoint: Path) -> Row:
    env, reset = {"MLFLOW_TRACKING_URI": store.tracking_uri}, partial(clear, store)
    imported, transformed = interleave(
        Contender([*MODELOPS, "import", checkpoint, "--name", "jasper", "--force"], env, reset),
        Contender([*MODELOPS, "transform", "--model", "jasper@v1", "--to", "v2"], env, reset),
    )
    return ratio_row("import of that file, against the transform", imported, transformed, 1.3)


def _copy_row(store: Store, target: Store) -> Row:
    env = {"MLFLOW_TRACKING_URI": store.tracking_uri}
    target.create()
    copied, transformed = interleave(
        Contender(
            [*MODELOPS, "copy", "jasper@v1", "--to-uri", target.tracking_uri], env, partial(clear, target, kept=0)
        ),
        Contender([*MODELOPS, "transform", "--model", "jasper@v1", "--to", "v2"], env, partial(clear, store)),
    )
    return ratio_row("copy of that version, against the transform", copied, transformed, 1, transformed.peak_mib)


def race(
    job: str, store: Store, checkpoint: Path, limit: float, memory_mib: int, streams: bool = True
) -> Iterator[Row]:
    env, remove_children = {"MLFLOW_TRACKING_URI": store.tracking_uri}, partial(clear, store)
    time_process([*MODELOPS, "import", checkpoint, "--name", "jasper"], env)
    transform = [*MODELOPS, "transform", "--model", "jasper@v1", "--to", "v2"]
    usual = [sys.executable, Path(__file__).with_name("usual_script.py")]
    ours, theirs = interleave(Contender(transform, env, remove_children), Contender(usual, env, remove_children))
    yield ratio_row(job, ours, theirs, limit, memory_mib)
    if streams:
        remove_children()
        with _largest_size(scratch := checkpoint.with_name("scratch")) as sizes:
            time_process(transform, env | {"TMPDIR": str(scratch)})
        yield Row(f"{job}: temporary disk", f"{max(sizes):,} bytes", "none", max(sizes) == 0)


@contextmanager
def _largest_size(folder: Path) -> Iterator[list[int]]:
    """The bytes in a folder, sampled until the block ends."""
    sizes, done = [0], threading.Event()

    def sample() -> None:
        while not done.wait(0.02):
            with suppress(OSError):
                sizes.append(sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()))

    threading.Thread(target=sample, daemon=True).start()
    try:
        yield sizes
    finally:
        done.set()
