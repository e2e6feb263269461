"""`bare_copy.py SOURCE TARGET SIZE`: import MLflow, read every file under SOURCE, write SIZE bytes, and sync them."""

import os
import sys
from pathlib import Path

import mlflow  # noqa: F401

source, target, size = Path(sys.argv[1]), sys.argv[2], int(sys.argv[3])
buffer = memoryview(bytearray(4 << 20))
with open(target, "wb", buffering=0) as output:
    for path in filter(Path.is_file, source.rglob("*")):
        with path.open("rb", buffering=0) as file:
            while count := file.readinto(buffer):
                size -= output.write(buffer[: min(count, size)])
    os.fsync(output.fileno())
