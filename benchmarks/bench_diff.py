"""`diff` of one large tensor in which every value differs, against `cast` of it."""

from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.harness import MODELOPS, Contender, Row, interleave, ratio_row


def run(folder: Path) -> Iterator[Row]:
    before, after, output = folder / "before.pt", folder / "after.pt", folder / "cast.pt"
    torch.save({"weight": (values := torch.rand(91_553, 4096))}, before)
    torch.save({"weight": values.add_(1)}, after)
    del values
    cast = [*MODELOPS, "transform", "--model", before, "--apply", "cast", "--dtype", "float16", "--output", output]
    ours, theirs = interleave(
        Contender([*MODELOPS, "diff", before, after]), Contender(cast, before=lambda: output.unlink(missing_ok=True))
    )
    yield ratio_row("diff of one 1.5 GB tensor, against cast of it", ours, theirs, 1.5)
