"""`python -m benchmarks [NAME]...` runs each `bench_NAME.py`, whose `run(folder)` yields the table's rows."""

import compileall
import importlib
import sys
import tempfile
from pathlib import Path

from tests.support.isolation import isolate

isolate()
for package in ("modelops", "registry_hooks"):
    compileall.compile_dir(Path(__file__).parents[1] / package, quiet=1)  # as installing a wheel does
known = sorted(path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*.py"))
if unknown := set(sys.argv[1:]) - set(known):
    sys.exit(f"there is no benchmark named {min(unknown)}; choose from {', '.join(known)}")
print("| Job | Measured | Target | Met |\n|---|---|---|---|")
for name in sys.argv[1:] or known:
    with tempfile.TemporaryDirectory(prefix="modelops-bench-") as folder:
        for row in importlib.import_module(f"benchmarks.bench_{name}").run(Path(folder)):
            print(f"| {row.job} | {row.measured} | {row.target} | {'yes' if row.is_met else '**no**'} |", flush=True)
