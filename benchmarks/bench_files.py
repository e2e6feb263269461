"""File to file: against the least that a checked copy can cost, at ten times the size, and with many tensors."""

import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.harness import MODELOPS, Contender, Row, evict, interleave, ratio_row
from benchmarks.jasper_file import write_full_jasper


def run(folder: Path) -> Iterator[Row]:
    output = folder / "out.pt"

    def writing(*command: object) -> Contender:
        return Contender(command, before=lambda: output.unlink(missing_ok=True))

    def transform(name: str, *steps: str) -> Contender:
        return writing(*MODELOPS, "transform", "--model", folder / name, *steps, "--output", output)

    def from_disk(name: str) -> Contender:
        return replace(transform(name), before=lambda: (output.unlink(missing_ok=True), evict(folder / name)))

    write_full_jasper(folder / "one.pt")
    copy = (sys.executable, Path(__file__).with_name("checked_copy.py"), folder / "one.pt", output)
    ours, plain, durable = interleave(transform("one.pt"), writing(*copy), writing(*copy, "--fsync"))
    yield ratio_row("Jasper 1.33 GB, file to file, against a one-thread copy with CRC and SHA-256", ours, plain, 1.3)
    yield ratio_row("The same, when that copy also waits for the disk (`fsync`)", ours, durable, 1.3)

    for packed, shape in ((True, "about as many tensors"), (False, "ten times the tensors")):
        write_full_jasper(folder / "ten.pt", times=10, packed=packed)
        ten, one = interleave(from_disk("ten.pt"), from_disk("one.pt"), rounds=1)
        # Peaks differ by a tenth from run to run.
        yield ratio_row(
            f"13.3 GB (zip64) in {shape}, against 1.33 GB ({one.peak_mib:.0f} MiB)", ten, one, 11, one.peak_mib * 1.1
        )
        (folder / "ten.pt").unlink()

    for count in (10_000, 100_000):
        torch.save({f"old.{index}.weight": torch.rand(4) for index in range(count)}, folder / f"{count}.pt")
    cast = ("--apply", "cast", "--dtype", "float16")
    many, few = interleave(transform("100000.pt", *cast), transform("10000.pt", *cast), rounds=1)
    yield ratio_row("100,000 small tensors against 10,000", many, few, 10)
