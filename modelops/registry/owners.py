"""Telling work that is still under way from work whose process has died."""

import os
import socket
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

_live_owners: set[str] = set()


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
    """Whether the attempt that `owner` names is still running, or None if it is on another machine."""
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
