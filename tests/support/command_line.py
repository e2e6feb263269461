"""Running `modelops` as users do."""

import io
import json
import os
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass

from modelops.cli.main import run

COMMAND = [sys.executable, "-m", "modelops"]


@dataclass
class Ran:
    code: int
    stdout: str
    stderr: str

    @property
    def json(self):
        return json.loads(self.stdout)


def cli(*args):
    """In this process, which saves importing MLflow again."""
    stdout, stderr = io.StringIO(), io.StringIO()
    with redirect_stdout(stdout), redirect_stderr(stderr):
        code = run([str(arg) for arg in args])
    return Ran(code, stdout.getvalue(), stderr.getvalue())


def ok(*args):
    """The JSON reply of a command that must succeed."""
    ran = cli(*args, "--json")
    assert ran.code == 0, ran.stderr
    return ran.json


def fails(code, *args):
    """The error and hint of a command that must end with `code`."""
    ran = cli(*args, "--json")
    assert ran.code == code, ran.stderr or ran.stdout
    return f"{ran.json['error']} {ran.json['hint'] or ''}"


def in_new_process(*args, env=None, cwd=None):
    done = subprocess.run(
        [*COMMAND, *map(str, args)], capture_output=True, text=True, env={**os.environ, **(env or {})}, cwd=cwd
    )
    return Ran(done.returncode, done.stdout, done.stderr)


def modules_imported_by(*args):
    """The top-level modules that a successful command imports."""
    ran = in_new_process(*args, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert ran.code == 0, ran.stderr[-2000:]
    lines = [line for line in ran.stderr.splitlines() if line.startswith("import time:")]
    return {line.rpartition("|")[2].strip().partition(".")[0] for line in lines}
