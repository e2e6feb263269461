"""Telling work that is still under way from work whose process has died."""

import os
import re
import socket
import subprocess
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_OWNER = re.compile(r"(.*) ([1-9][0-9]{0,8}) \S*")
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
    """Whether the attempt that `owner` names is still running, or None if it may be on another machine."""
    if not (found := _OWNER.fullmatch(owner)):
        return None
    machine, pid = found[1], int(found[2])
    if machine == _machine():
        return owner in _live_owners if pid == os.getpid() else _is_running(pid)
    # An owner that was stored without a boot id may be on a namesake of this host, so it is never known to be dead.
    return True if machine == _host() and pid != os.getpid() and _is_running(pid) else None


def _is_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    except PermissionError:
        pass
    with suppress(OSError):
        # A killed process stays listed until its parent has asked how it ended.
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    return True


def _machine() -> str:
    """A name that two processes share only if they see the same process ids."""
    return f"{_host()}/{_boot_id()}"


def _host() -> str:
    try:
        # Containers share their kernel's boot id, and can share a host name, without sharing process ids.
        return f"{socket.gethostname()}/{os.stat('/proc/self/ns/pid').st_ino}"
    except OSError:
        return socket.gethostname()


@cache
def _boot_id() -> str:
    """The id that the kernel drew when it started, or else one that no other process has.

    Machines that are made from one image share their host name, their namespace's number and often /etc/machine-id.
    """
    found = ""
    with suppress(OSError):
        if _BOOT_ID.exists():
            found = _BOOT_ID.read_text()
        else:  # macOS
            command = ["/usr/sbin/sysctl", "-n", "kern.bootsessionuuid"]
            found = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    return found.strip() or str(uuid.uuid4())
