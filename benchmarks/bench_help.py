"""How quickly the command line starts."""

import sys
from collections.abc import Iterator
from pathlib import Path

from benchmarks.harness import MODELOPS, Contender, Row, interleave, ratio_row


def run(folder: Path) -> Iterator[Row]:
    ours, typer = interleave(
        Contender([*MODELOPS, "--help"]), Contender([sys.executable, "-c", "import typer"]), rounds=21
    )
    yield ratio_row('`--help` against `python -c "import typer"`', ours, typer, 3)
