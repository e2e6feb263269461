"""Who is doing the work, when and with what, for the record."""

import getpass
import os
import platform
import shlex
import sys
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from importlib import metadata
from pathlib import Path

from modelops.base.text import without_credentials


def provenance() -> dict[str, str]:
    return {"user": user(), "command": _command(), "time": now(), **_versions()}


@cache
def _versions() -> dict[str, str]:
    found = {"python": platform.python_version()}
    for library in ("modelops", "mlflow", "numpy", "torch"):
        with suppress(metadata.PackageNotFoundError):
            found[library] = metadata.version(library)
    return found


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def user() -> str:
    try:
        return os.environ.get("MLFLOW_TRACKING_USERNAME") or getpass.getuser()
    except (KeyError, OSError):
        return "unknown"


def _command() -> str:
    program = Path(sys.argv[0] if sys.argv else "")
    if program.name == "modelops" or program.parts[-2:] == ("modelops", "__main__.py"):
        return shlex.join(["modelops", *map(without_credentials, sys.argv[1:])])
    # Another program's arguments may hold secrets of any shape.
    return f"{program.name or 'python'} (through the Python API)"
