"""Cases with independent right answers: all of them from `../shared/cases`, or else the few in `tests/data`."""

from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
SHARED = ROOT.parent / "shared" / "cases"
DATA = ROOT / "tests" / "data"


def case(kind, name):
    """One case's folder. The test is skipped if neither place has it."""
    for root in (SHARED, DATA):
        if (root / kind / name).exists():
            return root / kind / name
    pytest.skip(f"the case {kind}/{name} needs ../shared/cases")


def cases(kind, pattern="*/case.json"):
    """The folder of each file that `pattern` matches, for `parametrize`."""
    root = SHARED if SHARED.is_dir() else DATA
    found = [pytest.param(path.parent, id=path.parent.name) for path in sorted((root / kind).glob(pattern))]
    if root is DATA:
        found.append(pytest.param(None, id="the rest", marks=pytest.mark.skip(reason="needs ../shared/cases")))
    return found
