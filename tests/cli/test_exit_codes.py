"""The exit code says what happened to the work, whatever else goes wrong."""

import os
import subprocess
from importlib import import_module

import pytest

from tests.support.checkpoints import flip_bit
from tests.support.command_line import COMMAND, fails


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "code"), [("verify jasper.pt", 3), ("inspect absent.pt --json", 2), ("steps", 0), ("--help", 0)]
)
def test_a_closed_pipe_keeps_the_exit_code(jasper_v1, words, code):
    flip_bit(jasper_v1)
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as closed:
        assert subprocess.run([*COMMAND, *words.split()], stdout=closed, stderr=closed).returncode == code


@pytest.mark.parametrize(("error", "code"), [(TypeError, 1), (ValueError, 1), (KeyError, 1), (ConnectionError, 4)])
def test_a_bug_in_the_middle_of_a_call_to_mlflow_is_not_an_outage(store, jasper_v1, monkeypatch, error, code):
    def broken(*args):
        raise error("injected")

    import_module("modelops.operations.import_checkpoint")  # a module imported later would keep the broken function
    monkeypatch.setattr("modelops.registry.runs.safe_key", broken)
    assert "injected" in fails(code, "import", jasper_v1, "--name", "jasper")
    assert [run.info.status for run in store.runs()] == ["FAILED"]
