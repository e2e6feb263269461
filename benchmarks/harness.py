"""Timing whole processes against each other, and the rows that `make bench` prints."""

import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

MODELOPS = [str(Path(sys.executable).with_name("modelops"))]
ROUNDS = int(os.environ.get("BENCH_ROUNDS", "5"))

# A child inherits its parent's peak memory on Linux, so a small process in between does the measuring.
_MEASURE = """
import os, subprocess, sys, time
start = time.perf_counter()
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL).pid, 0)
print(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_utime, usage.ru_maxrss / 1024)
sys.exit(os.waitstatus_to_exitcode(status))
"""


@dataclass(frozen=True)
class Timing:
    wall: float
    cpu: float
    user: float
    """The part of `cpu` that was spent outside the kernel."""
    peak_mib: float


@dataclass(frozen=True)
class Contender:
    command: Sequence[object]
    env: Mapping[str, str] = field(default_factory=dict)
    before: Callable[[], object] = lambda: None
    """Called, untimed, before each run, to remove the last one's output."""


@dataclass(frozen=True)
class Row:
    job: str
    measured: str
    target: str
    is_met: bool


def time_process(command: Sequence[object], env: Mapping[str, str] | None = None) -> Timing:
    with tempfile.TemporaryFile("w+") as errors:
        done = subprocess.run(
            [sys.executable, "-S", "-c", _MEASURE, *map(str, command)],
            stdout=subprocess.PIPE,
            stderr=errors,
            env={**os.environ, **(env or {})},
        )
        errors.seek(0)
        if done.returncode:
            raise RuntimeError(f"{command} failed:\n{errors.read()[-3000:]}")
    return Timing(*map(float, done.stdout.split()))


def interleave(*contenders: Contender, rounds: int = ROUNDS) -> list[Timing]:
    """Run each in turn, `rounds` times over. Gives each one's median times and its highest peak of memory."""
    runs: list[list[Timing]] = [[] for _ in contenders]
    for _ in range(rounds):
        for contender, timings in zip(contenders, runs, strict=True):
            contender.before()
            os.sync()  # nobody pays for the unwritten pages of the one before
            timings.append(time_process(contender.command, contender.env))
    return [
        Timing(
            statistics.median(run.wall for run in timings),
            statistics.median(run.cpu for run in timings),
            statistics.median(run.user for run in timings),
            max(run.peak_mib for run in timings),
        )
        for timings in runs
    ]


def without_load_check(folder: Path) -> dict[str, str]:
    """An environment in which the extra `hf` seems not to be installed. Its files are put in `folder`."""
    (site := folder / "site").mkdir(parents=True, exist_ok=True)
    (site / "sitecustomize.py").write_text("import sys\nsys.modules.update(transformers=None, diffusers=None)\n")
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(site), os.getenv("PYTHONPATH")]))}


def evict(path: Path) -> None:
    """Drop a file, or a folder's files, from the page cache."""
    os.sync()
    for each in path.iterdir() if path.is_dir() else [path]:
        with each.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def ratio_row(job: str, ours: Timing, theirs: Timing, limit: float, memory_mib: float | None = None) -> Row:
    ratio = ours.wall / theirs.wall
    measured = f"{ratio:.2f} ({ours.wall:.2f} s against {theirs.wall:.2f} s), {ours.peak_mib:.0f} MiB"
    target = f"{limit:g}" + (f", {memory_mib:.0f} MiB" if memory_mib else "")
    return Row(job, measured, target, ratio <= limit and ours.peak_mib <= (memory_mib or ours.peak_mib))
