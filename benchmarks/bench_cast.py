"""`cast` on the 1.33 GB Jasper file, beside loading it with torch, halving it and saving it."""

import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import MODELOPS, Contender, Row, interleave
from benchmarks.jasper_file import write_full_jasper

_LIMIT_MIB = 600
_BY_HAND = """
import sys, torch
checkpoint, dtype = torch.load(sys.argv[1]), getattr(torch, sys.argv[3])
state = checkpoint["state_dict"]
checkpoint["state_dict"] = {key: item.to(dtype) if item.is_floating_point() else item for key, item in state.items()}
torch.save(checkpoint, sys.argv[2])
"""


def run(folder: Path) -> Iterator[Row]:
    source, output = folder / "jasper.pt", folder / "cast.pt"
    write_full_jasper(source)

    def clear() -> None:
        output.unlink(missing_ok=True)

    def cast(dtype: str, *destination: object) -> Contender:
        command = [*MODELOPS, "transform", "--model", source, "--apply", "cast", "--dtype", dtype, *destination]
        return Contender(command, {"MLFLOW_TRACKING_URI": f"sqlite:///{folder}/mlflow.db"}, clear)

    for dtype in ("float16", "bfloat16"):
        by_hand = Contender([sys.executable, "-c", _BY_HAND, source, output, dtype], before=clear)
        ours, theirs = interleave(cast(dtype, "--output", output), by_hand)
        measured = f"{ours.peak_mib:.0f} MiB, {ours.wall:.2f} s (torch: {theirs.peak_mib:.0f} MiB, {theirs.wall:.2f} s)"
        yield Row(f"cast 1.33 GB to {dtype}, to a file", measured, f"{_LIMIT_MIB} MiB", ours.peak_mib < _LIMIT_MIB)
    (ours,) = interleave(cast("float16", "--name", "jasper", "--force"), rounds=1)
    measured = f"{ours.peak_mib:.0f} MiB, {ours.wall:.2f} s"
    yield Row("cast 1.33 GB to float16, to a new store", measured, f"{_LIMIT_MIB} MiB", ours.peak_mib < _LIMIT_MIB)
