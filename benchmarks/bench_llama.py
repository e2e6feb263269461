"""Jobs on a Llama of 0.75 billion parameters against the usual libraries, and again at ten times the size."""

import os
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from benchmarks.harness import MODELOPS, Contender, Row, evict, interleave, ratio_row, without_load_check
from benchmarks.llama_files import LAYERS, write_adapter, write_distributed, write_llama

_DISK_FOR_TEN_TIMES = 65e9
_MIB_FOR_A_PARENT = 8
_RIVAL = """
import os, sys
from pathlib import Path
model, adapter, out = sys.argv[1:]
{}
for file in [*Path(out).glob("*"), out]:
    os.fsync(os.open(file, os.O_RDONLY))
"""


@dataclass(frozen=True)
class _Job:
    name: str
    write: Callable[[Path, int], None]
    flags: Sequence[str]
    rival: str
    limit: float
    memory_mib: int
    has_load_check: bool = True


_JOBS = (
    _Job(
        "cast of a float32 folder, against from_pretrained and save_pretrained",
        lambda folder, layers: write_llama(folder, layers, "float32"),
        ("--apply", "cast", "--dtype", "bfloat16"),
        "from transformers import AutoModelForCausalLM\n"
        "AutoModelForCausalLM.from_pretrained(model, dtype='bfloat16').save_pretrained(out)",
        0.6,
        300,
    ),
    _Job(
        "merge-adapter in bfloat16, rank 16 on every linear layer, against PEFT",
        lambda folder, layers: write_llama(folder, layers, "bfloat16"),
        ("--apply", "merge-adapter", "--adapter", "{adapter}"),
        "import peft, transformers\nbase = transformers.AutoModelForCausalLM.from_pretrained(model)\n"
        "peft.PeftModel.from_pretrained(base, adapter).merge_and_unload().save_pretrained(out)",
        0.6,
        500,
    ),
    _Job(
        "A distributed checkpoint from four ranks, against dcp_to_torch_save",
        write_distributed,
        (),
        "from torch.distributed.checkpoint.format_utils import dcp_to_torch_save\ndcp_to_torch_save(model, out)",
        1,
        300,
        has_load_check=False,
    ),
)


def run(folder: Path) -> Iterator[Row]:
    for job in _JOBS:
        yield from _race(job, folder)
    yield from _average(folder)


def _race(job: _Job, folder: Path) -> Iterator[Row]:
    model, adapter, output = folder / "model", folder / "adapter", folder / "out"
    flags = (flag.format(adapter=adapter) for flag in job.flags)
    checked = Contender(
        [*MODELOPS, "transform", "--model", model, *flags, "--output", output], before=lambda: _remove(output)
    )
    ours = replace(checked, env=without_load_check(folder))
    rival = Contender([sys.executable, "-c", _RIVAL.format(job.rival), model, adapter, output], before=ours.before)

    def prepare(times: int) -> None:
        _remove(model, adapter, output)
        job.write(model, LAYERS[times])
        write_adapter(adapter, LAYERS[times])

    prepare(1)
    one, theirs = interleave(ours, rival)
    yield ratio_row(f"{job.name} ({theirs.peak_mib:,.0f} MiB)", one, theirs, job.limit, job.memory_mib)
    if job.has_load_check:
        both = (f"{timing.wall:.2f} s, {timing.peak_mib:.0f} MiB" for timing in interleave(checked, ours))
        yield Row("The same, with and without the load check", " against ".join(both), "none", True)
    # The larger source cannot stay in the page cache, so for this comparison the smaller may not either.
    from_disk = replace(ours, before=lambda: (_remove(output), evict(model)))
    reading = Contender(["find", model, "-type", "f", "-exec", "cat", "{}", "+"], before=from_disk.before)
    one, read_one = interleave(from_disk, reading)
    _remove(model, adapter, output)
    if shutil.disk_usage(folder).free > _DISK_FOR_TEN_TIMES:
        prepare(10)
        ten, read_ten = interleave(from_disk, reading, rounds=1)
        name = f"At ten times the size, against one time ({one.peak_mib:.0f} MiB), both read from the disk"
        yield ratio_row(name, ten, one, 11, one.peak_mib * 1.1)
        measured = f"{ten.user / one.user:.1f}; `cat` of the source takes {read_ten.wall / read_one.wall:.1f} times"
        yield Row("The same, in CPU time outside the kernel", measured, "11", ten.user <= 11 * one.user)
        _remove(model, adapter, output)


def _average(folder: Path) -> Iterator[Row]:
    models = [folder / f"model-{number}" for number in range(8)]
    for seed in (0, 1):
        write_llama(models[seed], LAYERS[1], "bfloat16", seed)
    for model in models[2:]:
        shutil.copytree(models[1], model, copy_function=os.link)
    limit = 500.0
    for count in (2, 8):
        others = [word for model in models[1:count] for word in ("--other", model)]
        command = [*MODELOPS, "transform", "--model", models[0], "--apply", "average", *others]
        (ours,) = interleave(Contender([*command, "--output", folder / f"mean-{count}"]), rounds=1)
        measured = f"{ours.peak_mib:.0f} MiB, {ours.wall:.1f} s"
        yield Row(f"average of {count} bfloat16 folders", measured, f"{limit:.0f} MiB", ours.peak_mib < limit)
        limit = ours.peak_mib + 6 * _MIB_FOR_A_PARENT


def _remove(*paths: Path) -> None:
    for path in paths:
        if path.is_dir():
            shutil.rmtree(path)
        path.unlink(missing_ok=True)
