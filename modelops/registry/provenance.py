"""Who is doing the work: for the record, and to tell a live run from an abandoned one."""

import getpass
import os
import platform
import shlex
import socket
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path

from modelops.core.text import without_credentials

_live_owners: set[str] = set()


def provenance() -> dict[str, str]:
    found = {"user": user(), "command": _command(), "time": now(), "python": platform.python_version()}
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


@contextmanager
def ownership() -> Iterator[str]:
    """A name for this machine, process and attempt, which counts as alive until the block ends."""
    owner = f"{_machine()} {os.getpid()} {uuid.uuid4().hex[:12]}"
    _live_owners.add(owner)
    try:
        yield owner
    finally:
        _live_owners.discard(owner)


def is_alive(owner: str) -> bool | None:
    """Whether that attempt is still at work, or None if it is on another machine."""
    machine, pid, _ = owner.rsplit(" ", 2) if owner.count(" ") >= 2 else ("", "", "")
    if machine != _machine() or not pid.isdigit():
        return None
    if int(pid) == os.getpid():
        return owner in _live_owners
    try:
        os.kill(int(pid), 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    with suppress(OSError):
        # A killed process stays listed until its parent has asked how it ended.
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return True


def _machine() -> str:
    try:
        # Containers can share a host name without sharing process ids.
        return f"{socket.gethostname()}/{os.stat('/proc/self/ns/pid').st_ino}"
    except OSError:
        return socket.gethostname()
