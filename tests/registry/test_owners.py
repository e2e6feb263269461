"""Only a process of this very machine is ever taken for dead."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from modelops.registry.client import owners
from modelops.registry.client.owners import is_alive, ownership

JOB = """
import pathlib, sys
from modelops.registry.client import owners
if sys.argv[1:]:
    owners._BOOT_ID = pathlib.Path(sys.argv[1])
with owners.ownership() as owner:
    print(owner, flush=True)
    sys.stdin.read()
"""


def start(*args):
    job = subprocess.Popen([sys.executable, "-c", JOB, *args], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    return job, job.stdout.readline().strip()


def test_a_job_on_this_machine_is_alive_until_it_ends():
    job, other = start()
    with job, ownership() as own:
        assert is_alive(other) is True and is_alive(own) is True
    assert is_alive(other) is False and is_alive(own) is False


def test_nothing_is_known_of_a_job_on_a_machine_with_the_same_host_name():
    Path("boot_id").write_text("0b7c1a52-6f0e-4d0c-9d55-2f1f4f6f7a10\n")
    job, owner = start("boot_id")
    with job:
        assert owner.startswith(socket.gethostname()) and is_alive(owner) is None
    assert is_alive(owner) is None


def test_an_owner_that_was_stored_without_a_boot_id_is_never_taken_for_dead():
    job, _ = start()
    with job:
        assert is_alive(owner := f"{owners._host()} {job.pid} 0123456789ab") is True
    assert is_alive(owner) is None
    assert is_alive(f"{owners._host()} {os.getpid()} 0123456789ab") is None


@pytest.mark.parametrize("pid", ["", "0", "-1", "x", "²", "9" * 30])
def test_nothing_is_known_of_an_owner_that_names_no_process(pid):
    assert is_alive(f"{owners._machine()} {pid} 0123456789ab") is None
