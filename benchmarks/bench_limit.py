"""The main jobs on a local store, against what none of them can avoid on this machine."""

import shutil
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.harness import MODELOPS, Contender, Row, interleave, ratio_row, time_process, without_load_check
from benchmarks.jasper_file import write_full_jasper
from benchmarks.llama_files import LAYERS, RECIPE, write_adapter, write_llama
from benchmarks.stores import clear
from modelops.registry.artifacts.locate import version_uri
from modelops.registry.client.store import Store
from modelops.registry.client.versions import versions_of

_CAST = ("--apply", "cast", "--dtype")


def run(folder: Path) -> Iterator[Row]:
    write_full_jasper(jasper := folder / "jasper.pt")
    store = _holding(jasper)
    yield from _race("Jasper, v1 to v2", store, 1.15, "--to", "v2")
    for dtype in ("bfloat16", "float16"):
        yield from _race(f"cast of Jasper to {dtype}", store, 1.5, *_CAST, dtype)

    write_llama(llama := folder / "float32", LAYERS[1], "float32")
    yield from _race("cast of Llama to bfloat16", _holding(llama), 1.5, *_CAST, "bfloat16", has_load_check=True)

    write_llama(llama := folder / "bfloat16", LAYERS[1], "bfloat16")
    write_adapter(adapter := folder / "adapter", LAYERS[1])
    (recipe := folder / "fuse.yaml").write_text(RECIPE)
    store = _holding(llama)
    yield from _race("merge-adapter", store, 1.5, "--apply", "merge-adapter", "--adapter", adapter, has_load_check=True)
    yield from _race("remap", store, 1.5, "--recipe", recipe, "--accept", "load", has_load_check=True)


def _holding(model: Path) -> Store:
    """A new store, which takes the place of the last one, with this as `model@v1`."""
    for earlier in model.parent.glob("*.store"):
        shutil.rmtree(earlier)
    (home := model.with_suffix(".store")).mkdir()
    store = Store.at(f"sqlite:///{home}/mlflow.db")
    time_process([*MODELOPS, "import", model, "--name", "model", "--tracking-uri", store.tracking_uri])
    return store


def _race(job: str, store: Store, limit: float, *flags: object, has_load_check: bool = False) -> Iterator[Row]:
    command = [*MODELOPS, "transform", "--model", "model@v1", *flags, "--tracking-uri", store.tracking_uri]
    checked = Contender(command, before=partial(clear, store, "model"))
    ours = replace(checked, env=without_load_check(store.database.parent))
    ours.before()
    time_process(command, ours.env)
    source, result = (Path(version_uri(store, each).removeprefix("file://")) for each in versions_of(store, "model"))
    size = sum(path.stat().st_size for path in result.rglob("*") if path.is_file())

    target = source.with_name("copied")
    bare = [sys.executable, Path(__file__).with_name("bare_copy.py"), source, target, size]
    least = Contender(bare, before=lambda: target.unlink(missing_ok=True))
    mine, floor, *others = interleave(ours, least, *[checked] * has_load_check)
    yield ratio_row(f"{job}, against the machine's limit", mine, floor, limit)
    for timing in others:
        yield replace(ratio_row("The same, with the load check", timing, floor, limit), target="none", is_met=True)
